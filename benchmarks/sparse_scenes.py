"""Point clouds and networks for the sparse races. The networks take the module that supplies their layers."""

import os

import numpy as np
import torch
from torch import nn

import oddmul.spconv.pytorch as ours
from oddmul import sparse


def _hits(origin, directions, boxes, reach):
    """Where rays first meet the faces of boxes, from outside or inside."""
    nearest = np.full(len(directions), np.inf)
    with np.errstate(divide="ignore"):
        for box in boxes:
            ends = (box[:, None] - origin) / directions
            enter, leave = ends.min(0).max(1), ends.max(0).min(1)
            distance = np.where(enter > 0, enter, leave)
            nearest = np.where((enter <= leave) & (distance > 0), np.minimum(nearest, distance), nearest)
    return (origin + directions * np.minimum(nearest, reach)[:, None])[nearest < reach]


def _rays(azimuths, elevations):
    a, e = np.meshgrid(np.radians(azimuths), np.radians(elevations))
    return np.stack([np.cos(e) * np.cos(a), np.cos(e) * np.sin(a), np.sin(e)], axis=-1).reshape(-1, 3)


def _standing(rng, count, spread, smallest, largest, floor):
    """Boxes on a floor, clear of the origin."""
    centres, sizes = rng.uniform(-1, 1, (count, 2)) * spread, rng.uniform(smallest, largest, (count, 3))
    low = np.column_stack([centres - sizes[:, :2] / 2, np.full(count, floor)])
    return np.stack([low, low + sizes], axis=1)[(abs(centres) > sizes[:, :2]).any(1)]


def sweep():
    """A street, as a 64-beam LiDAR on a car sees it."""
    rng = np.random.default_rng(0)
    ground = np.array([[[-80, -80, -3], [80, 80, -1.73]]])
    cars = _standing(rng, 40, (50, 15), (3.5, 1.6, 1.4), (5, 2, 2), -1.73)
    houses = _standing(rng, 30, (70, 40), (6, 6, 4), (14, 12, 10), -1.73)
    rays = _rays(np.arange(0, 360, 0.18), np.linspace(-24.8, 2, 64))
    points = _hits(np.zeros(3), rays, [*ground, *cars, *houses], 70)
    return (points + rng.normal(0, 0.02, points.shape)).astype(np.float32)


def room():
    """The points in the .npy file that ODDMUL_ROOM_SCAN names, or else a generated scan."""
    if path := os.environ.get("ODDMUL_ROOM_SCAN"):
        return np.load(path)
    rng = np.random.default_rng(0)
    walls, furniture = np.array([[[-7, -4, -1.4], [7, 4, 1.7]]]), _standing(rng, 25, (6, 3.5), 0.4, 1.4, -1.4)
    points = _hits(np.zeros(3), _rays(np.arange(0, 360, 0.8), np.arange(-50, 89, 0.8)), [*walls, *furniture], 30)
    return (points + rng.normal(0, 0.01, points.shape)).astype(np.float32)


def voxels(scene):
    """zyx indices and a grid: the room at 5 cm, and the sweep at 5 × 5 × 10 cm, as SECOND cuts KITTI's."""
    if scene == "room":
        points = room()
        sites = sparse.voxelize(points - points.min(0), 0.05).sites
        shape = (sites.max(0)[:0:-1] + 32).tolist()
    else:
        sites = sparse.voxelize(sweep(), (0.05, 0.05, 0.1), bounds=((0, -40, -3), (70.4, 40, 1))).sites
        shape = [41, 1600, 1408]
    return torch.from_numpy(sites[:, [0, 3, 2, 1]].copy()), shape


def by_site(x):
    """A sparse tensor's features, in an order that does not depend on who made it."""
    return x.features.detach().float().cpu().numpy()[np.lexsort(x.indices.cpu().numpy().T)]


def twins(theirs, make):
    """What `make` builds from our layers and from theirs, with the same weights."""
    torch.manual_seed(0)
    peer, model = make(theirs).eval().requires_grad_(False), make(ours).eval().requires_grad_(False)
    model.load_state_dict(peer.state_dict())
    return model, peer


def amplify(model):
    """In `eval()`, an untrained network's signal would fade below the tolerance."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.weight.fill_(3)


def _block(spconv, layer):
    return spconv.SparseSequential(layer, nn.BatchNorm1d(layer.out_channels, eps=1e-3), nn.ReLU())


def _submanifold(spconv, inputs, outputs, level):
    return _block(spconv, spconv.SubMConv3d(inputs, outputs, 3, bias=False, indice_key=f"subm{level}"))


def second(spconv):
    """SECOND's backbone: 12 layers, of 16 to 128 channels."""
    layers = [_submanifold(spconv, 4, 16, 0), _submanifold(spconv, 16, 16, 0)]
    for level, (inputs, outputs, padding) in enumerate([(16, 32, 1), (32, 64, 1), (64, 64, (0, 1, 1))], 1):
        layers.append(_block(spconv, spconv.SparseConv3d(inputs, outputs, 3, 2, padding, bias=False)))
        layers += [_submanifold(spconv, outputs, outputs, level) for _ in range(2)]
    layers.append(_block(spconv, spconv.SparseConv3d(64, 128, (3, 1, 1), (2, 1, 1), bias=False)))
    return spconv.SparseSequential(*layers)


class _Level(nn.Module):
    def __init__(self, spconv, widths):
        super().__init__()
        width, level = widths[0], len(widths)
        self.before = spconv.SparseSequential(*(_submanifold(spconv, width, width, level) for _ in range(2)))
        self.inner = _Level(spconv, widths[1:]) if level > 1 else None
        if self.inner:
            key = f"down{level}"
            self.down = _block(spconv, spconv.SparseConv3d(width, widths[1], 2, 2, bias=False, indice_key=key))
            self.up = _block(spconv, spconv.SparseInverseConv3d(widths[1], width, 2, key, bias=False))
            self.after = spconv.SparseSequential(*(_submanifold(spconv, n * width, width, level) for n in (2, 1)))

    def forward(self, x):
        x = self.before(x)
        if self.inner is None:
            return x
        up = self.up(self.inner(self.down(x)))
        return self.after(x.replace_feature(torch.cat([x.features, up.features], 1)))


def unet(spconv, widths=(16, 32, 48, 64, 80)):
    """SparseConvNet's U-Net: 28 layers at the default widths."""
    head = spconv.SubMConv3d(widths[0], 20, 1, bias=False)
    return nn.Sequential(_submanifold(spconv, 4, widths[0], len(widths)), _Level(spconv, widths), head)

"""Train a small sparse U-Net to label the points of a scene, and save a picture of the result.

    python examples/segment.py                     # generated yards: ground, walls, poles and bushes
    python examples/segment.py scan.npy            # x y z rows: label them with what the yards taught
    python examples/segment.py labelled.txt        # x y z label rows: learn from one half, and label the other

A file is .npy, or text with spaces or commas. Lengths are in metres, with z up. Negative labels are ignored.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from rich.progress import track
from torch import nn

import oddmul.spconv.pytorch as spconv
from oddmul import sparse

CLASSES = ["ground", "wall", "pole", "bush"]
IGNORED = -1


def yard(rng):
    """Points, and the class of each."""
    ground = rng.uniform(-5, 5, (12_000, 3)) * [1, 1, 0]
    parts = [(ground, 0)]
    for kind in [1] * 3 + [2] * 8 + [3] * 5:
        centre, angle = np.append(rng.uniform(-4, 4, 2), 0), rng.uniform(0, np.pi)
        if kind == 1:
            points = rng.uniform([-1.5, 0], [1.5, 2], (1200, 2)) @ [[np.cos(angle), np.sin(angle), 0], [0, 0, 1]]
        elif kind == 2:
            points = rng.uniform([-0.05, -0.05, 0], [0.05, 0.05, 2.5], (150, 3))
        else:
            points = rng.normal(size=(700, 3))
            points = rng.uniform(0.4, 0.7) * (points / np.linalg.norm(points, axis=1, keepdims=True) + [0, 0, 0.8])
        parts.append((centre + points, kind))
    points = np.concatenate([points for points, _ in parts])
    return points + rng.normal(0, 0.01, points.shape), np.concatenate([[kind] * len(p) for p, kind in parts])


def read(path):
    if path.suffix == ".npy":
        rows = np.load(path)
    else:
        rows = np.loadtxt(path.read_text().replace(",", " ").splitlines(), ndmin=2)
    if rows.ndim != 2 or rows.shape[1] not in (3, 4):
        raise ValueError(f"it has shape {rows.shape}; give rows of x y z, or of x y z label")
    rows = rows[np.isfinite(rows).all(1)].astype(float)
    if len(rows) < 100:
        raise ValueError(f"it has {len(rows)} usable points; give 100 or more")
    if rows.shape[1] == 4 and ((rows[:, 3] % 1).any() or rows[:, 3].max() < 0):
        raise ValueError("its fourth column is not labels; give whole numbers, or only x y z")
    return rows


def block(layer):
    return spconv.SparseSequential(layer, nn.BatchNorm1d(layer.out_channels), nn.ReLU())


class UNet(nn.Module):
    """One level, with the coarser ones inside it."""

    def __init__(self, inputs, width, *deeper):
        super().__init__()
        self.before, self.inner = block(spconv.SubMConv3d(inputs, width, 3, bias=False)), None
        if deeper:
            key = f"level{len(deeper)}"
            self.inner = nn.Sequential(
                block(spconv.SparseConv3d(width, deeper[0], 2, stride=2, bias=False, indice_key=key)),
                UNet(deeper[0], *deeper),
                block(spconv.SparseInverseConv3d(deeper[0], width, 2, bias=False, indice_key=key)),
            )
            self.after = block(spconv.SubMConv3d(2 * width, width, 3, bias=False))

    def forward(self, x):
        x = self.before(x)
        if self.inner is None:
            return x
        return self.after(x.replace_feature(torch.cat([x.features, self.inner(x).features], 1)))


def scores(model, points, size, device):
    """For each point, those of its voxel. The network sees shape alone: every voxel's one feature is 1."""
    voxels = sparse.voxelize(torch.tensor(points - points.min(0), device=device), size)
    grid = (voxels.sites[:, 1:].amax(0) // 8 + 1) * 8  # so that every stride of 2 divides it
    x = spconv.SparseConvTensor(torch.ones(len(voxels.sites), 1, device=device), voxels.sites, grid, batch_size=1)
    return model(x).features[voxels.rows]


def train(scenes, classes, size, steps, rng, device):
    model = nn.Sequential(UNet(1, 16, 32, 48), spconv.SubMConv3d(16, classes, 1)).to(device)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in track(range(steps), "Training"):
        (points, labels), angle = scenes(), rng.uniform(0, 2 * np.pi)
        turn = [[np.cos(angle), np.sin(angle), 0], [-np.sin(angle), np.cos(angle), 0], [0, 0, 1]]
        loss = nn.functional.cross_entropy(
            scores(model, points @ turn, size, device), torch.tensor(labels, device=device), ignore_index=IGNORED
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def draw(path, points, panels, names):
    figure = Figure(figsize=(6.5 * len(panels), 5.5), layout="constrained")
    colours = colormaps["tab10" if len(names) <= 10 else "tab20"]
    x, y, z = (points - points.mean(0)).T
    across, away = 0.87 * x + 0.5 * y, 0.87 * y - 0.5 * x
    order = np.argsort(0.5 * z - 0.87 * away)  # furthest first
    for axes, (title, labels) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items()):
        shown = order[labels[order] != IGNORED]
        axes.scatter(across[shown], (0.5 * away + 0.87 * z)[shown], 3, colours(labels[shown] % colours.N), linewidths=0)
        axes.set(title=title, aspect="equal")
        axes.axis("off")
    keys = [Patch(color=colours(i % colours.N), label=name) for i, name in enumerate(names)]
    figure.legend(handles=keys, loc="outside lower center", ncols=10, frameon=False)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, help="your own points")
    parser.add_argument("--voxel", type=float, default=0.15, help="a voxel's side, in metres (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=150, help="of training (default: %(default)s)")
    parser.add_argument("--device", default="cpu", help="cpu, or cuda for a GPU (default: %(default)s)")
    parser.add_argument("--out", type=Path, default="segments.png", help="the picture (default: %(default)s)")
    options = parser.parse_args()
    if not (options.voxel > 0 and options.steps > 0):
        parser.error("--voxel and --steps must be positive")
    try:
        rows = read(options.file) if options.file else None
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {options.file}: {error}")

    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    if rows is None or rows.shape[1] == 3:
        points, truth = yard(rng) if rows is None else (rows, None)
        names, scenes = CLASSES, lambda: yard(rng)
    else:
        given = np.unique(rows[rows[:, 3] >= 0, 3])
        labels = np.where(rows[:, 3] >= 0, np.searchsorted(given, rows[:, 3]), IGNORED)
        seen, unseen = np.array_split(np.argsort(rows[:, 0]), 2)
        points, truth = rows[unseen, :3], labels[unseen]
        names, scenes = [f"{label:g}" for label in given], lambda: (rows[seen, :3], labels[seen])

    model = train(scenes, len(names), options.voxel, options.steps, rng, options.device)
    with torch.no_grad():
        found = scores(model, points, options.voxel, options.device).argmax(1).cpu().numpy()
    panels = {"Predicted": found}
    if truth is not None:
        panels["True"] = truth
        print(f"{(found == truth)[truth != IGNORED].mean():.1%} of unseen points are labelled right")
    draw(options.out, points, panels, names)
    print(f"Saved {options.out}")


if __name__ == "__main__":
    main()

"""Sparse convolution through the torch layers, against spconv on all cores and against torch's gather and scatter.

spconv's rows are wrong on more than one thread, so its answers are checked on one and its time is taken on all.
"""

from contextlib import contextmanager

import spconv.pytorch as theirs
import torch
from spconv.pytorch import ops
from spconv.pytorch.utils import PointToVoxel

import oddmul.spconv.pytorch as ours
from benchmarks import sparse_scenes as scenes
from benchmarks.harness import Race, Side
from benchmarks.sparse_scenes import by_site
from oddmul.sparse import Rulebook

TARGETS = {16: 5, 32: 3, 64: 2.5, 128: 1.5}


@contextmanager
def one_thread():
    every = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(every)


def checked_alone(run):
    def read(_):
        with one_thread():
            return by_site(run())

    return Side(run, read)


def gather_and_scatter(x, weights, pairs, centre):
    """The centre tap needs no gathering."""
    out = x @ weights[centre]
    for offset, (sources, targets) in enumerate(pairs):
        if offset != centre:
            out.index_add_(0, targets, x.index_select(0, sources) @ weights[offset])
    return out


def layer(scene, indices, shape, channels, target=None, backward=False):
    """One layer, on an input that has been through it and so carries its rulebook."""
    model, peer = scenes.twins(
        theirs, lambda spconv: spconv.SubMConv3d(channels, channels, 3, bias=False, indice_key="key")
    )
    x, gradient = torch.randn(2, len(indices), channels)
    mine, other = (
        net(m.SparseConvTensor(x, indices, shape, 1)).replace_feature(x) for m, net in ((ours, model), (theirs, peer))
    )
    weights = model.weight.flatten(1, 3).permute(1, 2, 0).contiguous()
    pairs = [torch.from_numpy(rows.T.copy()).long() for rows in Rulebook.submanifold(indices).pairs()]
    job = f"3³ layer, {channels} channels, {scene}"
    if not backward:
        plain = Side(lambda: gather_and_scatter(x, weights, pairs, 13), lambda y: by_site(mine.replace_feature(y)))
        peers = {"spconv": checked_alone(lambda: peer(other)), "torch": plain}
        return Race(job, Side(lambda: model(mine), by_site), peers, target, 1e-4)

    def by_hand():
        dx, dw = gradient @ weights[13].T, torch.empty_like(weights)
        dw[13] = x.T @ gradient
        for offset, (sources, targets) in enumerate(pairs):
            if offset != 13:
                rows = gradient.index_select(0, targets)
                dx.index_add_(0, sources, rows @ weights[offset].T)
                torch.mm(x.index_select(0, sources).T, rows, out=dw[offset])
        return dx, dw.permute(2, 0, 1)

    def flat(gradients):
        return torch.cat([g.flatten() for g in gradients]).numpy()

    wanted = x.clone().requires_grad_(), model.weight.requires_grad_()
    y = model(mine.replace_feature(wanted[0])).features
    run = Side(lambda: torch.autograd.grad(y, wanted, gradient, retain_graph=True), flat)
    return Race(f"{job}, backward", run, {"torch": Side(by_hand, flat)}, target, 2e-3)


def rulebook(scene, indices, shape, kernel, stride, target=None):
    subm, padding = stride == 1, (kernel - 1) // 2
    geometry = [kernel] * 3, [stride] * 3, [padding] * 3, [1] * 3, [0] * 3

    def build():
        return Rulebook.submanifold(indices, kernel) if subm else Rulebook.strided(indices, *geometry[:4], shape=shape)

    # For a submanifold, spconv counts only the offsets before the centre.
    counted = slice(kernel**3 // 2 if subm else None)
    mine = Side(build, lambda rules: [rules.outputs, *map(len, rules.pairs()[counted])])
    peer = Side(
        lambda: ops.get_indice_pairs(indices, 1, shape, theirs.ConvAlgo.Native, *geometry, subm),
        lambda found: [len(found[0]), *found[2][counted].tolist()],
    )
    kind = "submanifold" if subm else "strided"
    return Race(f"Rulebook, {kind} {kernel}³, {scene}", mine, {"spconv": peer}, target)


def network(name, make, scene, indices, shape, target=None):
    """No tensor outlives a run, so each run builds every rulebook."""
    (model, peer), x = scenes.twins(theirs, make), torch.randn(len(indices), 4)
    scenes.amplify(model), scenes.amplify(peer)
    run = Side(lambda: model(ours.SparseConvTensor(x, indices, shape, 1)), by_site)
    other = checked_alone(lambda: peer(theirs.SparseConvTensor(x, indices, shape, 1)))
    return Race(f"{name}, {scene}", run, {"spconv": other}, target, 1e-3)


def pointwise(scene, indices, shape, channels):
    """spconv hands this one to BLAS."""
    model, peer = scenes.twins(theirs, lambda spconv: spconv.SubMConv3d(channels, channels, 1, bias=False))
    x = torch.randn(len(indices), channels)
    mine, other = (spconv.SparseConvTensor(x, indices, shape, 1) for spconv in (ours, theirs))
    peers = {"spconv": Side(lambda: peer(other), by_site)}
    return Race(f"1³ layer, {channels} channels, {scene}", Side(lambda: model(mine), by_site), peers, tolerance=1e-4)


def voxeliser():
    points, arguments = torch.from_numpy(scenes.sweep()), ([0.05, 0.05, 0.1], [0, -40, -3, 70.4, 40, 1], 3, 60_000, 5)
    mine, peer = ours.utils.PointToVoxel(*arguments), PointToVoxel(*arguments)
    sides = [Side(lambda f=f: f(points), lambda found: found[0].numpy().copy()) for f in (mine, peer)]
    return Race("PointToVoxel, sweep", sides[0], {"spconv": sides[1]})


def races():
    for scene in "room", "sweep":
        given = scene, *scenes.voxels(scene)
        yield network("SECOND", scenes.second, *given, 3)
        yield network("U-Net", scenes.unet, *given, 3)
        yield rulebook(*given, 3, 1, 5)
        yield rulebook(*given, 3, 2, 5)
        for backward in False, True:
            for channels, target in TARGETS.items():
                yield layer(*given, channels, target, backward)
    _, indices, shape = given
    yield rulebook(*given, 2, 2)
    yield layer(*given, 3)
    yield layer(*given, 100)
    yield layer("100 sites", indices[:100], shape, 32)
    yield layer("500 sites", indices[:500], shape, 256)
    yield pointwise(*given, 32)
    yield pointwise(*given, 128)
    yield voxeliser()

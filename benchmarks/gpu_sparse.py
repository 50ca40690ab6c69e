"""Sparse layers and networks in float16 on a GPU, against spconv-triton."""

import spconv_triton.pytorch as theirs
import torch

import oddmul.spconv.pytorch as ours
from benchmarks import gpu
from benchmarks import sparse_scenes as scenes
from benchmarks.harness import Race

TARGET = 1.2
BATCH = 4
CHANNELS = 32, 64, 128, 256
WIDTHS = 32, 64, 96, 128, 256


def batched(scene):
    """Indices, grid and batch size for several copies of a scene."""
    indices, shape = scenes.voxels(scene)
    copies = indices.repeat(BATCH, 1)
    copies[:, 0] = torch.arange(BATCH).repeat_interleave(len(indices))
    return copies.to(gpu.DEVICE), shape, BATCH


def race(job, make, prepare, read, tolerance):
    """`prepare(spconv, model)` gives the call to time."""
    models = (model.to(gpu.DEVICE) for model in scenes.twins(theirs, make))
    mine, other = (gpu.side(prepare(spconv, model), read) for spconv, model in zip((ours, theirs), models))
    return Race(job, mine, {"spconv-triton": other}, TARGET, tolerance)


def features_of(x):
    """Results are scaled to 1, so that the tolerance is a fraction of the largest."""
    features = scenes.by_site(x)
    return features / abs(features).max()


def gradients_of(gradients):
    return gpu.on_host(torch.cat([g.flatten() / g.abs().max() for g in gradients]))


def layer(scene, sites, channels, backward):
    """One layer, on an input that has been through another and so carries its rulebook."""
    x, gradient = torch.randn(2, len(sites[0]), channels, dtype=torch.float16, device=gpu.DEVICE)

    def make(spconv):
        return spconv.SubMConv3d(channels, channels, 3, bias=False, indice_key="key").half()

    def prepare(spconv, model):
        model.train(backward).requires_grad_(backward)
        features = x.clone().requires_grad_(backward)
        given = model(spconv.SparseConvTensor(x, *sites)).replace_feature(features)
        if backward:
            return lambda: torch.autograd.grad(model(given).features, (features, model.weight), gradient)
        return lambda: model(given)

    job = f"3³ layer, {channels} channels, {BATCH} × {scene}{', forward and backward' * backward}"
    return race(job, make, prepare, gradients_of if backward else features_of, 0.02)


def inference(scene, sites):
    """No tensor outlives a run, so each run builds every rulebook."""
    x = torch.randn(len(sites[0]), 4, dtype=torch.float16, device=gpu.DEVICE)

    def prepare(spconv, model):
        scenes.amplify(model.half())
        return lambda: model(spconv.SparseConvTensor(x, *sites))

    return race(f"SECOND, {BATCH} × {scene}", scenes.second, prepare, features_of, 0.02)


def training(scene, sites):
    """Rulebooks, both passes under autocast, and the update. Its rate is 0, so that every step is the same."""
    x, labels = torch.randn(len(sites[0]), 4, device=gpu.DEVICE), sites[0][:, 1].long() % 20

    def prepare(spconv, model):
        optimiser = torch.optim.SGD(model.train().requires_grad_().parameters(), lr=0)

        def step():
            optimiser.zero_grad()
            with torch.autocast(x.device.type, torch.float16):
                scores = model(spconv.SparseConvTensor(x, *sites)).features
            torch.nn.functional.cross_entropy(scores.float(), labels).backward()
            optimiser.step()
            return scores.detach()

        return step

    job = f"U-Net training step, {BATCH} × {scene}"
    return race(job, lambda spconv: scenes.unet(spconv, WIDTHS), prepare, gpu.on_host, 0.1)


def races():
    for scene in "room", "sweep":
        sites = batched(scene)
        yield training(scene, sites)
        yield inference(scene, sites)
        for backward in False, True:
            for channels in CHANNELS:
                yield layer(scene, sites, channels, backward)

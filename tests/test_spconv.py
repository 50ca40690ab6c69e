"""The stand-in for spconv: against dense layers, against spconv itself where it is installed, and as models use it."""

import copy
import pickle
import subprocess
import sys
import weakref
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import oddmul.spconv.pytorch as spconv
from oddmul.sparse import Rulebook, conv
from oddmul.spconv.pytorch.functional import sparse_add
from oddmul.spconv.pytorch.utils import PointToVoxel, gather_features_by_pc_voxel_id

GRIDS = {1: [90], 2: [15, 12], 3: [9, 8, 11], 4: [5, 6, 5, 7]}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def real():
    """spconv, on the one thread where it is right."""
    module, before = pytest.importorskip("spconv.pytorch"), torch.get_num_threads()
    torch.set_num_threads(1)
    yield module
    torch.set_num_threads(before)


@pytest.fixture
def builds(monkeypatch):
    """The kind of each rulebook that is built."""
    made = []
    for kind in "submanifold", "strided":
        build = getattr(Rulebook, kind)
        monkeypatch.setattr(Rulebook, kind, lambda *a, _=build, kind=kind, **k: made.append(kind) or _(*a, **k))
    return made


def scene(ndim=3, channels=4):
    indices = (torch.rand(2, *GRIDS[ndim]) < 0.2).nonzero().int()
    indices = indices[torch.randperm(len(indices))]
    return spconv.SparseConvTensor(torch.randn(len(indices), channels), indices, GRIDS[ndim], 2)


def rebuilt(x, module=spconv):
    return module.SparseConvTensor(x.features, x.indices.clone(), x.spatial_shape, x.batch_size)


def rows_at(dense, x):
    return dense.movedim(1, -1)[tuple(x.indices.long().T)]


def same(x, y):
    assert list(x.spatial_shape) == list(y.spatial_shape)
    assert sorted(x.indices.tolist()) == sorted(y.indices.tolist())
    torch.testing.assert_close(x.dense(), y.dense(), rtol=1e-4, atol=1e-5)


class UNet(nn.Module):
    def __init__(self, sp):
        super().__init__()

        def block(layer):
            return sp.SparseSequential(layer, nn.BatchNorm1d(layer.out_channels), nn.ReLU())

        self.stem = block(sp.SubMConv3d(4, 8, 5, padding=1, bias=False, indice_key="stem"))
        self.inner = sp.SparseSequential(
            down=block(sp.SparseConv3d(8, 8, 3, 2, 1, bias=False, indice_key="down")),
            body=block(sp.SubMConv3d(8, 8, 3, bias=False, indice_key="inner")),
            deeper=block(sp.SparseConv3d(8, 8, 2, 2, bias=False, indice_key="deeper")),
            back=block(sp.SparseInverseConv3d(8, 8, 2, "deeper", bias=False)),
            again=block(sp.SubMConv3d(8, 8, 3, bias=False, indice_key="inner")),
            up=block(sp.SparseInverseConv3d(8, 8, 3, "down", bias=False)),
        )
        self.head = sp.SubMConv3d(16, 4, 1, padding=1, indice_key="stem")

    def forward(self, x):
        x = self.stem(x)
        return self.head(x.replace_feature(torch.cat([x.features, self.inner(x).features], 1)))


@pytest.mark.parametrize("ndim", [1, 2, 3])
@pytest.mark.parametrize("groups", [1, 2])
def test_convolutions_against_dense_ones_in_eval_with_bias(ndim, groups):
    x, forward, backward = scene(ndim), *(getattr(F, f"{name}{ndim}d") for name in ("conv", "conv_transpose"))
    subm, down, transposed = (
        getattr(spconv, f"{name}{ndim}d")(4, 4, 3, 2, 1, groups=groups, indice_key=name).eval()
        for name in ("SubMConv", "SparseConv", "SparseConvTranspose")
    )
    up = getattr(spconv, f"SparseInverseConv{ndim}d")(4, 4, 3, "SparseConv")

    def check(layer, x, function, weight, *geometry, **options):
        y, dense = layer(x), function(x.dense(), weight, layer.bias, *geometry, groups=layer.groups, **options)
        assert y.spatial_shape == list(dense.shape[2:])
        torch.testing.assert_close(y.features, rows_at(dense, y))
        gradients = [torch.autograd.grad(z.square().mean(), layer.weight) for z in (y.features, rows_at(dense, y))]
        torch.testing.assert_close(*gradients)
        return y.replace_feature(y.features.detach())

    def turned(layer):
        return layer.weight.unflatten(0, (layer.groups, -1)).movedim(-1, 1).flatten(0, 1)

    check(subm, x, forward, subm.weight.movedim(-1, 1), 1, 1)
    check(transposed, x, backward, turned(transposed), 2, 1)
    coarse = check(down, x, forward, down.weight.movedim(-1, 1), 2, 1)
    fine = check(up, coarse, backward, turned(up), 2, 1, output_padding=[1 - size % 2 for size in x.spatial_shape])
    assert torch.equal(fine.indices, x.indices)


def test_a_1x1_layer_reads_its_weights_in_place():
    x = scene()
    for layer in spconv.SubMConv3d(4, 8, 1, 2), spconv.SparseConv3d(4, 8, 1):
        y = layer(x)
        assert y.indices is x.indices
        torch.testing.assert_close(y.features, x.features @ layer.weight.view(4, 8) + layer.bias)


def test_pooling_against_dense_pooling():
    x = scene()
    present = x.replace_feature(torch.ones_like(x.features)).dense()
    lowest = x.dense().masked_fill(present == 0, -np.inf)
    for layer, dense in [
        (spconv.SparseMaxPool3d(2), F.max_pool3d(lowest, 2)),
        (spconv.SparseMaxPool3d(3, 1, 1, subm=True), F.max_pool3d(lowest, 3, 1, 1)),
        (spconv.SparseAvgPool3d(3, 2, 1), F.avg_pool3d(x.dense(), 3, 2, 1) / F.avg_pool3d(present, 3, 2, 1)),
    ]:
        y = layer(x)
        assert y.spatial_shape == list(dense.shape[2:])
        torch.testing.assert_close(y.features, rows_at(dense, y))
    torch.testing.assert_close(spconv.SparseGlobalMaxPool()(x), lowest.amax((2, 3, 4)))
    torch.testing.assert_close(spconv.SparseGlobalAvgPool()(x), x.dense().sum((2, 3, 4)) / present.sum((2, 3, 4)))


@pytest.mark.parametrize("ndim", GRIDS)
def test_layers_against_spconv(ndim, real):
    def layers(sp):
        subm, conv, transposed, inverse, pool = (
            getattr(sp, f"{name}{ndim}d")
            for name in ("SubMConv", "SparseConv", "SparseConvTranspose", "SparseInverseConv", "SparseMaxPool")
        )
        yield from (subm(4, 8, *geometry, bias=False) for geometry in [(3,), (3, 2, 5, 2), (1,), (1, 2)])
        for geometry in (3, 2, 1), (2, 2), (1,), (1, 2), ([3, 1, 2, 1][:ndim], [1, 2, 3, 1][:ndim], 1, 1), (3, 1, 2, 2):
            yield conv(4, 8, *geometry, bias=False, record_voxel_count=True)
        yield from (transposed(4, 8, *geometry, bias=False) for geometry in [(3, 2, 1), (2, 2), (1,)])
        yield sp.SparseSequential(conv(4, 8, 3, 2, bias=False, indice_key="a"), inverse(8, 4, 3, "a", bias=False))
        # On a CPU, spconv's maximum is never below 0.
        yield sp.SparseSequential(nn.ReLU(), pool(2, indice_key="a"), inverse(4, 4, 2, "a", bias=False))
        yield sp.SparseSequential(nn.ReLU(), pool(3, 2, 1))

    x = scene(ndim)
    for ours, theirs in zip(layers(spconv), layers(real), strict=True):
        ours.load_state_dict(theirs.state_dict())
        with torch.no_grad():
            same(ours(x), theirs(rebuilt(x, real)))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@torch.no_grad()
def test_a_unet_from_spconvs_state_dict(real):
    x, ours, theirs = scene(), UNet(spconv), UNet(real)
    ours.load_state_dict(theirs.state_dict())
    for training in True, False:
        same(ours.train(training)(x), theirs.train(training)(rebuilt(x, real)))


def test_a_checkpoint_from_version_1():
    new, old = UNet(spconv), UNet(spconv)
    state = {key: w.movedim(0, -1) if w.ndim == 5 else w for key, w in new.state_dict().items()}
    state["head.weight"] = new.head.weight.view(1, 1, 1, 16, 4)
    old.load_state_dict(state)
    torch.testing.assert_close(old.state_dict(), new.state_dict())
    assert state["head.weight"].shape == (1, 1, 1, 16, 4)


def test_a_unet_under_autocast_compile_inference_mode_and_pickling():
    x, model = scene(), UNet(spconv)
    expected = model(x).features
    gradients = torch.autograd.grad(expected.square().mean(), list(model.parameters()))
    compiled = torch.compile(model, backend="aot_eager")(rebuilt(x)).features
    torch.testing.assert_close(compiled, expected)
    torch.testing.assert_close(torch.autograd.grad(compiled.square().mean(), list(model.parameters())), gradients)
    with torch.inference_mode():
        torch.testing.assert_close(pickle.loads(pickle.dumps(model))(copy.deepcopy(x)).features, expected)
    with torch.autocast("cpu"):
        rough = model(x).features
    rough.sum().backward()
    assert (rough.dtype, model.head.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(rough.float(), expected, rtol=0.05, atol=0.05)


def test_rulebooks_are_reused_with_or_without_keys_and_then_freed(builds):
    torch.manual_seed(1)  # sites that no tensor left by another test has
    x, layers = scene(), [spconv.SubMConv3d(4, 4, 3, indice_key=key) for key in (None, "a", "b")]
    down = spconv.SparseConv3d(4, 4, 2, 2, indice_key="down")
    for layer in layers:
        y = layer(down(layer(x)))
        layer(rebuilt(y))
    assert builds == ["submanifold", "strided", "submanifold"]
    assert not x.indice_dict
    assert torch.equal(y.find_indice_pair("down").indices, x.indices)
    rulebook = weakref.ref(y.indice_dict["down"].rulebook)
    del x, y
    assert rulebook() is None


@pytest.mark.parametrize("change", ["in place", "through NumPy", "assigned", "fewer rows", "grid"])
def test_a_rulebook_is_never_stale(change):
    model = spconv.SparseSequential(spconv.SubMConv3d(4, 4, 3, indice_key="a"), spconv.SparseConv3d(4, 4, 3, 2, 1))
    x = model[0](scene())
    model(x)
    if change == "in place":
        x.indices[:, 1:] //= 2
    elif change == "through NumPy":
        x.indices.numpy()[[1, 2]] = x.indices.numpy()[[2, 1]]
    elif change == "assigned":
        x.indices = x.indices.long().T.contiguous().T.flip(0)
    elif change == "fewer rows":
        x = x.replace_feature(x.features[:50])
        x.indices = x.indices[:50]
    else:
        x.spatial_shape = np.array([20, 20, 20])
    found, (subm, down) = model(x), (layer.weight.movedim(0, -1).detach() for layer in model)
    rulebook = Rulebook.strided(x.indices, 3, 2, 1, shape=x.spatial_shape)
    middle = conv(x.features, subm, Rulebook.submanifold(x.indices), model[0].bias)
    assert found.indices.tolist() == rulebook.sites.tolist()
    assert torch.equal(found.features, conv(middle, down, rulebook, model[1].bias))


def test_indices_that_a_layer_made_are_shared_and_watched_once_they_are_asked_for():
    layer, x = spconv.SubMConv3d(4, 4, 3), spconv.SparseConv3d(4, 4, 2, 2)(scene())
    y = layer(x)
    x.indices[:, 1:] //= 2
    assert y.indices is x.indices
    assert torch.equal(layer(y).features, layer(rebuilt(y)).features)
    y.indices = y.indices[:0]
    assert len(x.indices) == len(x.features)


def test_sizes_may_be_numpy_or_torch_numbers():
    x, plain = scene(), spconv.SparseConv3d(4, 4, 3, (1, 2, 2), 1)
    layer = spconv.SparseConv3d(np.int64(4), 4, torch.tensor(3), np.array([1, 2, 2]), list(torch.ones(3).int()))
    layer.load_state_dict(plain.state_dict())
    given = spconv.SparseConvTensor(x.features, x.indices, torch.tensor(x.spatial_shape), x.indices[:, 0].max() + 1)
    same(layer(given), plain(x))


def test_a_maximum_may_be_changed_in_place():
    x, layer = scene(), spconv.SparseMaxPool3d(2)
    x.features.requires_grad_()
    results = (spconv.SparseSequential(layer, nn.ReLU(inplace))(x).features for inplace in (True, False))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x.features) for y in results))


def test_an_inverse_restores_indices_as_they_were():
    x = scene()
    before, y = x.indices.clone(), spconv.SparseConv3d(4, 4, 2, 2, indice_key="a")(x)
    x.indices.zero_()
    up = spconv.SparseInverseConv3d(4, 4, 2, "a")
    assert torch.equal(up(y).indices, before)
    y.indices[:] = y.indices.flip(0)
    with pytest.raises(ValueError, match="indices have changed since layer 'a'"):
        up(y)


def test_no_sites_and_a_stride_that_leaves_none():
    model = spconv.SparseSequential(spconv.SparseConv3d(4, 4, 1, 2), nn.BatchNorm1d(4), spconv.SubMConv3d(4, 8, 3))
    for count in 0, 1:
        x = spconv.SparseConvTensor(torch.ones(count, 4, requires_grad=True), torch.ones(count, 4).int(), [4, 4, 4], 2)
        y = model(x)
        assert (y.features.shape, y.indices.shape, y.dense().shape) == ((0, 8), (0, 4), (2, 8, 2, 2, 2))
        y.features.sum().backward()
        assert not x.features.grad.any()
        assert not model[0].weight.grad.any()


def test_the_tensor():
    dense = torch.randn(2, 3, 4, 5) * (torch.rand(2, 3, 4, 1) < 0.5)
    x = spconv.SparseConvTensor.from_dense(dense)
    assert (x.spatial_shape, x.spatial_size, x.batch_size, x.indices.dtype) == ([3, 4], 12, 2, torch.int32)
    assert torch.equal(x.dense(channels_first=False), dense)
    assert torch.equal(spconv.ToDense()(x), dense.movedim(-1, 1))
    assert x.dense().is_contiguous()
    assert torch.equal((x + rebuilt(x) + x.minus().features).features, x.features)
    assert torch.equal(x.select_by_index(torch.tensor([0, 0])).dense(), 2 * x.select_by_index([0]).dense())


def test_sums_and_tables():
    x, y = scene(), scene()
    torch.testing.assert_close(sparse_add(x, y).dense(), x.dense() + y.dense())
    same(spconv.tables.AddTableMisaligned()([x, y]), sparse_add(x, y))
    keyed = spconv.SubMConv3d(4, 4, 3, indice_key="a")(x)
    total = sparse_add(x.select_by_index([5, 3]), keyed)
    assert total.indices is keyed.indices
    assert list(total.indice_dict) == ["a"]
    both = spconv.ConcatTable().add(spconv.Identity()).add(spconv.SparseReLU())
    added, joined = (spconv.SparseSequential(both, table())(x) for table in (spconv.AddTable, spconv.JoinTable))
    assert torch.equal(added.features, x.features + x.features.relu())
    assert torch.equal(joined.features, torch.cat([x.features, x.features.relu()], 1))
    with pytest.raises(ValueError, match="different indices"):
        x + y


def test_the_container():
    model = spconv.SparseSequential(OrderedDict(norm=spconv.SparseBatchNorm(4)), out=spconv.ToDense())
    model.add(nn.Flatten())
    assert [name for name, _ in model.named_children()] == ["norm", "out", "2"]
    assert (len(model), model[-1], model(scene()).shape) == (3, model[2], (2, 4 * 9 * 8 * 11))
    assert list(map(spconv.modules.is_spconv_module, model)) == [True, True, False]


def changed(**members):
    x = scene()
    for name, value in members.items():
        setattr(x, name, value)
    return x


def one_site(*site):
    return changed(features=torch.ones(1, 4), indices=torch.tensor([site]))


LAYER = spconv.SubMConv3d(4, 4, 3, indice_key="a")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: LAYER(one_site(0, 1, 1, -1)), ValueError, "within batch_size 2 and spatial_shape"),
        (lambda: LAYER(one_site(0, 9, 1, 1)), ValueError, "within batch_size"),
        (lambda: one_site(2, 1, 1, 1).dense(), ValueError, "within batch_size"),
        (lambda: LAYER(one_site(0, 1, 1)), ValueError, r"indices has shape \(1, 3\)"),
        (lambda: LAYER(one_site(0, 1, 1, 1.5)), TypeError, "indices has dtype torch.float32"),
        (lambda: LAYER(changed(features=torch.ones(3, 4))), ValueError, r"features has shape \(3, 4\)"),
        (lambda: LAYER(changed(features=torch.ones(1, 4, device="meta"), indices=[[0] * 4])), ValueError, "is on meta"),
        (lambda: spconv.SubMConv3d(4, 4, 1)(scene(channels=5)), ValueError, "features has 5 channels"),
        (lambda: LAYER(scene(channels=5)), ValueError, "features has 5 channels"),
        (lambda: LAYER(scene(2)), ValueError, "needs 3 dimensions"),
        (lambda: LAYER(torch.ones(3, 4)), TypeError, "input is a Tensor"),
        (lambda: spconv.SubMConv3d(4, 4, (1, 3, 3), indice_key="a")(LAYER(scene())), ValueError, "a key of its own"),
        (lambda: spconv.SparseInverseConv3d(4, 4, 3, "a")(LAYER(scene())), ValueError, "a strided or pooling layer"),
        (lambda: spconv.SparseInverseConv3d(4, 4, 3, "b")(scene()), ValueError, "indice_key is 'b'"),
        (
            lambda: spconv.SparseInverseConv3d(4, 4, 3, "a")(spconv.SparseMaxPool3d(2, indice_key="a")(scene())),
            ValueError,
            r"pass \[2, 2, 2\]",
        ),
        (lambda: spconv.SubMConv3d(4, 4, 2), ValueError, "needs odd sizes"),
        (lambda: spconv.SparseConv3d(4, 4, 1, 1, 1), ValueError, "padding is 1"),
        (lambda: spconv.SparseConv3d(4, 6, 3, groups=4), ValueError, "groups is 4"),
        (lambda: sparse_add(scene(), scene(2)), ValueError, "must agree"),
        (lambda: PointToVoxel([1, 0], [0, 0, 1, 1], 2, 1, 1), ValueError, "vsize_xyz"),
        (lambda: PointToVoxel([1, 1], [0, 2, 1, 1], 2, 1, 1), ValueError, "coors_range_xyz"),
        (lambda: PointToVoxel([1, 1], [0, 0, 1, 1], 3, 1, 1)(torch.ones(5, 2)), ValueError, "rows of 3 features"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_point_to_voxel():
    points = [[0.5, 0.5, 0.5, 1], [0, 0, 0, 2], [0.7, 0.5, 0.5, 3], [2, 0, 0, 4], [1.5, 2.7, 0, 5], [1, 1, 1, 6]]
    points = torch.tensor([*points, [np.nan, 0, 0, 7], [0, -0.01, 0, 8]])
    voxeliser = PointToVoxel([1, 1, 1], [0, 0, 0, 2, 3, 4], 4, 2, 2)
    voxels, indices, counts, rows = voxeliser.generate_voxel_with_id(points)
    assert voxeliser.grid_size == [4, 3, 2]
    assert (voxels[..., 3].tolist(), indices.tolist(), counts.tolist()) == (
        [[1, 2], [5, 0]],
        [[0, 0, 0], [0, 2, 1]],
        [2, 1],
    )
    assert gather_features_by_pc_voxel_id(torch.tensor([10, 20]), rows, -1).tolist() == [10, 10, 10, -1, 20, -1, -1, -1]
    assert voxeliser(points, empty_mean=True)[0][..., 3].tolist() == [[1, 2], [5, 5]]
    assert [x.shape for x in voxeliser(points[:0])] == [(0, 2, 4), (0, 3), (0,)]


@pytest.mark.parametrize("most", [500, 100_000])
def test_point_to_voxel_against_spconv(most):
    theirs = pytest.importorskip("spconv.pytorch.utils").PointToVoxel
    points = torch.randn(50_000, 4).round(decimals=2)
    arguments = ([0.05, 0.16, 0.1], [0, -1.3, -3, 2.42, 1, 1], 4, most, 3)
    found, expected = (make(*arguments).generate_voxel_with_id(points) for make in (PointToVoxel, theirs))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


AS_FRAMEWORKS_DO = """
import importlib.util, sys, numpy as np, torch, oddmul.spconv
sys.modules["cumm"] = None  # as if it were not installed
oddmul.spconv.install()
oddmul.spconv.install()

import spconv
assert importlib.util.find_spec("spconv") and spconv.__version__ >= "2.0.0" and float(spconv.__version__[2:]) >= 2.2
spconv.constants.SPCONV_USE_DIRECT_TABLE = False
assert not hasattr(spconv.utils, "VoxelGenerator") and not hasattr(spconv.utils, "VoxelGeneratorV2")

import cumm.tensorview as tv
from spconv.core import ConvAlgo
from spconv.utils import Point2VoxelCPU3d
voxeliser = Point2VoxelCPU3d(vsize_xyz=[1, 1, 1], coors_range_xyz=np.array([0, 0, 0, 4, 4, 4]), num_point_features=3,
                             max_num_points_per_voxel=5, max_num_voxels=9)
voxels, indices, counts = voxeliser.point_to_voxel(tv.from_numpy(np.float32([[1, 2, 3]])))
assert indices.numpy().tolist() == [[3, 2, 1]]

import spconv.pytorch as sp
from spconv.pytorch.conv import SparseConvolution
assert SparseConvolution is oddmul.spconv.pytorch.conv.SparseConvolution is sp.conv.SparseConvolution
layer, seen = sp.SubMConv3d(3, 4, 3, algo=ConvAlgo.Native), []
sp.SparseModule._load_from_state_dict = lambda self, *rest: seen.append(self)
layer.load_state_dict({})
assert seen == [layer]

sys.modules["spconv"] = np
try:
    oddmul.spconv.install()
except RuntimeError as error:
    print(error)
"""


def test_install():
    result = subprocess.run([sys.executable, "-c", AS_FRAMEWORKS_DO], capture_output=True, text=True)
    assert result.stdout.startswith("spconv has been imported already"), result.stderr

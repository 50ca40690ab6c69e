"""Sparse convolution on a GPU, against the definitions and the CPU back end."""

import pickle
import re

import numpy as np
import pytest
import stand_in
import torch
from test_sparse import cloud, definition, neighbours, random_pairs, small_integers

import oddmul.spconv.pytorch as spconv
from oddmul import sparse
from oddmul.gpu.sparse import channels, keys, pieces, products, rulebooks, tiles
from oddmul.nn import sparse as operators
from oddmul.sparse import Rulebook
from oddmul.spconv.pytorch.functional import sparse_add
from oddmul.spconv.pytorch.utils import PointToVoxel
from oddmul.spconv.utils import Point2VoxelCPU3d

pytestmark = pytest.mark.usefixtures("gpu")


def listed(rulebook):
    forward, backward = ([sorted(rows.tolist()) for rows in r.pairs()] for r in (rulebook, rulebook.inverse()))
    assert forward == [sorted(pair[::-1] for pair in pairs) for pairs in backward]
    return [list(map(tuple, pairs)) for pairs in forward]


def same_rulebook(gpu, make, sites, *geometry, **options):
    gpu.leaving = False
    found, expected = (make(x, *geometry, **options) for x in (gpu.put(sites), sites))
    assert (found.device, found.shape, found.outputs) == (gpu.device, expected.shape, expected.outputs)
    if expected.sites is not None:
        np.testing.assert_array_equal(gpu.get(found.sites), expected.sites, strict=True)
    gpu.leaving = True  # `pairs` reads each offset's count
    assert listed(found) == listed(expected)


def from_pairs(gpu, pairs, *rows):
    return Rulebook.from_pairs(map(gpu.put, pairs), *rows)


@pytest.mark.parametrize(
    ("shape", "kernel", "dilation", "repeats"),
    [
        ((60,), [5], [2], True),
        ((9, 9), [2, 3], [2, 1], True),
        ((4, 5, 6), [3, 3, 3], [1, 1, 1], False),
        ((3, 3, 3, 3), [1, 2, 1, 3], [1, 1, 1, 1], True),
    ],
)
def test_submanifold_rulebooks(gpu, shape, kernel, dilation, repeats, rng):
    sites = cloud(rng, 70, shape, repeats=repeats) - 2
    rulebook, gpu.leaving = Rulebook.submanifold(gpu.put(sites), kernel, dilation), True
    assert listed(rulebook) == list(neighbours(sites, kernel, dilation))


def test_strided_and_transposed_rulebooks_are_the_cpus_row_for_row(gpu, rng):
    same_rulebook(gpu, Rulebook.strided, cloud(rng, 530, (40,), repeats=True), 3, 2, 1, shape=40)
    same_rulebook(gpu, Rulebook.strided, cloud(rng, 60, (6, 7, 8)), 3, 2, (0, 1, 1), shape=(6, 7, 8))
    same_rulebook(gpu, Rulebook.strided, cloud(rng, 60, (9, 9)) - 5, (2, 3), (3, 2), (0, 2), (2, 1))
    sites = cloud(rng, 30, (2, 3, 2, 4), repeats=True)
    same_rulebook(gpu, Rulebook.transposed, sites, (1, 2, 1, 3), 2, (0, 1, 0, 1), shape=(2, 3, 2, 4), output_padding=1)


@pytest.mark.parametrize("far", [2**31 - 2, 2**57])
def test_grids_whose_volume_passes_64_bits(gpu, far, rng):
    sites = cloud(rng, 30, (2, 2, 2), repeats=True) + far * rng.choice([-1, 1], (30, 1)) * rng.choice([-1, 1], 4)
    sites = sites.astype(np.int32 if far < 2**31 else np.int64)
    same_rulebook(gpu, Rulebook.submanifold, sites, (1, 1, 3))
    same_rulebook(gpu, Rulebook.transposed, sites, (1, 1, 2), 2, 1)
    same_rulebook(gpu, Rulebook.strided, abs(sites), (1, 1, 3), 2, shape=far + 3)


def test_a_repeated_site_and_a_negative_one(gpu):
    sites = gpu.put([[0, 1, 1, 1], [0, 1, 1, 1], [0, 1, 1, 2], [0, 1, 2, -1]])
    out = sparse.conv(gpu.put([[1], [10], [100], [7]]), gpu.put(np.ones((27, 1, 1))), Rulebook.submanifold(sites))
    assert out.tolist() == [[101], [110], [111], [7]]


def test_sites_as_users_hold_them(gpu, rng):
    sites = cloud(rng, 20, (5, 5))
    for given in np.asfortranarray(sites, np.int64), sites.astype(np.uint8), sites.astype(np.uint64):
        same_rulebook(gpu, Rulebook.strided, given, 2, 2)


def check_layer(gpu, rng, inputs, outputs, groups=1, dtype=torch.float32, rows=(50, 70), sizes=(90, 0, 5)):
    pairs = random_pairs(rng, *rows, sizes)
    rulebook = from_pairs(gpu, pairs, *rows)
    shapes = (rows[0], inputs), (len(pairs), inputs // groups, outputs), (outputs,), (rows[1], outputs)
    x, w, b, g = arrays = [small_integers(rng, *shape) for shape in shapes]
    out, dx, dw = definition(x, w, pairs, rows[1], g, groups)
    x, w, b, g = (gpu.put(array).to(dtype) for array in arrays)
    found = sparse.conv(x, w, rulebook, b, groups=groups), *sparse.conv_backward(x, w, rulebook, g, groups=groups)
    sums = torch.promote_types(dtype, torch.float32)
    for tensor, array, kind in zip(found, (out + arrays[2], dx, dw, arrays[3].sum(0)), (dtype, dtype, sums, sums)):
        torch.testing.assert_close(tensor, gpu.put(array).to(kind), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("inputs", "outputs", "groups", "dtype"),
    [
        (3, 16, 1, torch.float32),
        (19, 70, 1, torch.float32),
        (131, 140, 1, torch.float16),
        (70, 33, 1, torch.bfloat16),
        (7, 22, 1, torch.float64),
        (12, 60, 3, torch.float16),
        (2, 4, 2, torch.float32),
        (1, 1, 1, torch.float64),
        (131, 131, 131, torch.bfloat16),
    ],
)
def test_channels_groups_and_dtypes(gpu, inputs, outputs, groups, dtype, rng):
    check_layer(gpu, rng, inputs, outputs, groups, dtype, rows=(20, 24) if groups > 100 else (50, 70))


@pytest.mark.parametrize("groups", [1, 4])
def test_a_weight_gradient_summed_in_several_pieces(gpu, groups, rng):
    check_layer(gpu, rng, 4, 4, groups, torch.float16, rows=(200, 250), sizes=(3, 2400, 0, 256, 157))


def test_tall_tiles_and_more_offsets_than_a_signature_has_bits(gpu, rng):
    gpu.patch(tiles, "processors", lambda _: 1)
    check_layer(gpu, rng, 4, 4, 1, torch.float16, rows=(130, 140), sizes=[4] * 35)


def test_rows_are_sorted_so_that_tiles_skip_offsets(gpu, rng):
    rows = rng.permutation(256).reshape(4, 64, 1).repeat(2, 2)
    rulebook = from_pairs(gpu, rows, 256, 256)
    assert sorted(rulebook.forward.table.tiles.taps.tolist()) == [0, 1, 2, 3]


def test_operands_as_users_hold_them(gpu, rng):
    pairs = random_pairs(rng, 20, 30, (20, 7))
    x, w, b = small_integers(rng, 20, 5), small_integers(rng, 2, 5, 6), small_integers(rng, 6)
    expected, rulebook = sparse.conv(x, w, Rulebook.from_pairs(pairs, 20, 30), b), from_pairs(gpu, pairs, 20, 30)
    by_columns, spaced = w.swapaxes(1, 2).copy().swapaxes(1, 2), w.repeat(2, 2)[..., ::2]
    for features, weights, bias in (np.asfortranarray(x), by_columns, b.repeat(2)[::2]), (x, spaced.astype(int), b):
        found = sparse.conv(gpu.put(features), gpu.put(weights), rulebook, gpu.put(bias), progress=True)
        np.testing.assert_array_equal(gpu.get(found), expected, strict=True)
    found = sparse.conv(gpu.put(x), gpu.put(spaced), pickle.loads(pickle.dumps(rulebook)), gpu.put(b))
    np.testing.assert_array_equal(gpu.get(found), expected)


def test_a_rulebook_moves_from_the_host(gpu, rng):
    sites, x, w = cloud(rng, 30, (6, 6)), small_integers(rng, 30, 2), small_integers(rng, 2, 2, 2, 3)
    before = Rulebook.strided(sites, 2, 2, shape=6)
    after = before.to(gpu.device)
    assert (after.to(gpu.device), after.shape, after.sites.tolist()) == (after, (3, 3), before.sites.tolist())
    assert repr(after) == f"{repr(before)[:-1]}, on {gpu.device}>"
    np.testing.assert_array_equal(gpu.get(sparse.conv(gpu.put(x), gpu.put(w), after)), sparse.conv(x, w, before))
    if not stand_in.INTERPRETED:
        np.testing.assert_array_equal(sparse.conv(x, w, after.to("cpu")), sparse.conv(x, w, before))


def test_a_nan_among_the_features_reaches_only_its_own_rows(gpu):
    rulebook, x = from_pairs(gpu, [[[0, 0]], [[1, 1], [2, 2]]], 3, 4), np.ones((3, 7), np.float32)
    x[0, 0], x[1, 1] = np.nan, np.inf
    operands = gpu.put(x), gpu.put(np.ones((2, 7, 2))), rulebook
    np.testing.assert_array_equal(gpu.get(sparse.conv(*operands))[:, 0], [np.nan, np.inf, 7, 0])
    assert sparse.conv_backward(*operands, gpu.put(np.ones((4, 2)))).weights.isnan().sum() == 2


@pytest.mark.parametrize(("channels", "groups"), [(20, 1), (20, 2), (4, 4)])
def test_an_infinite_weight_reaches_only_the_rows_with_a_pair_at_its_offset(gpu, channels, groups, rng):
    sites, x = cloud(rng, 90, (12, 12)), np.ones((90, channels), np.float32)
    w, bias = np.ones((9, channels // groups, channels), np.float32), np.arange(channels, dtype=np.float32)
    w[0, 0, 1], w[5, 0, 2] = np.inf, np.nan
    expected = sparse.conv(x, w, Rulebook.submanifold(sites), bias, groups=groups)
    assert 0 < np.isfinite(expected[:, 1]).sum() < len(x)
    found = sparse.conv(gpu.put(x), gpu.put(w), Rulebook.submanifold(gpu.put(sites)), gpu.put(bias), groups=groups)
    np.testing.assert_array_equal(gpu.get(found), expected)


def test_no_sites_no_outputs_and_no_channels(gpu):
    none, one = gpu.put(np.empty((0, 4), np.int32)), gpu.put([[0, 1, 1, 1]])
    made = [Rulebook.submanifold(none, 1), Rulebook.transposed(none, 1), Rulebook.strided(one, 1, 2)]
    for rulebook in *made, made[-1].inverse(), from_pairs(gpu, [[]], 2, 3):
        assert [rows.shape for rows in rulebook.pairs()] == [(0, 2)]
        for inputs, outputs in (4, 4), (0, 4), (4, 0):
            x, w, b = (gpu.put(np.ones(shape)) for shape in ((rulebook.inputs, inputs), (1, inputs, outputs), outputs))
            out = sparse.conv(x, w, rulebook, b)
            np.testing.assert_array_equal(gpu.get(out), np.ones((rulebook.outputs, outputs)), strict=True)
            found = sparse.conv_backward(x, w, rulebook, out)
            torch.testing.assert_close(tuple(found), (x * 0, w * 0, b * rulebook.outputs))
            assert not sparse.pool_backward(x, rulebook, sparse.pool(x, rulebook, "mean"), "mean").any()


@pytest.mark.parametrize("how", ["max", "mean", "sum"])
@pytest.mark.parametrize(("rows", "sizes", "width"), [((30, 40), (50, 0, 9), 5), ((130, 3), (260,), 19)])
def test_pooling(gpu, how, rows, sizes, width, rng):
    pairs = random_pairs(rng, rows[0], rows[1] - 1, sizes)
    x, g = small_integers(rng, rows[0], width) - 4, small_integers(rng, rows[1], width)
    x[pairs[0][0, 0], 1], x[:, 2] = np.nan, -np.inf
    here, there = Rulebook.from_pairs(pairs, *rows), from_pairs(gpu, pairs, *rows)
    np.testing.assert_array_equal(gpu.get(sparse.pool(gpu.put(x), there, how)), sparse.pool(x, here, how), strict=True)
    found = sparse.pool_backward(gpu.put(x), there, gpu.put(g), how)
    np.testing.assert_allclose(gpu.get(found), sparse.pool_backward(x, here, g, how), 1e-5, 1e-6)


@pytest.mark.parametrize(("bounds", "dtype"), [(None, np.float32), (((-1, -2, 0), 2), np.float64)])
def test_voxelize(gpu, bounds, dtype, rng):
    points, features = rng.normal(size=(200, 3)).round(1).astype(dtype), rng.random((200, 5))
    points[:4, 0] = np.nan, np.inf, 2, -1
    options = [{"features": put(features), "batch": put(np.arange(200) % 2)} for put in (gpu.put, np.asarray)]
    found = sparse.voxelize(gpu.put(points), gpu.put([0.7, 1.1, 2]), bounds=bounds, **options[0])
    for tensor, array in zip(found, sparse.voxelize(points, [0.7, 1.1, 2], bounds=bounds, **options[1])):
        np.testing.assert_allclose(gpu.get(tensor), array, 1e-12, strict=True)


def test_voxelize_with_no_points_and_with_distant_ones(gpu):
    assert [x.shape for x in sparse.voxelize(gpu.put(np.empty((0, 2))), 1)] == [(0, 3), (0, 2), (0,), (0,)]
    assert sparse.voxelize(gpu.put([[-1e12], [5.5]]), 0.5).sites.tolist() == [[0, -2 * 10**12], [0, 11]]


@pytest.mark.parametrize(("voxels", "empty_mean"), [(20, False), (1000, True)])
def test_point_to_voxel(gpu, voxels, empty_mean, rng):
    points = rng.normal(size=(200, 4)).round(1).astype(np.float32)
    arguments = [0.7, 1.1, 0.5], [-1, -1.1, -1, 1.1, 2.2, 1], 4, voxels, 3
    voxeliser = PointToVoxel(*arguments, device=gpu.device)
    found = voxeliser.generate_voxel_with_id(gpu.put(points), empty_mean=empty_mean)
    for tensor, array in zip(found, Point2VoxelCPU3d(*arguments)._voxelize(points, empty_mean), strict=True):
        np.testing.assert_allclose(gpu.get(tensor), array, 1e-6, 1e-7, strict=True)
    assert [x.shape for x in voxeliser(gpu.put(points[:0]))] == [(0, 3, 4), (0, 3), (0,)]


@pytest.mark.parametrize("groups", [1, 2])
def test_gradcheck_to_the_second_order(gpu, groups, rng):
    rulebook = Rulebook.submanifold(gpu.put(cloud(rng, 6, (4,))))
    operands = [gpu.put(rng.random(shape)).requires_grad_() for shape in ((6, 2), (3, 2 // groups, 2), 2)]
    for check in torch.autograd.gradcheck, torch.autograd.gradgradcheck:
        assert check(lambda x, w, b: operators.conv(x, w, rulebook, b, groups=groups), operands, fast_mode=True)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = spconv.SubMConv2d(3, 4, 3, indice_key="stem")
        self.body = spconv.SparseSequential(
            spconv.SparseConv2d(4, 6, 2, 2, indice_key="down"),
            torch.nn.BatchNorm1d(6),
            spconv.SubMConv2d(6, 6, 1, groups=2),
            spconv.SubMConv2d(6, 6, (1, 3), groups=6),
            spconv.SparseInverseConv2d(6, 4, 2, "down"),
            spconv.SubMConv2d(4, 4, 1),
        )
        self.side = spconv.SparseSequential(spconv.SparseMaxPool2d(2), spconv.SparseConvTranspose2d(4, 4, (1, 2), 2))

    def forward(self, x):
        x = self.stem(x)
        y = sparse_add(self.body(x), x.select_by_index([3, 1]))
        return y.dense(), self.side(x).dense(False), spconv.SparseGlobalAvgPool()(y)


def training_step(put):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    sites, features = put(cloud(rng, 40, (6, 6), repeats=True)), put(rng.random((40, 3), np.float32)).requires_grad_()
    model = Network().to(features.device)
    results = model(spconv.SparseConvTensor(features, sites, [6, 6], 2))
    return *results, *torch.autograd.grad(sum(y.sin().sum() for y in results), [features, *model.parameters()])


@pytest.fixture(scope="module")
def step_on_the_cpu():
    """Its scope puts it before the stand-in, under which there are no CPU tensors."""
    return training_step(torch.tensor)


def test_a_network_trains_as_on_the_cpu(gpu, step_on_the_cpu):
    found = training_step(gpu.put)
    torch.testing.assert_close(found, [y.to(gpu.device) for y in step_on_the_cpu], rtol=1e-4, atol=1e-4)
    assert {"_convolve", "_correlate", "_fold"} <= {launch[1] for launch in gpu.launches}


def test_autocast_and_a_rulebook_from_inference_mode(gpu, rng):
    layers = spconv.SubMConv1d(3, 4, 3), spconv.SubMConv1d(4, 4, 1)
    model = spconv.SparseSequential(*layers).to(gpu.device)
    x = spconv.SparseConvTensor(gpu.put(rng.random((9, 3), np.float32)), gpu.put(cloud(rng, 9, (8,))), [8], 2)
    with torch.inference_mode():
        expected = model(x).features
    with torch.autocast(gpu.device.type, torch.float16):
        found = model(x).features
    found.sum().backward()
    assert (found.dtype, layers[0].weight.grad.dtype) == (torch.float16, torch.float32)
    torch.testing.assert_close(found.float(), expected, rtol=0.01, atol=0.01)


def test_layers_wait_only_for_indices_that_the_model_can_reach(gpu, rng):
    x = spconv.SparseConvTensor(gpu.put(np.ones((9, 1), np.float32)), gpu.put(cloud(rng, 9, (8,))), [8], 2)
    x, layer = spconv.SparseMaxPool1d(2)(x), spconv.SubMConv1d(1, 1, 3).to(gpu.device)
    waits, equal = [], torch.equal
    gpu.patch(torch, "equal", lambda *tensors: waits.append(1) or equal(*tensors))
    before = layer(layer(x)).features
    assert not waits
    x.indices[:, 1] = 0
    assert not equal(layer(layer(x)).features, before)


def test_new_row_counts_and_grids_compile_nothing(gpu, rng):
    model = spconv.SparseSequential(spconv.SubMConv1d(2, 2, 3), spconv.SparseConv1d(2, 2, 2, 2)).to(gpu.device)
    counts = []
    for rows, size in (35, 50), (64, 48), (1, 2):
        features, sites = gpu.put(np.ones((rows, 2), np.float32)).requires_grad_(), gpu.put(cloud(rng, rows, (size,)))
        model(spconv.SparseConvTensor(features, sites, [size], 2)).features.sum().backward()
        counts.append(gpu.variants())
    assert len(set(counts)) == 1


def test_refusals(gpu):
    sites, x, w = np.zeros((2, 2), int), np.ones((2, 4)), np.ones((3, 4, 4))
    here, there, put = Rulebook.submanifold(sites), Rulebook.submanifold(gpu.put(sites)), gpu.put
    for call, error, message in [
        (lambda: sparse.conv(put(x), put(w), here), ValueError, r"rulebook is on the host; .* \.to\(device\)"),
        (lambda: sparse.pool(x, there), ValueError, "features is on the host and rulebook is on c"),
        (lambda: sparse.conv(put(x), w, there), ValueError, "weights is on the host"),
        (lambda: sparse.conv(put(x[:1]), put(w), there), ValueError, r"features has shape \(1, 4\)"),
        (lambda: sparse.conv(put(x * 1j), put(w), there), TypeError, "features has dtype torch.complex"),
        (lambda: sparse.voxelize(put(x), 1, batch=[0, 0]), ValueError, "batch is on the host"),
        (lambda: sparse.voxelize(put(x), 1e-30), ValueError, "pass a larger size"),
        (lambda: Rulebook.submanifold(put(x)), TypeError, "sites has dtype torch.float64"),
        (lambda: Rulebook.submanifold(put(np.full((1, 2), 2**64 - 1, np.uint64))), ValueError, "2..59"),
        (lambda: Rulebook.strided(put(sites - 1), 3, shape=4), ValueError, "outside shape"),
        (lambda: from_pairs(gpu, [[[0, 3]]], 2, 3), ValueError, "names output row 3"),
        (lambda: from_pairs(gpu, [[[0, 3]]], 2, 2**31), ValueError, "a GPU takes 2..31 - 2"),
        (lambda: Rulebook.from_pairs([put(sites), sites], 2, 3), ValueError, r"pairs\[1\] is on the host"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_features_past_two_to_the_31_elements(gpu):
    count = 2**27 + 5
    x = torch.empty(count, 16, dtype=torch.float16, device=gpu.device)  # only the pages that are touched exist
    x[-1] = 3
    rulebook, ones = from_pairs(gpu, [[[count - 1, 0]]], count, 1), x.new_ones(1, 16, 16)
    for out in sparse.conv(x, ones, rulebook) / 16, sparse.pool(x, rulebook):
        assert out.tolist() == [[3] * 16]
    for groups in 1, 16:
        weights = ones[:, : 16 // groups].clone().requires_grad_()
        operators.conv(x, weights, rulebook, groups=groups).sum().backward()
        assert (weights.grad == 3).all()


@pytest.mark.skipif(stand_in.INTERPRETED, reason="needs programs that run at once, and many of them")
def test_a_large_scene_gives_the_cpus_results_and_the_same_bits_every_time(gpu, rng):
    sites = cloud(rng, 200_000, (40, 200, 200), repeats=True)
    x, w = small_integers(rng, len(sites), 64), small_integers(rng, 27, 64, 96)
    for make in Rulebook.submanifold, lambda sites: Rulebook.strided(sites, 3, 2, 1):

        def run(put, scale, make=make):
            operands = put(x * scale), put(w), make(put(sites))
            out = sparse.conv(*operands)
            return out, *sparse.conv_backward(*operands, out % 3)

        for found, expected in zip(run(gpu.put, 1), run(np.asarray, 1)):
            np.testing.assert_array_equal(gpu.get(found), expected)
        torch.testing.assert_close(run(gpu.put, 0.1), run(gpu.put, 0.1), rtol=0, atol=0)


def test_every_kernel_compiles_and_the_products_use_matrix_units(gpu, rng):
    sites, x, w = gpu.put(cloud(rng, 9, (8,))), *(gpu.put(np.ones(s, "f2")) for s in ((9, 128), (3, 128, 128)))
    rulebook, _ = Rulebook.submanifold(sites), Rulebook.strided(sites, 2, 2)
    gpu.patch(tiles, "processors", lambda _: 0)  # tall tiles need the most shared memory
    for weights, groups in (w, 1), (w[:, :1], 128):
        operators.conv(x, weights.clone().requires_grad_(), rulebook, groups=groups).sum().backward()
    units = {"sm_80": "mma.sync", "sm_90": "wgmma.mma_async", "gfx942": "v_mfma"}
    for kernel in gpu.compile(channels, keys, pieces, products, rulebooks, tiles):
        assert not kernel.spilled
        assert not re.search(r"(atom|red)\.\S*\.b?f\d|atomic_\w*_b?f\d", kernel.assembly)
        if kernel.name in ("_convolve", "_correlate"):
            assert units[kernel.target] in kernel.assembly
            assert ("load_dwordx4" if kernel.target == "gfx942" else "cp.async.cg") in kernel.assembly


def test_float32_is_true_unless_torch_allows_tf32(gpu):
    rulebook, x = from_pairs(gpu, [[[0, 0]]], 1, 1), gpu.put(np.full((1, 16), 1 + 2**-20, np.float32))
    weights = gpu.put(np.eye(16, dtype=np.float32)[None])
    assert torch.equal(sparse.conv(x, weights, rulebook), x)
    torch.set_float32_matmul_precision("high")
    try:
        sparse.conv(x, weights, rulebook)
    finally:
        torch.set_float32_matmul_precision("highest")
    gpu.launches = [launch for launch in gpu.launches if launch[1] == "_convolve"]
    assert [".tf32" in kernel.assembly for kernel in gpu.compile(targets=["sm_90"])] == [False, True]

"""Rulebooks, convolution, pooling and voxels on NumPy arrays, against their definitions."""

import itertools
import pickle
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from holding import ORDERS, guarded, held

import oddmul as om
from oddmul import sparse
from oddmul.arrays import BFLOAT16
from oddmul.cpu import compile, target
from oddmul.cpu.sparse import keys, products
from oddmul.sparse import Rulebook


def cloud(rng, count, shape, batches=2, repeats=False):
    cells = rng.choice(batches * np.prod(shape), count, replace=repeats)
    return np.stack(np.unravel_index(cells, (batches, *shape)), axis=1).astype(np.int32)


def taps(kernel):
    return list(itertools.product(*map(range, kernel)))


def neighbours(sites, kernel, dilation):
    rows, sites = defaultdict(list), [tuple(site) for site in sites.tolist()]
    for row, site in enumerate(sites):
        rows[site].append(row)
    for tap in taps(kernel):
        step = [0] + [k * d - (size - 1) * d // 2 for k, size, d in zip(tap, kernel, dilation)]
        at = [rows[tuple(map(sum, zip(site, step)))] if any(step) else [row] for row, site in enumerate(sites)]
        yield sorted((source, row) for row, sources in enumerate(at) for source in sources)


def reached(sites, kernel, stride, padding, dilation, grid, transposed):
    """For each offset, the pairs of an input row and an output site."""
    for tap in taps(kernel):
        pairs = []
        for row, (batch, *site) in enumerate(sites.tolist()):
            axes = list(zip(site, tap, stride, padding, dilation))
            parts = [(c * s - p + k * d, 0) if transposed else divmod(c + p - k * d, s) for c, k, s, p, d in axes]
            out = [whole for whole, _ in parts]
            if not any(rest for _, rest in parts) and (grid is None or all(0 <= c < n for c, n in zip(out, grid))):
                pairs.append((row, (batch, *out)))
        yield sorted(pairs)


def listed(rulebook):
    forward, backward = rulebook.pairs(), rulebook.inverse().pairs()
    result = [sorted(map(tuple, pairs.tolist())) for pairs in forward]
    assert result == [sorted(map(tuple, pairs[:, ::-1].tolist())) for pairs in backward]
    for rows, groups in rulebook.forward, rulebook.backward:
        for (_, block), (start, stop) in zip(np.ndindex(groups.shape[:2]), groups.reshape(-1, 2)):
            assert (rows[start:stop, 1] // 512 == block).all()
    return result


def check_spread(sites, *geometry, shape=None, transposed=False):
    rulebook = (Rulebook.transposed if transposed else Rulebook.strided)(sites, *geometry, shape=shape)
    expected, outputs = list(reached(sites, *geometry, rulebook.shape, transposed)), rulebook.sites.tolist()
    assert [sorted((row, tuple(outputs[out])) for row, out in pairs) for pairs in listed(rulebook)] == expected
    assert rulebook.outputs == len(outputs) == len({site for pairs in expected for _, site in pairs})


def definition(features, weights, pairs, rows, gradient, groups=1):
    """The result and the two gradients, in float64, by way of block-diagonal weights."""
    x, g, (_, inputs, outputs) = features.astype(float), gradient.astype(float), weights.shape
    mask = np.arange(inputs * groups)[:, None] // inputs == np.arange(outputs) // (outputs // groups)
    out, dx, dw = np.zeros((rows, outputs)), np.zeros(x.shape), []
    for w, (source, to) in zip(weights, (p.T for p in pairs)):
        w = np.tile(w, (groups, 1)) * mask
        np.add.at(out, to, x[source] @ w)
        np.add.at(dx, source, g[to] @ w.T)
        dw.append((x[source].T @ g[to] * mask).reshape(groups, inputs, outputs).sum(0))
    return out, dx, np.array(dw)


def random_pairs(rng, inputs, outputs, sizes=(700, 0, 1, 5, 300)):
    return [rng.integers(0, (inputs, outputs), (size, 2)) for size in sizes]


def small_integers(rng, *shape, dtype=np.float32):
    """Their sums are exact in any order."""
    return rng.integers(-3, 4, shape).astype(dtype)


def check_layer(rng, inputs, outputs, groups=1, dtype=np.float32, rows=(530, 1100), sizes=(700, 0, 1, 5, 300)):
    pairs = random_pairs(rng, *rows, sizes)
    rulebook = Rulebook.from_pairs(pairs, *rows)
    shapes = (rows[0], inputs), (len(pairs), inputs // groups, outputs), (outputs,), (rows[1], outputs)
    x, w, b, g = (guarded(small_integers(rng, *shape, dtype=dtype)) for shape in shapes)
    out, dx, dw = definition(x, w, pairs, rows[1], g, groups)
    np.testing.assert_array_equal(sparse.conv(x, w, rulebook, b, groups=groups), (out + b).astype(dtype), strict=True)
    found = sparse.conv_backward(x, w, rulebook, g, groups=groups)
    np.testing.assert_array_equal(found.features, dx.astype(dtype), strict=True)
    np.testing.assert_array_equal(found.weights, dw)
    np.testing.assert_array_equal(found.bias, g.sum(0, float))


SHAPES = {1: (900,), 2: (30, 33), 3: (9, 12, 10), 4: (5, 6, 5, 7)}


@pytest.mark.parametrize("axes", SHAPES)
@pytest.mark.parametrize("repeats", [False, True])
def test_submanifold_rulebooks(axes, repeats, rng):
    for _ in range(3):
        sites = cloud(rng, 600, SHAPES[axes], repeats=repeats) - 3
        kernel, dilation = rng.integers(1, 7 - axes, axes), rng.integers(1, 3, axes)
        assert listed(Rulebook.submanifold(sites, kernel, dilation)) == list(neighbours(sites, kernel, dilation))


@pytest.mark.parametrize("axes", SHAPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_strided_and_transposed_rulebooks(axes, transposed, rng):
    for shape, shift in (SHAPES[axes], 0), (None, 4), (SHAPES[axes], 0):
        sites = cloud(rng, 600, SHAPES[axes], repeats=True) - shift
        geometry = [rng.integers(*ends, axes).tolist() for ends in ((1, 7 - axes), (1, 5), (0, 3), (1, 4))]
        check_spread(sites, *geometry, shape=shape, transposed=transposed)


@pytest.mark.parametrize("far", [2**20, 2**31 - 4, 2**57])
def test_grids_whose_volume_passes_64_bits(far, rng):
    near = cloud(rng, 300, (3, 3, 3, 3), repeats=True)
    sites = near + far * rng.choice([-1, 1], (300, 1)) * rng.choice([-1, 1], 5)
    sites = sites.astype(np.int32 if far < 2**31 else np.int64)
    assert listed(Rulebook.submanifold(sites)) == list(neighbours(sites, [3] * 4, [1] * 4))
    for transposed in False, True:
        check_spread(sites, [2] * 4, [2] * 4, [1] * 4, [1] * 4, transposed=transposed)
    check_spread(abs(sites), [3, 1, 1, 3], [2] * 4, [0] * 4, [1] * 4, shape=[far + 3] * 4)


def test_a_negative_coordinate_does_not_wrap_into_a_neighbour():
    assert sum(map(len, Rulebook.submanifold([[0, 1, 1, -1], [0, 1, 0, 2]]).pairs())) == 2


def test_a_repeated_site():
    rulebook = Rulebook.submanifold([[0, 1, 1, 1], [0, 1, 1, 1], [0, 1, 1, 2]])
    assert sparse.conv([[1], [10], [100]], np.ones((3, 3, 3, 1, 1)), rulebook).tolist() == [[101], [110], [111]]


def test_sites_as_users_hold_them(rng):
    sites = cloud(rng, 200, (6, 7, 8))
    expected = listed(Rulebook.submanifold(sites))
    others = [sites.astype(dtype) for dtype in ("i8", "u1", "u4", "u8", ">i2")]
    for given in [sites.tolist(), *others, *(held(sites, order) for order in ORDERS)]:
        assert listed(Rulebook.submanifold(given)) == expected


def test_rows_numbered_in_64_bits(monkeypatch, rng):
    monkeypatch.setattr(keys, "_NARROW", 10)
    sites = cloud(rng, 600, (30, 33), repeats=True)
    rulebook = Rulebook.submanifold(sites)
    assert rulebook.forward.rows.dtype == np.int64
    assert listed(rulebook) == list(neighbours(sites, [3, 3], [1, 1]))
    check_spread(sites, [3, 3], [2, 2], [1, 1], [1, 1])
    check_layer(rng, 5, 5)


def test_every_familys_kernels(family, rng):
    check_layer(rng, 13, 70)
    check_layer(rng, 19, 19, groups=19)


@pytest.mark.parametrize(
    ("inputs", "outputs", "groups", "dtype"),
    [
        *(
            (*sizes, np.float32)
            for sizes in [(1, 1, 1), (1, 3, 1), (16, 16, 1), (131, 275, 1), (12, 60, 3), (6, 12, 6)]
        ),
        (160, 160, 40, np.float32),
        (35, 280, 7, np.float16),
        (150, 150, 150, np.float32),
        *((*sizes, dtype) for sizes in [(7, 22, 1), (10, 18, 2), (9, 9, 9)] for dtype in (np.float64, np.float16)),
    ],
)
def test_channels_groups_and_dtypes(inputs, outputs, groups, dtype, rng):
    check_layer(rng, inputs, outputs, groups, dtype)


@pytest.mark.parametrize("groups", [1, 16])
def test_a_weight_gradient_summed_in_several_runs(groups, rng):
    check_layer(rng, 16, 16, groups, rows=(5000, 9000), sizes=(20_000, 128, 256, 3))


def test_float16_rounds_as_numpy_does(rng):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)[:, None]
    scales = np.array([1, 1 + 2**-11, 1 + 2**-10, 0.5, 0.75, 3, 2**-12, 1e-30, 1e30], np.float32)
    rulebook = Rulebook.from_pairs([np.arange(2**16).repeat(2).reshape(-1, 2)], 2**16, 2**16)
    found = sparse.conv(halves.repeat(9, 1), scales[None, None], rulebook, groups=9)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(found, (halves * scales).astype(np.float16))


def test_operands_as_users_hold_them(rng):
    rulebook = Rulebook.from_pairs(random_pairs(rng, 40, 50), 40, 50)
    x, w, b = small_integers(rng, 40, 13), small_integers(rng, 5, 13, 70), small_integers(rng, 70)
    expected = sparse.conv(x, w, rulebook, b)
    for order in ORDERS:
        assert (sparse.conv(held(x, order), held(w, order), rulebook, held(b, order)) == expected).all()
    by_columns = guarded(w.swapaxes(1, 2)).swapaxes(1, 2)
    for features, weights in (
        (x, by_columns),
        (x.astype(">f4"), w.astype(int)),
        (np.broadcast_to(x, x.shape), w.tolist()),
    ):
        np.testing.assert_array_equal(sparse.conv(features, weights, rulebook, b), expected, strict=True)
    assert (sparse.conv(x, w, pickle.loads(pickle.dumps(rulebook)), b) == expected).all()


def test_a_rulebook_on_the_host_stays_there():
    rulebook = RULES()
    assert (rulebook.device, rulebook.to("cpu")) == (None, rulebook)
    with pytest.raises(ValueError, match="device is on meta"):
        rulebook.to("meta")


def test_nan_and_infinity_reach_only_their_own_rows(rng):
    rulebook = Rulebook.from_pairs([[[0, 0]], [[1, 1], [2, 2]]], 3, 4)
    x, w = np.ones((3, 7)), np.ones((2, 7, 22))
    x[0, 0], w[1, 3, 5] = np.nan, np.inf
    expected = np.array([np.nan, 7, 7, 0])[:, None].repeat(22, 1)
    expected[1:3, 5] = np.inf
    np.testing.assert_array_equal(sparse.conv(x, w, rulebook), expected)
    assert np.isnan(sparse.conv_backward(x, w, rulebook, np.ones((4, 22))).weights).sum() == 22


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(13, 70, 1), (19, 19, 19)])
def test_the_same_bits_at_every_thread_count(inputs, outputs, groups, rng):
    sites, results = cloud(rng, 6000, (20, 20, 20)), []
    x, w = rng.random((6000, inputs), np.float32), rng.random((27, inputs // groups, outputs), np.float32)
    for count in 1, 2, 7:
        om.set_num_threads(count)
        results.append([])
        for rulebook in Rulebook.submanifold(sites), Rulebook.strided(sites, 3, 2, 1):
            out = sparse.conv(x, w, rulebook, groups=groups)
            results[-1] += [a.tobytes() for a in (out, *sparse.conv_backward(x, w, rulebook, out, groups=groups))]
    assert results[0] == results[1] == results[2]


def test_no_sites_no_outputs_and_no_channels():
    none, one = np.empty((0, 4), np.int32), [[0, 1, 1, 1]]
    rulebooks = [Rulebook.submanifold(none, 1), Rulebook.transposed(none, 1), Rulebook.strided(one, 1, 2)]
    for rulebook in *rulebooks, rulebooks[-1].inverse(), Rulebook.from_pairs([[]], 2, 3):
        for inputs, outputs in (16, 16), (0, 16), (16, 0):
            x, w = np.ones((rulebook.inputs, inputs), np.float32), np.ones((1, inputs, outputs))
            out = sparse.conv(x, w, rulebook, np.ones(outputs))
            np.testing.assert_array_equal(out, np.ones((rulebook.outputs, outputs), np.float32), strict=True)
            found = sparse.conv_backward(x, w, rulebook, out)
            assert (found.features.shape, found.weights.shape) == (x.shape, w.shape)
            assert not found.features.any()
            assert not found.weights.any()
            assert (found.bias == rulebook.outputs).all()
            for how in "max", "mean":
                assert not sparse.pool_backward(x, rulebook, sparse.pool(x, rulebook, how), how).any()
    assert Rulebook.strided(one, 5, shape=2).shape == (0, 0, 0)


@pytest.mark.parametrize("how", ["max", "mean", "sum"])
@pytest.mark.parametrize(("channels", "dtype"), [(3, np.float64), (83, np.float32)])
def test_pooling(how, channels, dtype, rng):
    pairs = random_pairs(rng, 530, 700)
    rulebook, (source, to) = Rulebook.from_pairs(pairs, 530, 700), np.concatenate(pairs).T
    x, g = small_integers(rng, 530, channels, dtype=dtype) - 2, small_integers(rng, 700, channels, dtype=dtype)
    x[source[0], 1] = np.nan
    expected = [getattr(np, how)(x[source[to == i]], axis=0) if i in to else np.zeros(channels) for i in range(700)]
    np.testing.assert_allclose(sparse.pool(guarded(x), rulebook, how), expected, 1e-6)
    winners = (x[source] == np.array(expected)[to]) | np.isnan(x[source])
    dx = np.zeros(x.shape)
    np.add.at(dx, source, g[to] * {"max": winners, "mean": 1 / np.bincount(to)[to, None], "sum": 1}[how])
    np.testing.assert_allclose(sparse.pool_backward(x, rulebook, g, how), dx, 1e-5, 1e-5)


@pytest.mark.parametrize("bounds", [None, ((-1, -2, 0), 2)])
def test_voxelize(bounds, rng):
    points, features, batch = rng.normal(size=(3000, 3)), rng.random((3000, 5)), rng.integers(0, 2, 3000)
    points[:4, 0] = np.nan, np.inf, 2, -1
    size, (low, high), members = np.array([0.5, 0.25, 1]), bounds or (0, np.inf), defaultdict(list)
    for i, point in enumerate(points):
        if np.isfinite(point).all() and (bounds is None or ((point >= low) & (point < high)).all()):
            members[batch[i], *np.floor((point - low) / size)].append(i)
    voxels = sparse.voxelize(points, size, features, batch=batch, bounds=bounds)
    assert list(map(tuple, voxels.sites.tolist())) == list(members)
    assert [np.flatnonzero(voxels.rows == row).tolist() for row in range(len(members))] == list(members.values())
    assert voxels.counts.tolist() == list(map(len, members.values()))
    assert (voxels.rows == -1).sum() == 3000 - voxels.counts.sum()
    np.testing.assert_allclose(voxels.features, [features[rows].mean(0) for rows in members.values()])


def test_voxelize_with_no_points_and_with_distant_ones():
    assert [x.shape for x in sparse.voxelize(np.empty((0, 2)), 1)] == [(0, 3), (0, 2), (0,), (0,)]
    assert sparse.voxelize([[-1e12], [5.5]], 0.5).sites.tolist() == [[0, -2 * 10**12], [0, 11]]


SITES, ONES = np.zeros((2, 4), int), np.ones((2, 4))
RULES = lambda: Rulebook.submanifold(SITES, (1, 3, 3))  # noqa: E731


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Rulebook.submanifold(ONES), TypeError, "sites has dtype float64; pass integers"),
        (lambda: Rulebook.submanifold(SITES[0]), ValueError, r"sites has shape \(4,\)"),
        (lambda: Rulebook.submanifold(SITES, 0), ValueError, "kernel_size is 0"),
        (lambda: Rulebook.submanifold(SITES, 2.5), TypeError, "kernel_size is 2.5"),
        (lambda: Rulebook.submanifold(SITES, (3, 3)), ValueError, "each of the 3 axes"),
        (lambda: Rulebook.submanifold(SITES, 10**6), ValueError, "at most 2..20 offsets"),
        (lambda: Rulebook.submanifold(SITES + 2**62), ValueError, "keep within 2..59"),
        (lambda: Rulebook.submanifold(np.full((1, 2), 2**64 - 1, np.uint64)), ValueError, "2..59"),
        (lambda: Rulebook.transposed(SITES + 2**40, 2, 2**40), ValueError, "keep within 2..59"),
        (lambda: Rulebook.strided(SITES, 3, 0), ValueError, "stride is 0"),
        (lambda: Rulebook.strided(SITES, 3, 1, -1), ValueError, "padding is -1"),
        (lambda: Rulebook.strided(SITES - 1, 3, shape=4), ValueError, "outside shape"),
        (lambda: Rulebook.from_pairs([[[0, 0]], [[0, 3]]], 2, 3), ValueError, r"pairs\[1\] names output row 3"),
        (lambda: Rulebook.from_pairs([[[-1, 0]]], 2, 3), ValueError, "names input row -1"),
        (lambda: Rulebook.from_pairs([[0, 1]], 2, 3), ValueError, r"pairs\[0\] has shape \(2,\)"),
        (lambda: Rulebook.from_pairs([], 2, 3), ValueError, "pairs is empty"),
        (lambda: sparse.conv(ONES, np.ones((9, 4, 4)), SITES), TypeError, "rulebook is a ndarray"),
        (lambda: sparse.conv(ONES[:1], np.ones((9, 4, 4)), RULES()), ValueError, r"features has shape \(1, 4\)"),
        (lambda: sparse.conv(ONES, np.ones((27, 4, 4)), RULES()), ValueError, "the rulebook's kernel is"),
        (lambda: sparse.conv(ONES, np.ones((3, 3, 1, 4, 4)), RULES()), ValueError, "the rulebook's kernel is"),
        (lambda: sparse.conv(ONES, np.ones((9, 3, 4)), RULES()), ValueError, "features has 4 channels"),
        (lambda: sparse.conv(ONES, np.ones((9, 2, 3)), RULES(), groups=2), ValueError, "groups is 2"),
        (lambda: sparse.conv(ONES, np.ones((9, 4, 4)), RULES(), [1]), ValueError, r"bias has shape \(1,\)"),
        (lambda: sparse.conv(ONES * 1j, np.ones((9, 4, 4)), RULES()), TypeError, "features has dtype complex"),
        (lambda: sparse.conv_backward(ONES, np.ones((9, 4, 5)), RULES(), ONES), ValueError, r"gradient .* \(2, 5\)"),
        (lambda: sparse.pool(ONES, RULES(), "min"), ValueError, "how is 'min'"),
        (lambda: sparse.voxelize(ONES, 0), ValueError, "size is 0"),
        (lambda: sparse.voxelize(ONES, [1, 1]), ValueError, "each of the 4 axes"),
        (lambda: sparse.voxelize(ONES, 1e-30), ValueError, "pass a larger size"),
        (lambda: sparse.voxelize(ONES, 1, bounds=(1, 0)), ValueError, "below high"),
        (lambda: sparse.voxelize(ONES, 1, batch=[0]), ValueError, r"batch has shape \(1,\)"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("body", [products._forward, products._weight_gradient])
@pytest.mark.parametrize("name", ["avx512", "avx2", "neon", "twins"])
def test_the_tile_is_fused_and_stays_in_registers_on_each_real_processor(name, body):
    real, dtype = target.FAMILIES["avx512" if name == "twins" else name], np.dtype("float32")
    if name == "twins":
        real, dtype = replace(real, twins=True, features=real.features | {"avx512bf16"}), BFLOAT16
    machine, layer = compile.machine(real), products._layer(real, dtype, np.dtype("int32"), real.twins, 1, 96, 64)
    assembly = machine.emit_assembly(compile.optimised(compile.write(real, body, layer)[0], machine))
    fused = {"neon": "fmla", "twins": "vdpbf16ps"}.get(name, "vfmadd")
    tile = max(assembly.split("\n.LBB"), key=lambda block: block.count(fused))
    tile = tile[: tile.rindex(fused)]
    assert tile.count(fused) + 1 >= layer.height * layer.vectors >= 12
    assert not [
        line for line in tile.splitlines() if ("(%rsp)" in line and "mm" in line) or ("[sp" in line and "q" in line)
    ]


def test_numpy_users_need_no_torch():
    code = "import sys; from oddmul import sparse; sparse.voxelize([[0.5]], 1); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_features_above_four_gibibytes():
    count = 2**26 + 1000
    x = np.zeros((count, 16), np.float32)
    x[-1] = 1
    rulebook = Rulebook.from_pairs([[[count - 1, 0]]], count, 1)
    assert (sparse.conv(x, np.ones((1, 16, 16)), rulebook) == 16).all()
    del x
    assert (sparse.conv(np.ones((1, 16), np.float32), np.ones((1, 16, 16)), rulebook.inverse())[-1] == 16).all()

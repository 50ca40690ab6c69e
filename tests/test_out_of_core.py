"""Products from files into a file. tracemalloc sees NumPy's arrays, the workspaces among them, but not maps."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from holding import counts, same
from numpy.lib.format import open_memmap

import oddmul as om
from oddmul import spill
from oddmul.cpu import bit_products, convolution
from oddmul.semiring import MIN_PLUS

ALLOWED = 1 << 18
FORMS = ["rows", "columns", "values"]
LONG, SHORT = 1 << 17, 64
SHAPES = [(LONG, SHORT, SHORT), (SHORT, LONG, SHORT), (SHORT, SHORT, LONG)]  # even packed, each is 4 times ALLOWED


@pytest.fixture
def mapped(tmp_path, monkeypatch):
    """Also scales the bounds on temporaries down to the size of these tests."""
    monkeypatch.setattr(spill, "HEAP_BYTES", ALLOWED // 4)
    monkeypatch.setattr(bit_products, "TEMPORARY_BYTES", ALLOWED // 2)
    monkeypatch.setattr(convolution, "_PATCH_BYTES", ALLOWED // 8)

    def on_disk(array, mode="r"):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
        np.save(path, array)
        return np.load(path, mode)

    yield on_disk
    for path in tmp_path.iterdir():
        path.unlink()


def bounded(capsys, product, *operands, **options):
    """Its result, once it is seen to draw a bar, and to allocate little besides what the first call keeps."""
    om.set_num_threads(1)  # a helper that missed the first call would allocate its workspace in the second
    product(*operands, **options, progress=True)
    assert "100%" in capsys.readouterr().err
    tracemalloc.start()
    result = product(*operands, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ALLOWED
    return result


def as_packed(mapped, ones, mode="r"):
    return om.BitMatrix.from_packed(mapped(np.packbits(ones, 1), mode), bitorder="big")


def operands(mapped, form, *matrices):
    if form == "values":
        return [mapped(x) for x in matrices]
    return [as_packed(mapped, x > 0) if form == "rows" else as_packed(mapped, x.T.copy() > 0).T for x in matrices]


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_boolean_and_gf2(rng, mapped, capsys, m, n, k):
    a, b = (rng.random(shape, np.float32) < k**-0.5 for shape in ((m, k), (k, n)))
    sums = counts(a, b).astype(np.uint8)
    for form in FORMS:
        given, out = operands(mapped, form, a, b), as_packed(mapped, np.ones((m, n), bool), "r+")
        assert np.array_equal(bounded(capsys, om.boolean.matmul, *given, out=out).to_dense(), sums > 0)
        assert np.array_equal(bounded(capsys, om.gf2.matmul, *given, out=out).to_dense(), sums & 1)


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_products_that_count(rng, mapped, capsys, m, n, k):
    x, y = rng.integers(0, 2, (m, k), np.int8), rng.integers(0, 2, (n, k), np.int8)
    both = x.astype(np.float32) @ y.astype(np.float32).T
    either = x.sum(1, np.float32)[:, None] + y.sum(1, np.float32) - both
    distances, out = either - both, mapped(np.zeros((m, n), np.float32), "r+")
    similarities, sums = both / either, k - 2 * distances
    for form in FORMS:
        given = operands(mapped, form, x, y)
        assert np.array_equal(bounded(capsys, om.binary.hamming, *given, out=out), distances)
        assert np.array_equal(bounded(capsys, om.binary.tanimoto, *given, out=out), similarities)
        given = operands(mapped, form, 2 * x - 1, 2 * y.T - 1)
        assert np.array_equal(bounded(capsys, om.binary.matmul, *given, out=out), sums)


@pytest.mark.parametrize(("m", "n", "k"), [(20_000, 16, 16), (16, 20_000, 16), (16, 16, 20_000)])
def test_semirings_with_witnesses_and_mixed_types(rng, mapped, capsys, m, n, k):
    a, b = rng.random((m, k), np.float32), np.asfortranarray(rng.random((k, n)))
    terms, out = a[:, :, None] + b, mapped(np.zeros((m, n)), "r+")
    values, witnesses = bounded(
        capsys, om.semiring.matmul, mapped(a), mapped(b), MIN_PLUS, out=out, return_witness=True
    )
    same(np.load(values.filename), terms.min(1))
    same(witnesses, terms.argmin(1))


@pytest.mark.parametrize("shape", [(512, 64, 16, 16), (1, 64, 512, 256)])
def test_convolution(rng, mapped, capsys, shape):
    x, weights = (2 * rng.integers(0, 2, size, np.int8) - 1 for size in (shape, (4, 64, 3, 3)))
    expected = om.binary.conv2d(x, weights, padding=1)
    out = mapped(np.zeros_like(expected), "r+")
    assert np.array_equal(bounded(capsys, om.binary.conv2d, mapped(x), weights, padding=1, out=out), expected)


def test_a_result_that_replaces_its_operand(rng, mapped, capsys):
    a, turn = rng.random((LONG, SHORT)) < 0.5, np.roll(np.eye(SHORT), 1, 1)
    bits, numbers = as_packed(mapped, a, "r+"), mapped(a.astype(np.float32), "r+")
    twice = np.roll(a, 2, 1)  # `bounded` multiplies twice
    same(bounded(capsys, om.gf2.matmul, bits, turn, out=bits), twice)
    over = om.semiring.MAX_TIMES
    assert np.array_equal(bounded(capsys, om.semiring.matmul, numbers, np.float32(turn), over, out=numbers), twice)


def test_two_maps_of_one_file_overlap_only_where_they_meet(tmp_path):
    first, other = (np.memmap(tmp_path / name, np.uint8, "w+", shape=100_000) for name in "ab")
    second = np.asarray(np.memmap(tmp_path / "a", np.uint8, "r", offset=70_001))
    assert [spill.may_share_memory(x, second[::-1]) for x in (first[:70_001], first[:70_002], other)] == [0, 1, 0]


def test_only_what_grows_with_a_map_goes_to_disk(tmp_path):
    on_disk, shape = open_memmap(tmp_path / "x.npy", "w+", np.uint8, (4, 4)), (2, spill.HEAP_BYTES)
    assert not spill.empty(shape, np.uint8, np.asarray(on_disk).T[1:]).flags.owndata
    assert spill.empty((9, 9), np.uint8, on_disk).flags.owndata
    assert spill.empty(shape, np.uint8, np.ones(4)).flags.owndata


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps the heap and not file maps")
def test_files_four_times_a_cap_on_the_heap(tmp_path):
    example = Path(__file__).parents[1] / "examples" / "out_of_core.py"
    done = subprocess.run([sys.executable, example, "--folder", tmp_path], capture_output=True, text=True, check=True)
    assert "4.0 times the cap" in done.stdout
    assert "1000 of 1000" in done.stdout

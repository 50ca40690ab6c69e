"""Bits on a GPU: every call answers to the same NumPy definition as on the CPU."""

import copy
import io
import pickle
import re

import numpy as np
import pytest
import torch
from holding import CONVENTIONS, counts, packed, same
from stand_in import INTERPRETED
from test_binary import distances, similarities
from test_layers import CASES, by_definition

import oddmul as om
from oddmul import BitMatrix, arrays
from oddmul.gpu import convolution, packing, search
from oddmul.gpu import counts as product
from oddmul.nn import BinaryLinear, freeze

HELD = [name for name in CONVENTIONS if name != "big words, transposed"]  # tensors have one byte order


def held(gpu, values, convention="plain"):
    """As `holding.packed`, borrowing a tensor on the device."""
    bitorder, _, offset, _, transposed = CONVENTIONS[convention]
    host = packed(values, convention)._packed
    words = gpu.put(host.words.view(CONVENTIONS[convention][1]))
    bits = BitMatrix.from_packed(words, bitorder=bitorder, nbits=host.bits, offset=offset)
    return bits.T if transposed else bits


@pytest.mark.parametrize("dtype", ["bool", "u1", "i2", "i8", "f2", "f4", "f8"])
def test_packs_and_unpacks(gpu, dtype, rng):
    for shape in (70, 203), (3, 2100), (300, 1), (9,), (0, 5), (5, 0), ():
        values = (rng.random(shape) < 0.5).astype(dtype)
        for view in values, values.T, values[..., ::2] if shape else values:
            bits = BitMatrix(gpu.put(view))
            assert (bits.device, bits.count()) == (gpu.device, np.count_nonzero(view))
            same(gpu.get(bits), view)


def test_signs_and_refusals(gpu):
    x = gpu.put(np.float32([[0.0, -0.0, 1, -1, -1e-45, np.inf]]))
    same(gpu.get(BitMatrix.from_signs(x)), [[1, 1, 1, 0, 0, 1]])
    same(gpu.get(BitMatrix.from_signs(x.bfloat16()[:, :4])), [[1, 1, 1, 0]])
    with pytest.raises(ValueError, match=r"holds nan at \(1,\)"):
        BitMatrix.from_signs(gpu.put([1, np.nan]))
    with pytest.raises(ValueError, match=r"holds 2 at \(1, 0\)"):
        BitMatrix(gpu.put([[1, 0], [2, 1]]))
    with pytest.raises(ValueError, match="holds 255"):
        om.binary.matmul(*[gpu.put(np.uint8([1, 255]))] * 2)


@pytest.mark.parametrize("convention", HELD)
def test_any_convention(gpu, convention, rng):
    values, other = rng.random((2, 270, 141)) < 0.5
    bits = held(gpu, values, convention)
    assert bits.count() == values.sum()
    for order in "big", "little":
        same(gpu.get(bits.to_packed(bitorder=order)), np.packbits(values, 1, order))
    same(gpu.get(bits.T.copy()), values.T)
    same(gpu.get(~bits & held(gpu, other, "big")), ~values & other)
    same(gpu.get((bits | gpu.put(other)) ^ bits), other & ~values)
    same(gpu.get(om.vstack([bits, bits[:3]])), np.vstack([values, values[:3]]))
    same(gpu.get(om.hstack([bits[:, :5], bits])), np.hstack([values[:, :5], values]))


def test_big_endian_words(gpu, rng):
    words = rng.integers(0, 2**31, (9, 4), np.int32)
    expected = BitMatrix.from_packed(words, bitorder="big", nbits=128)
    bits = BitMatrix.from_packed(gpu.put(words), bitorder="big")
    same(gpu.get(bits), expected)
    same(gpu.get(om.binary.hamming(bits[:2], bits)), om.binary.hamming(expected[:2], expected))


@pytest.mark.parametrize("convention", ["offset", "transposed", "words"])
def test_indexing(gpu, convention, rng):
    values = rng.random((140, 75)) < 0.5
    bits, rows, mask = held(gpu, values, convention), np.array([5, -1, 5]), rng.random(75) < 0.3
    for key in np.s_[3], np.s_[5:9], np.s_[::-2, 70:], np.s_[:, 3:66], np.s_[[1, 0], [2, 3]], np.s_[:0], np.s_[..., 7]:
        same(gpu.get(bits[key]), values[key])
    same(gpu.get(bits[gpu.put(rows)][:, gpu.put(mask)]), values[rows][:, mask])
    same(gpu.get(bits[rows[::-1]][:, mask[::-1]]), values[rows[::-1]][:, mask[::-1]])
    assert bits[4, -1] == values[4, -1]
    with pytest.raises(IndexError, match="140"):
        bits[gpu.put([140])]


def test_moving_and_storing(gpu, rng):
    gpu.leaving, values = True, rng.random((20, 77)) < 0.5
    bits = packed(values, "big words, transposed").to(gpu.device)
    same(gpu.get(bits), values)
    same(bits.to("cpu"), values)
    same(held(gpu, values, "words").to("cpu"), values)
    assert pickle.loads(pickle.dumps(bits)) == copy.deepcopy(bits) == bits.to(gpu.device)
    torch.save(bits, stored := io.BytesIO())
    assert torch.load(io.BytesIO(stored.getvalue()), weights_only=False) == bits
    assert "device" in repr(bits)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(130, 260, 300), (1, 140, 256), (200, 3, 1), (3, 4, 0), (0, 4, 9), (4, 0, 9)]
)
def test_products(gpu, m, n, k, rng):
    x, y = rng.random((m, k)) < 0.07, rng.random((n, k)) < 0.07
    p, q = (held(gpu, values, rng.choice(HELD)) for values in (x, y))
    same(gpu.get(om.binary.hamming(p, q)), distances(x, y))
    same(gpu.get(om.binary.tanimoto(p, q)), similarities(x, y))
    same(gpu.get(om.binary.matmul(p, q.T)), k - 2 * distances(x, y))
    same(gpu.get(om.boolean.matmul(p, q.T)), counts(x, y.T) > 0)
    same(gpu.get(om.gf2.matmul(p, q.T)), counts(x, y.T) % 2)


def test_tiles_past_one_band_and_borrowed_rows(gpu, rng):
    x, y = rng.random((1200, 128)) < 0.5, rng.random((140, 128)) < 0.5
    same(gpu.get(om.binary.hamming(held(gpu, x, "big"), held(gpu, y, "words"))), distances(x, y))
    same(gpu.get(om.binary.hamming(held(gpu, y[:9], "big"), held(gpu, y, "words"))), distances(y[:9], y))


def test_vectors_dtypes_and_out(gpu, rng):
    x = rng.random((9, 50)) < 0.5
    bits, signs = held(gpu, x), gpu.put(np.where(x, 1.0, -1.0))
    same(gpu.get(om.binary.matmul(signs, signs[2], dtype=torch.int8)), 50 - 2 * distances(x, x)[2])
    same(gpu.get(om.gf2.matmul(bits[1], bits[2])), counts(x, x.T)[1, 2] % 2)
    same(gpu.get(om.binary.tanimoto(bits, bits, dtype="f4")), similarities(x, x).astype("f4"))
    out = gpu.put(np.zeros((9, 18), np.uint8))[:, ::2].T
    assert om.binary.hamming(bits, bits, out=out) is out
    same(gpu.get(out), distances(x, x))
    for convention in HELD:
        out = held(gpu, np.zeros((9, 9)), convention)
        same(gpu.get(om.gf2.matmul(bits, bits.T, out=out)), counts(x, x.T) % 2)
        same(gpu.get(out._packed.words), gpu.get(held(gpu, counts(x, x.T) % 2, convention)._packed.words))
    words = bits.to_packed(bitorder="little")
    own = BitMatrix.from_packed(words, bitorder="little", nbits=50)
    same(gpu.get(om.binary.hamming(own, own[:7], out=words)), distances(x, x[:7]))


@pytest.mark.parametrize("room", [search.ROOM, 1])
@pytest.mark.parametrize("metric", ["hamming", "tanimoto"])
def test_search(gpu, metric, room, rng, monkeypatch):
    monkeypatch.setattr(search, "ROOM", room)
    monkeypatch.setattr(search, "SLAB_BYTES", 128 * 34 if room == 1 else search.SLAB_BYTES)
    x, y = rng.random((5, 20)) < 0.5, rng.random((300, 20)) < 0.5
    y = y[np.argsort(-distances(x, y)[0])]  # each row beats those before it, so that lists overflow
    p, q, measure = held(gpu, x), held(gpu, y, "offset"), distances if metric == "hamming" else similarities
    order = np.argsort(measure(x, y) * (1 if metric == "hamming" else -1), 1, kind="stable")[:, :7]
    scores, indices = om.binary.nearest(p, q, 7, metric)
    same(gpu.get(indices), order)
    same(gpu.get(scores), np.take_along_axis(measure(x, y), order, 1))
    limit = {"max_distance": 6} if metric == "hamming" else {"min_similarity": 0.6}
    for operands, all_scores in ((p, q), measure(x, y)), ((q[:200],), measure(y[:200], y[:200])):
        close = all_scores <= 6 if metric == "hamming" else all_scores >= 0.6
        pairs = np.nonzero(close if len(operands) == 2 else np.triu(close, 1))
        for found, expected in zip(om.binary.within(*operands, **limit), (*pairs, all_scores[pairs])):
            same(gpu.get(found), expected)


def test_search_at_its_edges(gpu):
    rows = held(gpu, np.zeros((100, 8)))
    same(gpu.get(om.binary.nearest(rows[0], rows, 5, "tanimoto")[1]), range(5))
    same(gpu.get(om.binary.nearest(rows[:2, :0], rows[:, :0], 2)[1]), [[0, 1]] * 2)
    assert om.binary.nearest(rows, rows, 0)[0].shape == (100, 0)
    assert (
        len(om.binary.within(rows[:3], max_distance=0)[0]) == len(om.binary.within(rows[:3], min_similarity=0)[0]) == 3
    )
    assert len(om.binary.within(rows[:3], rows[:0], max_distance=np.inf)[0]) == 0


@pytest.mark.parametrize("reflexive", [False, True])
def test_closure(gpu, reflexive, rng):
    graph = np.eye(60, k=1, dtype=bool) & (rng.random(60) < 0.9) | (rng.random((60, 60)) < 0.002)
    same(gpu.get(om.boolean.closure(gpu.put(graph), reflexive)), om.boolean.closure(graph, reflexive))


def check_convolution(gpu, rng, shape, filters, **settings):
    x, weights = rng.choice(np.float32([-1, 1]), shape), rng.choice(np.float32([-1, 1]), filters)
    expected = torch.nn.functional.conv2d(torch.from_numpy(x), torch.from_numpy(weights), **settings)
    same(gpu.get(om.binary.conv2d(gpu.put(x), gpu.put(weights), **settings)), expected)


def test_convolution(gpu, rng):
    check_convolution(gpu, rng, (2, 70, 9, 11), (70, 70, 3, 3), padding=1)
    check_convolution(
        gpu, rng, (3, 6, 7, 8), (9, 2, 2, 3), stride=(2, 1), padding=(0, 5), dilation=2, groups=np.int64(3)
    )
    check_convolution(gpu, rng, (9, 1, 1), (1, 9, 1, 1))


@pytest.mark.parametrize("name", CASES)
def test_layers(gpu, name):
    make, shape = CASES[name]
    layer = make()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    x = torch.randn(shape, dtype=layer.scale.dtype)
    expected, layer, x = by_definition(layer, x).detach(), layer.to(gpu.device), x.to(gpu.device)
    same(gpu.get(layer(x)), expected)
    same(gpu.get(freeze(layer)(x)), expected)
    assert gpu.launches


def test_a_frozen_layer_compiles_whole(gpu):
    layer, x = freeze(BinaryLinear(20, 3)).to(gpu.device), torch.randn(2, 20).to(gpu.device)
    compiled = torch.compile(lambda x: layer(x) * arrays.on_gpu(x), backend="aot_eager", fullgraph=True)
    same(gpu.get(compiled(x)), gpu.get(layer(x)))


def test_what_has_no_kernel_and_mixed_devices_are_refused(gpu):
    host = np.eye(3, dtype=bool)
    bits = BitMatrix(gpu.put(host))
    for call in om.gf2.rank, om.gf2.inv, np.asarray, lambda b: om.gf2.solve(host, b):
        with pytest.raises(ValueError, match=r'\.to\("cpu"\)'):
            call(bits)
    for call in om.binary.hamming, om.gf2.matmul, lambda a, b: a & b, lambda a, b: om.binary.nearest(a, b, 1):
        with pytest.raises(ValueError, match="is on the host"):
            call(bits, host)
    with pytest.raises(ValueError, match="out is on the host"):
        om.binary.hamming(bits, bits, out=np.empty((3, 3), np.int32))
    with pytest.raises(TypeError, match="out is a BitMatrix"):
        om.binary.hamming(bits, bits, out=bits)
    with pytest.raises(ValueError, match=r"matrices\[0\] is on the host"):
        om.vstack([host, bits])


def test_new_row_counts_compile_nothing(gpu):
    seen = []
    for rows in 33, 35, 48, 49, 130:
        bits = held(gpu, np.ones((rows, 128)))
        om.binary.hamming(bits, held(gpu, np.ones((40, 128))))
        seen.append(gpu.variants())
    assert seen == seen[:1] * 5


def test_offsets_past_32_bits(gpu, rng):
    x = rng.random((3, 128)) < 0.5
    words = torch.empty(2**31 + 16, dtype=torch.uint8, device=gpu.device).as_strided((3, 16), (2**30, 1))
    words.copy_(gpu.put(np.packbits(x, 1)))
    bits = BitMatrix.from_packed(words, bitorder="big")
    same(gpu.get(bits.T), x.T)
    same(gpu.get(om.binary.hamming(bits, bits, out=words[:, :3])), distances(x, x))


@pytest.mark.skipif(INTERPRETED, reason="it would take hours")
def test_a_result_past_2_31_elements(gpu, rng):
    x = rng.random((46_341, 64)) < 0.5
    same(gpu.get(om.binary.hamming(*[held(gpu, x)] * 2, dtype="u1")[-2:]), distances(x[-2:], x))


def test_every_kernel_compiles_to_matrix_instructions(gpu, rng):
    bits = BitMatrix(gpu.put(np.ones((144, 256), np.float32)))
    om.binary.hamming(bits, bits)
    om.gf2.matmul(bits[:, :144], bits).to_dense()
    om.binary.within(bits, min_similarity=1)
    check_convolution(gpu, rng, (1, 256, 8, 8), (64, 256, 3, 3), padding=1)
    wanted = {"sm_80": r"mma\.sync\S*\.s8\.s8", "sm_90": r"wgmma\S*\.s8\.s8", "gfx942": r"v_mfma_i32\w*_i8"}
    for kernel in gpu.compile(packing, product, convolution):
        assert kernel.name not in ("_product", "_convolve") or re.search(wanted[kernel.target], kernel.assembly)
        assert kernel.spilled <= 16, kernel[:3]  # a word or two, with some versions of Triton

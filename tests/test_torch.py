import pickle

import numpy as np
import pytest
import torch
from holding import counts, same

import oddmul as om
from oddmul import BitMatrix
from oddmul.semiring import MIN_PLUS


def is_tensor_of(result, expected):
    assert isinstance(result, torch.Tensor)
    same(result.numpy(), expected)


def test_tensors_give_tensors(rng):
    a, b = rng.random((300, 500)) < 0.05, rng.random((500, 400)) < 0.05
    x, y = torch.from_numpy(a), torch.from_numpy(b)
    is_tensor_of(om.binary.matmul(2 * x - 1, 2 * y - 1), (2 * a - 1) @ (2 * b - 1))
    is_tensor_of(om.binary.hamming(x[0], a[1], dtype=torch.int16), (a[0] != a[1]).sum())
    is_tensor_of(om.gf2.matmul(x, b).T[:9].to_dense(), counts(a, b).T[:9] % 2)
    is_tensor_of(pickle.loads(pickle.dumps(om.vstack([a, x]))).to_dense(), np.vstack([a, a]))
    words = BitMatrix(x).to_packed(bitorder="big")
    is_tensor_of(BitMatrix.from_packed(words, bitorder="big", nbits=500).to_dense(), a)
    is_tensor_of(BitMatrix(a).to(torch.device("cpu")).to("cpu").to_dense(), a)
    is_tensor_of(BitMatrix(x)[torch.tensor([2, 0])].to_dense(), a[[2, 0]])


@pytest.mark.parametrize("count", [1, 2, 5])
def test_semirings_on_torchs_threads(count, rng):
    a, before = torch.from_numpy(rng.random((150, 200), np.float32)), torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        values, positions = om.semiring.matmul(a, a.T, MIN_PLUS, return_witness=True)
        assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(before)
    expected = (a[:, :, None] + a.T).min(1)
    is_tensor_of(values, expected.values)
    is_tensor_of(positions, expected.indices)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_signs_of_weights(dtype):
    weights = torch.tensor([[0.0, -0.0, 1e-4, -1e-4]], dtype=dtype, requires_grad=True)
    is_tensor_of(BitMatrix.from_signs(weights).to_dense(), [[1, 1, 1, 0]])
    with pytest.raises(ValueError, match="NaN"):
        BitMatrix.from_signs(weights / 0)


def test_gradients_are_never_silently_dropped():
    a = torch.ones(2, 2, requires_grad=True)
    for call in (
        lambda: om.semiring.matmul(a, a, om.semiring.Semiring(np.add, np.add, 0)),
        lambda: om.semiring.matmul(a, a, MIN_PLUS, out=torch.empty(2, 2)),
        lambda: om.semiring.closure(a, MIN_PLUS),
        lambda: om.semiring.matmul(a, a, om.semiring.Semiring(np.minimum, lambda x, y: x.view("i4") + y, np.inf)),
    ):
        with pytest.raises(ValueError, match="requires gradients"):
            call()
    with torch.no_grad():
        is_tensor_of(om.semiring.matmul(a, a, MIN_PLUS), [[2, 2], [2, 2]])
    saved = torch.ones(2, 2)
    loss = (a * saved).sum()
    assert om.semiring.matmul(saved, saved, MIN_PLUS, out=saved) is saved
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inside_torch_compile(rng):
    def products(x):
        bits = BitMatrix.from_signs(x)
        return (
            om.binary.hamming(bits, bits)
            + om.semiring.matmul(x, x.T, MIN_PLUS)
            + om.gf2.matmul(bits, bits.T).to_dense()
        )

    x = torch.from_numpy(rng.standard_normal((40, 50)))
    is_tensor_of(torch.compile(products, backend="aot_eager")(x), products(x))


@pytest.mark.parametrize("name", ["MIN_PLUS", "MAX_MIN", "MAX_TIMES", "LOG", "own"])
@pytest.mark.parametrize(
    ("first", "second"), [((3, 5), (5, 4)), ((2, 1, 3, 5), (3, 5, 4)), ((5,), (2, 5, 4)), ((5,), (5,))]
)
def test_gradients(name, first, second, rng):
    own = om.semiring.Semiring(np.maximum, lambda x, y: np.where(x > 0, abs(x - 2 * y), np.exp(y)), -np.inf)
    over = getattr(om.semiring, name, own)
    a, b = (torch.from_numpy(rng.standard_normal(shape)).requires_grad_() for shape in (first, second))
    is_tensor_of(om.semiring.matmul(a, b, over).detach(), om.semiring.matmul(a.detach(), b.detach(), over))
    assert torch.autograd.gradcheck(lambda x, y: om.semiring.matmul(x, y, over), (a, b))
    assert torch.autograd.gradgradcheck(lambda x, y: om.semiring.matmul(x, y, over), (a, b), fast_mode=True)


def penalised(product, *operands):
    """The gradients of a loss that holds a gradient, whose own incoming gradient is a constant."""
    operands = [x.detach().requires_grad_() for x in operands]
    values = product(*operands)
    first = torch.autograd.grad(values, operands, torch.ones_like(values).tril(), create_graph=True)
    return *first, *torch.autograd.grad(sum((x**2).sum() for x in (*first, *operands)), operands)


@pytest.mark.parametrize("mask", [-1e4, -1e9, -1e30, torch.finfo().min])
def test_log_gradients_near_finite_masks(mask, monkeypatch, rng):
    from oddmul.semiring import gradients

    monkeypatch.setattr(gradients, "_TERMS_ON_CPU", 40)
    a, b = (torch.from_numpy(rng.standard_normal(shape, np.float32)) for shape in ((2, 5, 6), (6, 7)))
    a[0, 1], a[1, 2, :3], b[3:, 0], a[:, 4, ::2] = mask, mask, mask, mask
    a[1, 4, 0] = 0

    def exactly(x, y):
        x, y = x.double() - x.detach().double().amax(-1, keepdim=True), y.double()
        terms = x[..., None] + y
        return (terms - terms.detach().amax(-2, keepdim=True)).logsumexp(-2)

    found = penalised(lambda x, y: om.semiring.matmul(x, y, om.semiring.LOG), a, b)
    torch.testing.assert_close(found, penalised(exactly, a, b))
    torch.testing.assert_close(found[0].sum(-1), torch.arange(1.0, 6).expand(2, 5))
    loss = om.semiring.matmul(a.requires_grad_(), b, om.semiring.LOG)
    torch.testing.assert_close(torch.autograd.grad(loss, a, torch.ones_like(loss).tril())[0], found[0])


@pytest.mark.parametrize("name", ["MAX_TIMES", "LOG"])
def test_second_derivatives_of_a_square(name, rng):
    over, a = getattr(om.semiring, name), torch.from_numpy(rng.standard_normal((4, 4)))
    found = penalised(lambda x: om.semiring.matmul(x, x, over), a)
    if name == "LOG":
        torch.testing.assert_close(found, penalised(lambda x: (x[..., None] + x).logsumexp(1), a))
    else:
        torch.testing.assert_close(found, penalised(lambda x: (x[..., None] * x).amax(1), a))


@pytest.mark.parametrize("name", ["MIN_PLUS", "LOG"])
def test_a_shared_operand_is_not_repeated_over_the_batch(name):
    a, b = torch.rand(200, 1, 50, requires_grad=True), torch.rand(50, 60, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        om.semiring.matmul(a, b, getattr(om.semiring, name)).sum().backward()
        om.semiring.matmul(b.T, a.mT, getattr(om.semiring, name)).sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 8 * 200 * 60


@pytest.mark.parametrize("name", ["MIN_PLUS", "LOG"])
def test_results_may_change_in_place_and_operands_be_anything(name, rng):
    over, a, b = getattr(om.semiring, name), torch.rand(3, 4, dtype=float, requires_grad=True), rng.random((4, 2))
    (expected,) = torch.autograd.grad(om.semiring.matmul(a, torch.from_numpy(b), over).sum(), a)
    for other in b.tolist(), b[::-1].copy()[::-1], b.astype(">f8"), np.broadcast_to(b, b.shape):
        values = om.semiring.matmul(a, other, over)
        values += 1
        torch.testing.assert_close(torch.autograd.grad(values.sum(), a)[0], expected)
    row = om.semiring.matmul(a[0], b, over).mul_(2)
    torch.testing.assert_close(torch.autograd.grad(row.sum(), a)[0][0], 2 * expected[0])


def test_gradients_through_steps_and_integers():
    a = torch.tensor([1.5, 2.5], requires_grad=True)
    for multiply, expected in (np.less, [0, 0]), (lambda x, y: x * (y.astype(np.int32) << 1 & 7), [0, 6]):
        over = om.semiring.Semiring(np.maximum, multiply, -np.inf)
        assert torch.autograd.grad(om.semiring.matmul(a, [4.0, 3.0], over), a)[0].tolist() == expected


@pytest.mark.parametrize(("name", "far"), [("MIN_PLUS", np.inf), ("LOG", -np.inf)])
def test_missing_edges_get_no_gradient(name, far):
    a = torch.tensor([[1.0, far], [far, far]], requires_grad=True)
    om.semiring.matmul(a, np.float32([[2, far], [3, far]]), getattr(om.semiring, name)).backward(torch.ones(2, 2))
    same(a.grad.numpy().round(5), [[1, 0], [0, 0]])


def test_gradients_at_ties_zeros_and_empty_sums():
    a = torch.zeros(2, requires_grad=True)
    value, witness = om.semiring.matmul(a, torch.tensor([5.0, 7.0]), om.semiring.MAX_TIMES, return_witness=True)
    value.backward()
    assert (a.grad.tolist(), witness.item()) == ([5, 0], -1)
    empty = torch.zeros(2, 0, requires_grad=True)
    om.semiring.matmul(empty, empty.T, MIN_PLUS).sum().backward()
    assert empty.grad.shape == (2, 0)


def test_out_under_inference_mode():
    with torch.inference_mode():
        is_tensor_of(om.binary.hamming(torch.eye(2), torch.eye(2), out=torch.empty(2, 2)), [[0, 2], [2, 0]])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: BitMatrix(x.to("meta")), ValueError, r'\.to\("cpu"\)'),
        (lambda x: BitMatrix(x).to("meta"), ValueError, "no kernel"),
        (lambda x: BitMatrix(x.to_sparse()), TypeError, "sparse tensor"),
        (lambda x: x @ BitMatrix(x), TypeError, "three algebras"),
        (lambda x: om.binary.hamming(x, x, out=x.clone().requires_grad_()), ValueError, "requires gradients"),
        (lambda x: om.binary.hamming(x, x, out=x[:1].expand(2, 2)), ValueError, "overlaps"),
        (lambda x: om.semiring.matmul(x.bfloat16(), x, MIN_PLUS), TypeError, "bfloat16"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.eye(2))


def test_forward_mode_tangents_are_refused():
    with torch.autograd.forward_ad.dual_level():
        x = torch.autograd.forward_ad.make_dual(torch.ones(2, 2), torch.ones(2, 2))
        for call in om.reduce.sum, lambda x: om.semiring.matmul(x, x, om.semiring.MIN_PLUS):
            with pytest.raises(ValueError, match="tangent"):
                call(x)

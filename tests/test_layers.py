import copy
import io

import pytest
import torch
from torch.nn import functional

from oddmul.nn import BinaryConv2d, BinaryLinear, freeze, sign

CASES = {
    "linear": (lambda: BinaryLinear(77, 45), (3, 20, 77)),
    "one sample": (lambda: BinaryLinear(300, 45, bias=False), (300,)),
    "few outputs": (lambda: BinaryLinear(64, 3, dtype=torch.float64), (50, 64)),
    "no samples": (lambda: BinaryLinear(9, 3), (0, 9)),
    "convolution": (lambda: BinaryConv2d(20, 12, 3, padding=1), (2, 20, 7, 9)),
    "groups": (lambda: BinaryConv2d(6, 9, (2, 3), (2, 1), (0, 2), 2, groups=3, bias=False), (6, 8, 8)),
    "depthwise": (lambda: BinaryConv2d(4, 4, 3, padding="same", groups=4), (2, 4, 9, 40)),
    "reflected": (lambda: BinaryConv2d(30, 9, (2, 3), 1, "same", 1, 1, True, "reflect"), (1, 30, 5, 6)),
}


@pytest.fixture(params=CASES)
def case(request):
    torch.manual_seed(0)
    make, shape = CASES[request.param]
    layer = make()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return make, layer, torch.randn(shape, dtype=layer.scale.dtype)


def by_definition(layer, x):
    x, weight = (torch.where(values >= 0, 1, -1).to(x.dtype) for values in (x, layer.weight))
    bias = torch.zeros_like(layer.scale) if layer.bias is None else layer.bias
    if isinstance(layer, BinaryLinear):
        return functional.linear(x, weight) * layer.scale + bias
    names = "in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "padding_mode"
    plain = torch.nn.Conv2d(**{name: getattr(layer, name) for name in names}, bias=False)
    y = torch.func.functional_call(plain, {"weight": weight}, x)
    return y * layer.scale[:, None, None] + bias[:, None, None]


def test_training_and_inference_give_the_same_bits(case):
    _, layer, x = case
    expected, frozen = by_definition(layer, x), freeze(copy.deepcopy(layer))
    assert torch.equal(layer(x), expected)
    assert torch.equal(frozen(x), expected)
    assert torch.equal(frozen(x.clone().requires_grad_()), expected)
    with torch.autocast("cpu"):
        assert torch.equal(layer(x), expected)
    with torch.inference_mode():
        assert torch.equal(layer(x), expected)
        assert torch.equal(frozen(x), expected)


def test_edits_to_weights_are_never_missed(case):
    _, layer, x = case
    with torch.no_grad():
        layer.eval()(x)
        layer.weight.data.neg_()
        assert torch.equal(layer(x), by_definition(layer, x))


def test_checkpoints_load_either_way(case):
    make, layer, x = case
    frozen = freeze(copy.deepcopy(layer))
    assert "weight" not in frozen.state_dict()
    for source in layer, frozen:
        torch.save(source.state_dict(), stored := io.BytesIO())
        for target in make(), freeze(make()):
            target.load_state_dict(torch.load(io.BytesIO(stored.getvalue())))
            assert torch.equal(target(x), layer(x))


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    for other in BinaryLinear(30, 4), BinaryLinear(25, 5):
        layer = BinaryLinear(25, 4)
        weight = layer.weight
        with pytest.raises(RuntimeError, match="this layer needs"):
            layer.load_state_dict(freeze(other).state_dict())
        assert layer.weight is weight


def test_converting_a_frozen_layer_keeps_its_bits(case):
    make, layer, x = case
    expected = by_definition(layer.double(), x.double())
    assert torch.equal(freeze(layer).type(torch.float64)(x.double()), expected)
    with torch.device("meta"):
        empty = make()
    empty.load_state_dict(layer.state_dict(), assign=True)
    assert torch.equal(empty(x.double()), layer(x.double()))


def test_an_exported_layer_loads_its_checkpoint():
    layers, x = [freeze(BinaryLinear(9, 3)) for _ in range(2)], torch.randn(2, 9)
    exported = torch.export.export(layers[0], (x,)).module()
    exported.load_state_dict(layers[1].state_dict())
    assert torch.equal(exported(x), layers[1](x))


def test_raw_operators_check_their_operands():
    x, packed, ones = torch.ones(1, 20, 3, 3), torch.zeros(2, 1, 1, 3, dtype=torch.uint8), torch.ones(2)
    moves = [1, 1, 1, 1, 0, 0, 0, 0]
    assert (torch.ops.oddmul.binary_conv2d(x, packed, ones, ones, moves, 1) == -19).all()
    for operands in (
        (packed[..., :1], ones, ones, moves),
        (packed, ones[:1], ones, moves),
        (packed, ones, ones, [0] * 8),
    ):
        with pytest.raises(ValueError, match=r"fit|moves"):
            torch.ops.oddmul.binary_conv2d(x, *operands, 1)


def test_the_stored_form_of_packed_weights():
    layer = BinaryConv2d(9, 1, (1, 2))
    layer.weight.data = -torch.ones(1, 9, 1, 2)
    layer.weight.data[0, [0, 8], 0, 0] = layer.weight.data[0, 2, 0, 1] = 1
    assert freeze(layer).state_dict()["packed_weight"].tolist() == [[[[1, 1], [4, 0]]]]


def test_gradients_pass_straight_through():
    x = torch.tensor([-torch.inf, -2, -1, -0.0, 0.3, 1, 2], requires_grad=True)
    sign(x).sum().backward()
    assert (sign(x).tolist(), x.grad.tolist()) == ([-1, -1, -1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1, 0])
    layer = BinaryLinear(2, 1)
    layer.weight.data, layer.scale.data = torch.tensor([[0.5, -3]]), torch.tensor([2.0])
    layer(torch.tensor([-0.5, -0.5])).backward()
    assert (layer.weight.grad.tolist(), layer.scale.grad.item(), layer.bias.grad.item()) == ([[-2, 0]], 0, 1)


def test_a_frozen_model_compiles_whole():
    model = freeze(torch.nn.Sequential(BinaryConv2d(3, 8, 3), torch.nn.Flatten(), BinaryLinear(32, 5)))
    x = torch.randn(2, 3, 4, 4)
    with torch.no_grad():
        assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
def test_tracing_does_not_depend_on_gradients():
    model = torch.nn.Sequential(BinaryConv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Flatten(), BinaryLinear(32, 5))
    x, other = torch.randn(2, 2, 3, 4, 4)
    assert torch.equal(torch.jit.trace(model.eval(), x)(other), model(other))
    traced = torch.jit.trace(freeze(model), x)
    assert torch.equal(traced(other), model(other))
    assert "oddmul::binary_linear" in str(traced.inlined_graph)


def test_an_inexact_convolution_still_gives_whole_counts(monkeypatch):
    layer, x, exact = BinaryConv2d(4, 6, 2, bias=False), torch.randn(2, 4, 9, 9), functional.conv2d
    expected = by_definition(layer, x)
    monkeypatch.setattr(functional, "conv2d", lambda *arguments: exact(*arguments) - 1e-5)
    assert torch.equal(found := layer(x), expected)
    assert torch.autograd.grad(found.sum(), layer.weight)[0].any()


def test_cuda_graphs_leave_out_the_operators():
    for operator in torch.ops.oddmul.pack_signs, torch.ops.oddmul.binary_linear, torch.ops.oddmul.binary_conv2d:
        assert torch.Tag.cudagraph_unsafe in operator.default.tags


def test_bad_arguments():
    layer = BinaryLinear(3, 2)
    assert layer(torch.full((3,), torch.nan)).isnan().all()
    with pytest.raises(ValueError, match="NaN"):
        freeze(layer)(torch.full((3,), torch.nan))
    with pytest.raises(ValueError, match="takes 3 features"):
        layer(torch.ones(4))
    with pytest.raises(ValueError, match="groups is 2"):
        BinaryConv2d(3, 4, 1, groups=2)
    with pytest.raises(ValueError, match="needs 3 channels"):
        freeze(BinaryConv2d(3, 4, 1))(torch.ones(1, 2, 5, 5))


def test_a_frozen_layer_passes_a_forward_mode_tangent_straight_through():
    layer, x = BinaryLinear(5, 3), torch.linspace(-0.9, 0.9, 10).reshape(2, 5)
    expected = x @ layer.weight.detach().sign().T * layer.scale.detach()
    torch.testing.assert_close(torch.func.jvp(freeze(layer), (x,), (x,))[1], expected)

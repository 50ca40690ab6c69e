import numpy as np
import pytest
import torch
from holding import ORDERS, held, same

from oddmul.binary import conv2d
from oddmul.cpu import convolution, narrow_convolution

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(params=["patches", "narrow"])
def path(request, monkeypatch):
    monkeypatch.setattr(narrow_convolution, "suits", lambda *_: request.param == "narrow")


def check(rng, shape, filters, hold=np.asarray, **settings):
    x, weights = rng.choice(np.float32([-1, 1]), shape), rng.choice(np.float32([-1, 1]), filters)
    expected = torch.nn.functional.conv2d(torch.from_numpy(x), torch.from_numpy(weights), **settings)
    result = conv2d(hold(x), hold(weights), **settings)
    assert result.dtype == np.int32
    same(result, expected)


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def test_padding_counts_as_zero():
    same(conv2d(np.ones((1, 3, 3)), np.ones((1, 1, 3, 3)), padding=1), [[[4, 6, 4], [6, 9, 6], [4, 6, 4]]])


def test_each_family(family, path, rng):
    check(rng, (2, 260, 9, 11), (37, 260, 3, 3), padding=1)
    check(rng, (2, 6, 9, 11), (12, 1, 3, 3), padding=2, groups=6)


@pytest.mark.parametrize("hold", [np.asarray, channels_last])
def test_any_settings(hold, path, rng):
    for _ in range(40):
        groups, channels, filters, batch = (
            int(rng.integers(1, 4)),
            rng.choice([1, 3, 8, 20, 64]),
            rng.choice([1, 5, 9]),
            rng.integers(1, 4),
        )
        taps, stride, dilation, padding = (tuple(rng.integers(low, 4, 2).tolist()) for low in (1, 1, 1, 0))
        size = np.maximum(
            1, np.multiply(dilation, np.subtract(taps, 1)) - 2 * np.array(padding) + rng.integers(1, 12, 2)
        )
        shapes = (batch, groups * channels, *size), (groups * filters, channels, *taps)
        check(rng, *shapes, hold, stride=stride, padding=padding, dilation=dilation, groups=groups)


@pytest.mark.parametrize("room", [1, 3000, 30_000])
def test_images_are_taken_in_pieces(room, path, monkeypatch, rng):
    monkeypatch.setattr(convolution, "_PATCH_BYTES", room)
    check(rng, (5, 32, 15, 13), (10, 16, 3, 3), padding=1, groups=2)


@pytest.mark.parametrize("tiles", [(1, 1), (1, 4), (4, 1), (2, 2), (16, 16)])
def test_narrow_layers_in_any_tiles(tiles, monkeypatch, rng):
    monkeypatch.setattr(narrow_convolution, "suits", lambda *_: True)
    monkeypatch.setattr(narrow_convolution, "_best_cut", lambda *x: (1e6, *map(narrow_convolution._cut, x[3:], tiles)))
    for hold in np.asarray, channels_last:
        check(rng, (3, 20, 15, 13), (40, 1, 3, 3), hold, padding=1, groups=20)
        check(rng, (1, 3, 9, 700), (2, 3, 2, 3), hold, padding=(7, 200), stride=(2, 5), dilation=(1, 9))
        check(rng, (2, 18, 6, 40), (2, 9, 4, 4), hold, padding=(0, 3), stride=(1, 2), groups=2)


@pytest.mark.parametrize("order", ORDERS)
def test_strides_and_out(order, path, rng):
    check(rng, (2, 9, 5, 6), (7, 9, 2, 3), lambda x: held(x, order))
    out = held(np.zeros((1, 5, 2, 2)), order)
    assert conv2d(np.ones((1, 2, 3, 3)), -np.ones((5, 2, 2, 2)), out=out) is out
    same(out, np.full(out.shape, -8))


def test_named_padding_and_large_filters(path, rng):
    check(rng, (1, 2, 9, 70), (3, 2, 4, 2), padding="same", dilation=(1, 3))
    check(rng, (1, 2, 5, 5), (3, 2, 2, 3), padding="valid")
    check(rng, (1, 1, 130, 130), (1, 1, 127, 127), padding=63)


def test_a_bad_value_leaves_out_alone(path):
    x, out = np.ones((40, 1, 9, 9)), np.full((40, 1, 3, 3), 7)
    x[-1, 0, -1, -1] = 0  # no filter reaches it
    with pytest.raises(ValueError, match="holds 0"):
        conv2d(x, np.ones((1, 1, 2, 2)), 3, out=out)
    assert (out == 7).all()


def test_tensors_and_empty_shapes():
    assert conv2d(torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 1), dtype=torch.float32).dtype == torch.float32
    same(conv2d(np.ones((0, 2, 3, 3)), np.ones((4, 2, 2, 2))), np.ones((0, 4, 2, 2)))
    same(conv2d(np.ones((1, 0, 3, 3)), np.ones((4, 0, 2, 2))), np.zeros((1, 4, 2, 2)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: conv2d(x - np.eye(3), x), ValueError, r"x holds 0.0 at \(0, 0, 0, 0\)"),
        (lambda x: conv2d(x, x > 0), TypeError, "weights holds booleans"),
        (lambda x: conv2d(x[0, 0], x), ValueError, "x has shape"),
        (lambda x: conv2d(x, x[0]), ValueError, "weights has shape"),
        (lambda x: conv2d(x, x, groups=2), ValueError, "groups is 2"),
        (lambda x: conv2d(x, x, dilation=2), ValueError, "smaller than a filter"),
        (lambda x: conv2d(x, x, stride=0), ValueError, "stride is 0"),
        (lambda x: conv2d(x, x, 2, "same"), ValueError, "padding is 'same'"),
        (lambda x: conv2d(x, x, padding=(1, 1, 1)), ValueError, "height and width"),
        (lambda x: conv2d(x, x, dtype="u1"), ValueError, "cannot hold"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 2, 3, 3)))

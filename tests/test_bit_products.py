"""Boolean and GF(2) products."""

import itertools

import numpy as np
import pytest
import scipy.sparse
from holding import CONVENTIONS, awkward_sizes, counts, packed, same

import oddmul as om
from oddmul import BitMatrix
from oddmul.cpu import bit_products, compressed_products, rows, strassen

PRODUCTS = {
    "boolean": (om.boolean.matmul, lambda a, b: counts(a, b) > 0),
    "gf2": (om.gf2.matmul, lambda a, b: counts(a, b) % 2),
}


@pytest.fixture(params=PRODUCTS)
def product(request):
    return PRODUCTS[request.param]


@pytest.fixture(params=["tables", "rows", "dots"])
def method(request, monkeypatch):
    """Take one method whatever the shapes, where it can be used at all."""

    def choose(operation, a, b, out, _):
        usable = request.param != "dots" or b.transposed
        flipped = request.param == "tables" and out is not None and out.transposed
        return bit_products._Route(0, request.param if usable else "rows", flipped, 0.1)

    monkeypatch.setattr(bit_products, "_choose", choose)
    monkeypatch.setattr(bit_products, "_SMALL", 0)
    return request.param


def draw(rng, m, n, k):
    """About half of the Boolean product is ones."""
    left = rng.choice([0.5, min(1, k**-0.5), min(1, 1 / k)])
    return rng.random((m, k)) < left, rng.random((k, n)) < min(0.5, 0.7 / (left * k))


def test_any_shape(family, product, method, rng):
    multiply, definition = product
    for m, n, k in [(70, 4200, 4200), (4200, 70, 600), (1, 1, 1), *awkward_sizes(rng, 12, 600)]:
        a, b = draw(rng, min(m, 9) if method == "dots" else m, n, k)
        same(multiply(packed(a, "plain"), packed(b, "transposed" if method == "dots" else "plain")), definition(a, b))


def test_dense_gf2(family, rng):
    a, b = rng.random((300, 2300)) < 0.5, rng.random((2300, 600)) < 0.5
    out = packed(np.ones((300, 600)), "words")
    same(om.gf2.matmul(packed(a.T, "words").T, packed(b.T, "words").T, out=out), counts(a, b) % 2)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_any_convention(convention, method, rng):
    for m, n, k in (37, 301, 600), (5, 13, 10):
        a, b = draw(rng, m, n, k)
        out = packed(rng.random((m, n)) < 0.5, convention)
        padding = BitMatrix.from_packed(out._packed.words, bitorder=CONVENTIONS[convention][0])[:, out._packed.bits :]
        before = padding.copy()
        assert om.boolean.matmul(packed(a, convention), packed(b, convention), out=out) is out
        same(out, counts(a, b) > 0)
        whole = BitMatrix.from_packed(out._packed.words, bitorder=CONVENTIONS[convention][0])
        assert whole[:, out._packed.bits :] == before


@pytest.mark.parametrize("way", ["auto", "four_russians", "rows"])
def test_the_automatic_choice_and_the_named_methods(way, rng):
    for m, n, k in (700, 600, 900), (1, 900, 900), (900, 1, 900), (900, 900, 1), (3, 2, 5000), (20, 20, 20):
        for left, right in (0.5, 0.001), (0.001, 0.5):
            a, b = rng.random((m, k)) < left, rng.random((k, n)) < right
            for first, second in ("plain", "plain"), ("plain", "transposed"), ("transposed", "transposed"):
                same(om.boolean.matmul(packed(a, first), packed(b, second), method=way), counts(a, b) > 0)


@pytest.mark.parametrize("way", ["four_russians", "rows"])
@pytest.mark.parametrize("n", [13, 256, 301, 2100])
def test_stopping_early_loses_nothing(way, n, rng):
    a, b = rng.random((70, 3000)) < 0.5, rng.random((3000, n)) < 0.5
    same(om.boolean.matmul(a, packed(b, "big"), method=way), np.ones((70, n)))
    for column in 0, n // 2, n - 1:  # this column fills only with the last term, and not in every row
        late = b.copy()
        late[:, column] = np.arange(3000) == 2999
        same(om.boolean.matmul(a, packed(late, "big"), method=way), counts(a, late) > 0)
    a[-1, :-1] = False
    same(om.boolean.matmul(a, packed(b, "big"), method=way), counts(a, b) > 0)


def test_rows_wider_than_a_panel(product, rng):
    multiply, definition = product
    a, b = draw(rng, 2, rows.WIDEST + 77, 40)
    same(multiply(a, b), definition(a, b))


@pytest.mark.parametrize("convention", ["plain", "big words, transposed"])
def test_strassen(convention, monkeypatch, rng):
    monkeypatch.setattr(strassen, "smallest", lambda: 1024)
    for m, n, k in (2048, 2048, 2048), (1100, 1301, 2077):
        a, b = rng.random((m, k)) < 0.5, rng.random((k, n)) < 0.5
        same(om.gf2.matmul(packed(a, convention), packed(b, convention)), counts(a, b) % 2)


def test_products_are_cut_to_keep_temporaries_small(product, method, monkeypatch, rng):
    monkeypatch.setattr(bit_products, "TEMPORARY_BYTES", 20_000)
    multiply, definition = product
    for m, n, k in (700, 500, 600), (20, 30, 20_000):
        a, b = draw(rng, m, n, k)
        same(multiply(packed(a, "transposed"), packed(b, "transposed")), definition(a, b))


@pytest.mark.parametrize(
    ("first", "second"),
    [((5,), (5, 3)), ((3, 5), (5,)), ((5,), (5,)), ((2, 0), (0, 2)), ((0, 2), (2, 0)), ((700, 900), (900,))],
)
def test_vectors_and_empty_shapes_act_as_in_numpy(product, first, second, rng):
    multiply, definition = product
    a, b = rng.integers(0, 2, first), rng.integers(0, 2, second)
    result = multiply(a, b)
    assert isinstance(result, BitMatrix)
    same(result, definition(a, b))
    same(multiply(a, b, out=~result), definition(a, b))


def test_out_may_be_an_operand(product, rng):
    multiply, definition = product
    a = rng.random((700, 700)) < 0.03
    bits = BitMatrix(a)
    same(multiply(bits, bits, out=bits), definition(a, a))


@pytest.fixture(params=["gather", "scatter", "gather flipped", "scatter flipped"])
def route(request, monkeypatch):
    """Take one route for compressed operands. Gives which of the two it needs to be compressed."""
    method, *flipped = request.param.split()
    monkeypatch.setattr(compressed_products, "_choose", lambda *_: compressed_products._Route(0, method, bool(flipped)))
    return int((method == "scatter") != bool(flipped))


def holding(values, how):
    return packed(values, how) if how in CONVENTIONS else scipy.sparse.coo_array(values).asformat(how)


def test_sparse_operands_of_any_shape(family, product, route, rng):
    multiply, definition = product
    for m, n, k in [(70, 4200, 300), (4200, 70, 300), (1, 1, 1), (9, 1, 40), *awkward_sizes(rng, 5, 300)]:
        a, b = draw(rng, m, n, k)
        operands = [holding(x, "csr" if i == route else rng.choice(["csc", "plain"])) for i, x in enumerate((a, b))]
        same(multiply(*operands), definition(a, b))


@pytest.mark.parametrize("other", ["csr", "csc", *CONVENTIONS])
def test_sparse_operands_with_any_convention_and_little_room(route, other, monkeypatch, rng):
    monkeypatch.setattr(bit_products, "TEMPORARY_BYTES", 8000)
    for how, (m, n, k) in ("csr", (150, 301, 200)), ("csc", (150, 301, 200)), ("coo", (5, 13, 10)):
        a, b = draw(rng, m, n, k)
        operands = [holding(x, how if i == route else other) for i, x in enumerate((a, b))]
        result, out = om.gf2.matmul(*operands), packed(np.ones((m, n)), other if other in CONVENTIONS else "big")
        assert om.gf2.matmul(*operands, out=out) is out
        same(result, counts(a, b) % 2)
        assert (result, result.count()) == (out, (counts(a, b) % 2).sum())


@pytest.mark.parametrize("way", ["auto", "four_russians", "rows"])
def test_the_choice_for_sparse_operands(way, rng):
    shapes = [((700, 900), (900, 600)), ((900,), (900, 70)), ((70, 900), (900,)), ((9,), (9,)), ((0, 3), (3, 2))]
    for (first, second), (left, right) in itertools.product(shapes, [(0.5, 0.002), (0.002, 0.5), (0.01, 0.01)]):
        a, b = rng.random(first) < left, rng.random(second) < right
        x, y = scipy.sparse.coo_array(a), scipy.sparse.coo_array(b)
        for operands in (x, y), (x, b), (a, y):
            same(om.boolean.matmul(*operands, method=way), counts(a, b) > 0)


def test_a_sparse_operand_means_its_dense_form(product, route):
    multiply, definition = product
    for data in [True, True, True], [True, False, False], [1, -1, 1], [0.5, 0.5, 0]:
        x = scipy.sparse.csr_array((data, [1, 1, 0], [0, 2, 3]), shape=(2, 2))
        same(multiply(x, x.T), definition(x.toarray(), x.toarray().T))


def test_a_full_row_of_a_sparse_product_stops_without_loss(rng):
    a, b = rng.random((9, 300)) < 0.9, np.ones((300, 520), bool)
    b[:-1, 400] = False
    same(om.boolean.matmul(scipy.sparse.csr_array(a), b, method="rows"), counts(a, b) > 0)


def test_a_huge_sparse_operand_is_not_packed(product, rng):
    multiply, _ = product
    order, x = rng.permutation(1_000_000), rng.random((1_000_000, 3)) < 0.5
    shuffle = scipy.sparse.csr_array((np.ones(len(x), bool), order, np.arange(len(x) + 1)))  # 125 GB as bits
    same(multiply(shuffle, x), x[order])
    same(multiply(x.T, shuffle.T), x[order].T)
    same(multiply(shuffle, x[:, 0]), x[order, 0])
    same(multiply(shuffle[:3], shuffle), np.arange(len(x)) == order[order[:3], None])
    assert (multiply(shuffle, x[:, :0]).shape, multiply(x.T[:0], shuffle).shape) == ((len(x), 0), (0, len(x)))
    assert BitMatrix(scipy.sparse.csr_array((0, 10**8))).shape == (0, 10**8)


def test_a_few_long_rows_of_a_sparse_product_are_shared_in_strips(product, rng):
    multiply, definition = product
    a, b = draw(rng, 2, 30_011, 900)
    same(multiply(scipy.sparse.csr_array(a), b), definition(a, b))


@pytest.mark.parametrize(("rows", "columns"), [(6, 6), (12, 6)])
def test_the_checks_of_bivariate_bicycle_codes_commute(rows, columns):
    """Bravyi et al., arXiv 2308.07915."""
    x, y = (
        [np.kron(np.roll(np.eye(rows), i * p, 1), np.roll(np.eye(columns), j * p, 1)) for p in range(4)]
        for i, j in ((1, 0), (0, 1))
    )
    a, b = BitMatrix(x[3] + y[1] + y[2]), BitMatrix(y[3] + x[1] + x[2])
    hx, hz = om.hstack([a, b]), om.hstack([b.T, a.T])
    assert om.gf2.matmul(hx, hz.T).count() == 0 < om.boolean.matmul(hx, hz.T).count()


def test_bad_arguments():
    x = np.eye(3)
    with pytest.raises(ValueError, match="method is 'cubic'; choose one of"):
        om.boolean.matmul(x, x, method="cubic")
    with pytest.raises(ValueError, match="columns of a"):
        om.gf2.matmul(x, x[:2])
    with pytest.raises(TypeError, match="pass a BitMatrix"):
        om.gf2.matmul(x, x, out=x)
    with pytest.raises(ValueError, match="out has shape"):
        om.gf2.matmul(x, x, out=BitMatrix(x[:2]))
    with pytest.raises(ValueError, match="read-only"):
        om.gf2.matmul(x, x[0], out=BitMatrix.from_packed(b"\0", bitorder="big", nbits=3))

import itertools
import math

import numpy as np
import pytest

from oddmul import tiling


def ways(size, limit, align):
    """For each number of pieces, the least that the largest can be, from every set of aligned cuts."""
    best, places = {}, range(align, size, align)
    for count in range(len(places) + 1):
        largest = min(np.diff([0, *cuts, size]).max() for cuts in itertools.combinations(places, count))
        if limit is None or largest <= limit:
            best[count + 1] = largest
    return best


def fits(shape, itemsize, max_bytes):
    m, n, k = shape
    return max_bytes is None or max(np.multiply((m * k, k * n, m * n), itemsize)) <= max_bytes


def test_plans_are_the_fewest_of_all_ways_to_cut(rng):
    refused = 0
    for _ in range(600):
        sizes, aligns = rng.integers(1, 10, 3).tolist(), rng.choice([1, 1, 2, 3, 4], 3).tolist()
        limits = [None if rng.random() < 0.4 else int(rng.integers(1, 10)) for _ in sizes]
        max_bytes = None if rng.random() < 0.2 else int(rng.integers(1, 100))
        itemsize = tuple(rng.choice([0.125, 1, 2, 4], 3))
        keywords = dict(zip(["max_m", "max_n", "max_k", "align_m", "align_n", "align_k"], limits + aligns))
        options = [
            (math.prod(count for count, _ in choice), choice[2][0])
            for choice in itertools.product(*(ways(*x).items() for x in zip(sizes, limits, aligns)))
            if fits([largest for _, largest in choice], itemsize, max_bytes)
        ]
        if not options:
            refused += 1
            with pytest.raises(ValueError, match=r"no multiple of align|smallest tile"):
                tiling.plan(*sizes, max_bytes=max_bytes, itemsize=itemsize, **keywords)
            continue
        plan = tiling.plan(*sizes, max_bytes=max_bytes, itemsize=itemsize, **keywords)
        assert (plan.tiles, plan.k.count) == min(options)
        assert fits([cuts.largest for cuts in plan], itemsize, max_bytes)
        for cuts, size, limit, align in zip(plan, sizes, limits, aligns):
            assert (sum(cuts.sizes), len(cuts.sizes)) == (size, cuts.count)
            assert cuts.largest == max(cuts.sizes) == ways(size, limit, align)[cuts.count]
            assert 0 < min(cuts.sizes) >= cuts.largest - align
            assert not any(part.start % align for part in cuts.slices)
    assert 20 < refused < 300


def test_the_tiles_add_up_to_the_product(rng):
    a, b, total = rng.integers(-9, 9, (23, 31)), rng.integers(-9, 9, (31, 17)), np.zeros((23, 17), int)
    for rows, columns, terms in tiling.plan(23, 17, 31, max_m=5, max_bytes=200, align_k=4).slices():
        total[rows, columns] += a[rows, terms] @ b[terms, columns]
    assert np.array_equal(total, a @ b)


def test_tiles_are_even():
    assert tiling.plan(1, 100, 1, max_n=48).n.sizes == (34, 33, 33)
    assert tiling.plan(1, 30522, 1, max_n=16384, align_n=32).n.sizes == (15264, 15258)


@pytest.mark.parametrize("sizes", [(0, 9, 9), (9, 0, 9), (9, 9, 0), (0, 0, 0)])
def test_empty_products_keep_their_other_block_within_the_limit(sizes):
    plan = tiling.plan(*sizes, max_bytes=40)
    assert tuple(sum(cuts.sizes) for cuts in plan) == sizes
    assert fits([cuts.largest for cuts in plan], 4, 40)


@pytest.mark.parametrize("max_bytes", [4, 10**4, 2**27, 2**40])
def test_huge_plans_are_data_too(max_bytes):
    plan = tiling.plan(10**9, 10**9 + 7, 10**9 - 3, max_bytes=max_bytes)
    assert fits([cuts.largest for cuts in plan], 4, max_bytes)
    assert plan.tiles <= 1.01 * (10**9 / math.isqrt(max_bytes // 4)) ** 3


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"max_n": 8, "align_n": 16}, ValueError, "N is 50, and no multiple of align_n=16 is within max_n=8"),
        ({"max_bytes": 1000, "align_n": 16, "align_k": 16}, ValueError, "has a block of 1024 bytes"),
        ({"max_m": 0}, ValueError, "max_m is 0"),
        ({"max_k": 2.5}, TypeError, "max_k is 2.5"),
        ({"align_k": True}, TypeError, "align_k is True"),
        ({"m": -1}, ValueError, "m is -1"),
        ({"itemsize": 0}, ValueError, "itemsize is 0"),
        ({"itemsize": (1, 2)}, TypeError, "itemsize is"),
    ],
)
def test_refusals(keywords, error, message):
    with pytest.raises(error, match=message):
        tiling.plan(**{"m": 50, "n": 50, "k": 50, **keywords})

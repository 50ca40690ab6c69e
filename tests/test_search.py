import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from holding import CONVENTIONS, packed, same
from test_binary import distances, draw, similarities

import oddmul as om
from oddmul.binary import nearest, within
from oddmul.cpu import search, threads


def check_nearest(x, y, k, convention="plain"):
    for metric, scores, sign in ("hamming", distances(x, y), 1), ("tanimoto", similarities(x, y), -1):
        order = np.argsort(sign * scores, axis=1, kind="stable")[:, :k]
        found, indices = nearest(x, packed(y, convention), k, metric)
        assert (found.dtype, indices.dtype) == (np.int32 if sign > 0 else np.float64, np.int64)
        same(indices, order)
        same(found, np.take_along_axis(scores, order, 1))


def test_nearest(family, rng):
    for m, n, bits, k in (
        (70, 5000, 24, 10),
        (9, 300, 2100, 300),
        (1, 20_000, 200, 100),
        (3, 7, 200, 1),
        (70, 150, 9, 1),
    ):
        check_nearest(*draw(rng, m, n, bits), k)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_database_is_searched_as_it_lies(convention, rng):
    for m in 1, 20:
        check_nearest(*draw(rng, m, 700, 200), 5, convention)


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_ties_go_to_the_lowest_index(threads):
    om.set_num_threads(threads)
    for m, n in (1, 100), (1, 200_000), (30, 20_000):
        same(nearest(np.ones((m, 200)), np.ones((n, 200), bool), 7)[1], [range(7)] * m)


def test_threads_contend_for_a_list_when_each_row_beats_the_last():
    om.set_num_threads(8)
    database = np.repeat(np.tri(200, dtype=bool), 500, axis=0)
    for _ in range(5):
        same(nearest(np.ones(200), database, 600)[1], [*range(99_500, 100_000), *range(99_000, 99_100)])


@pytest.mark.parametrize("convention", ["plain", "transposed"])
@pytest.mark.parametrize("m", [2, 40])
def test_long_lists_when_a_sample_misleads(m, convention, rng):
    x, y = rng.random((m, 40)) < 0.5, rng.random((30_000, 40)) < 0.5
    y[::64] = x[1]  # which is all that the sample holds
    for metric, scores in ("hamming", distances(x, y)), ("tanimoto", similarities(x, y)):
        best = np.argsort(scores if metric == "hamming" else -scores, axis=1, kind="stable")[:, :2000]
        found, indices = nearest(packed(x, convention), y, 2000, metric)
        same(indices, best)
        same(found, np.take_along_axis(scores, best, 1))


def test_progress_counts_only_the_work_that_is_kept(monkeypatch, rng):
    monkeypatch.setattr(search, "_ROOM", 5000)
    x, y = (packed(rng.random((rows, 40)) < 0.5, "plain") for rows in (40, 30_000))
    for call in partial(nearest, x, y, 2000), partial(within, x, y, max_distance=40):
        reports = []
        with threads.Settings(reports.append, False):
            call()
        assert min(reports) >= 0
        assert sum(reports) == pytest.approx(40 * 30_000 * 40, rel=0.3)


def check_within(x, y, convention="plain"):
    for option, limit in (
        ("max_distance", 0),
        ("max_distance", x.shape[1] // 3),
        ("min_similarity", 0.7),
        ("min_similarity", 0),
    ):
        scores = (distances if option == "max_distance" else similarities)(x, x if y is None else y)
        close = scores <= limit if option == "max_distance" else scores >= limit
        expected = np.nonzero(np.triu(close, 1) if y is None else close)
        *places, found = within(packed(x, convention), y, **{option: limit})
        same(places, expected)
        same(found, scores[expected])


def test_within(family, rng):
    check_within(*draw(rng, 70, 2100, 10))
    check_within(*draw(rng, 2, 700, 200))
    check_within(next(draw(rng, 600, 0, 77)), None)


def test_within_in_slabs_with_too_little_room(monkeypatch, rng):
    monkeypatch.setattr(search, "_ROOM", 70)
    monkeypatch.setattr(search, "_SLAB", 64)
    x, y = draw(rng, 200, 90, 40)
    for database in y, None:
        check_within(x, database, "big words, transposed")


@pytest.mark.parametrize(("m", "n", "room"), [(3, 9000, 500), (3, 90_000, 1 << 20), (700, 5000, 1 << 20)])
def test_within_keeps_many_pairs_in_order(m, n, room, monkeypatch, rng):
    monkeypatch.setattr(search, "_ROOM", room)
    x, y = rng.random((m, 24)) < 0.5, rng.random((n, 24)) < np.linspace(0, 1, n)[:, None]
    scores = distances(x, y)
    *places, found = within(x, y, max_distance=11)
    same(places, np.nonzero(scores <= 11))
    same(found, scores[scores <= 11])


def test_seven_bits_of_ten_are_at_least_0_7():
    rows = [[1] * 7 + [0] * 3, [1] * 10]
    assert [list(x) for x in within(rows, min_similarity=0.7)] == [[0], [1], [0.7]]
    assert not len(within(rows, min_similarity=np.nextafter(0.7, 1))[0])


def test_vectors_tensors_and_empty_shapes(rng):
    scores, indices = nearest(torch.tensor([0, 1, 1]), np.eye(3), 2)
    assert (scores.tolist(), indices.tolist()) == ([1, 1], [1, 2])
    assert all(isinstance(x, torch.Tensor) for x in (scores, *within(torch.eye(2), max_distance=2)))
    for m, n, bits, k in (0, 5, 9, 2), (2, 0, 9, 0), (2, 5, 0, 2), (2, 5, 9, 0):
        x, y = draw(rng, m, n, bits)
        check_nearest(x, y, k)
        check_within(x, y)
        check_within(x, None)


def test_memory_is_for_results_only(tmp_path, rng):
    np.save(tmp_path / "database.npy", rng.integers(0, 256, (200_000, 64), np.uint8))
    database = om.BitMatrix.from_packed(np.load(tmp_path / "database.npy", mmap_mode="r"), bitorder="big")
    om.set_num_threads(1)
    nearest(database[:200], database, 1)
    tracemalloc.start()
    same(nearest(database[:200], database, 1)[1][:, 0], range(200))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e5


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nearest(x, x, 4), ValueError, "k is 4, but the database has only 3 rows"),
        (lambda x: nearest(x, x, -1), ValueError, "k is -1"),
        (lambda x: nearest(x, x, 1.0), TypeError, "k is 1.0"),
        (lambda x: nearest(x, x, 1, "jaccard"), ValueError, "metric is 'jaccard'"),
        (lambda x: nearest(x, x[:, :2], 1), ValueError, r"database has shape \(3, 2\)"),
        (lambda x: within(x), ValueError, "exactly one"),
        (lambda x: within(x, max_distance=1, min_similarity=1), ValueError, "exactly one"),
        (lambda x: within(x, min_similarity=70), ValueError, "min_similarity is 70"),
        (lambda x: within(x, max_distance=np.nan), ValueError, "max_distance is nan"),
        (lambda x: within(x, max_distance="1"), TypeError, "max_distance is '1'"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.eye(3))


def test_many_queries_and_a_database_stored_by_columns(rng):
    x, y = (rng.integers(0, 256, (rows, 37), np.uint8) for rows in (1100, 4500))
    queries, database = (om.BitMatrix.from_packed(words, bitorder="big") for words in (x, np.asfortranarray(y)))
    distances = np.array([np.bitwise_count(row ^ y).sum(1) for row in x])
    same(om.binary.nearest(queries, database, 9)[1], distances.argsort(1, kind="stable")[:, :9])
    same(om.binary.nearest(queries[0], database, 9)[1], distances[0].argsort(kind="stable")[:9])
    same(om.binary.within(queries, database, max_distance=120)[:2], np.nonzero(distances <= 120))

"""Every family of functions among threads and processes, interrupted, short of memory, and on vast arrays."""

import gc
import multiprocessing
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from holding import counts, same
from workloads import CALLS, SPREAD, bits, outcome, random, repeated, signs

import oddmul as om
from oddmul.cpu import compile, threads
from oddmul.semiring import MIN_PLUS
from oddmul.sparse import Rulebook


@pytest.fixture(scope="module")
def expected():
    with threads.limited(1):
        return {name: outcome(name) for name in CALLS}


def test_eight_threads_at_once(expected):
    names = [name for name in CALLS for _ in range(8)] + list(CALLS) * 4  # the same call together, then all mixed
    with ThreadPoolExecutor(8) as pool:
        assert not [name for name, found in zip(names, pool.map(outcome, names)) if found != expected[name]]


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_a_child_started_while_another_thread_is_calling(expected, method):
    with ThreadPoolExecutor(1) as busy, ProcessPoolExecutor(1, multiprocessing.get_context(method)) as child:
        here = busy.map(outcome, CALLS)
        assert dict(zip(CALLS, child.map(outcome, CALLS, timeout=300))) == expected
        assert dict(zip(CALLS, here)) == expected


class Interrupt(BaseException):
    """In place of KeyboardInterrupt, which would end the whole session if it came late."""


def test_long_tasks_give_the_same_results_away_from_the_main_thread(expected, monkeypatch):
    monkeypatch.setattr(threads, "_LONG_SECONDS", 0)
    assert {name: outcome(name) for name in CALLS} == expected


@pytest.mark.parametrize("rows", [1, 40])
def test_a_task_that_would_take_hours_stops_when_told(rows):
    def interrupt(_):
        raise Interrupt

    ones, out = np.broadcast_to(np.float32(1), (rows, 2**42)), np.zeros((rows, rows), np.float32)
    with pytest.raises(Interrupt), threads.Settings(interrupt, False):
        om.semiring.matmul(ones, ones.T, MIN_PLUS, out=out)
    assert not out.any()
    same(om.semiring.matmul(ones[:, :9], ones.T[:9], MIN_PLUS), out + 2)


LONG = {  # scales at which a call far outlasts the timer
    "BitMatrix": 100_000,
    "binary.hamming": 6000,
    "binary.nearest": 200_000,
    "binary.within": 200_000,
    "binary.conv2d": 2048,
    "boolean.matmul": 24_000,
    "gf2.matmul": 24_000,
    "gf2.rref": 24_000,
    "semiring.matmul": 4000,
    "semiring.closure": 3000,
    "reduce.var": 3000,
    "reduce.Reduction": 3000,
    "sparse.conv": 60_000,
    "sparse.conv_backward": 60_000,
}


@pytest.mark.parametrize("name", LONG)
def test_ctrl_c_is_answered_and_leaves_the_library_usable(expected, monkeypatch, name):
    """It counts this thread's time on the processor, which other programs do not stretch, and leaves out LLVM's."""
    call, marks, run, code = CALLS[name](LONG[name]), [], threads.run, compile._cached_code

    def answer(*_):
        raise Interrupt

    def start(*arguments, **options):
        if timer.ident is None:
            marks.append(time.thread_time())
            timer.start()
        return run(*arguments, **options)

    def compiled(*arguments):
        try:
            return code(*arguments)
        finally:
            marks.append(time.thread_time())

    om.set_num_threads(2)
    timer, before = threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]), signal.signal(signal.SIGINT, answer)
    monkeypatch.setattr(threads, "run", start)
    monkeypatch.setattr(compile, "_cached_code", compiled)
    gc.freeze()  # a collection of all that the other tests have made would count as a delay
    try:
        with pytest.raises(Interrupt):
            call()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, before)
        gc.unfreeze()
    assert time.thread_time() - marks[-1] < 0.3
    assert outcome(name) == expected[name]


@pytest.mark.parametrize("calls", [300, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CALLS)
def test_calls_leave_nothing_behind(name, calls):
    import psutil

    def held(count):
        for _ in range(count):
            call()
        time.sleep(0.002)  # for helpers to drop their jobs
        gc.collect()
        return np.array([sys.getallocatedblocks(), psutil.Process().memory_info().rss])

    call = CALLS[name](9)
    gc.freeze()  # or collecting would walk through all that the other tests have made
    # A leak shows in every stretch of calls, where a cache that fills or a step of the heap does not.
    blocks, resident = np.diff([held(calls // 3) for _ in range(5)], axis=0).min(0)
    gc.unfreeze()
    assert blocks < 80
    assert resident < 2**18


def test_new_shapes_and_constants_need_no_new_kernels():
    def turn(n):
        a, over = random(n, 70), om.semiring.Semiring(np.minimum, lambda x, y: x + n * y, np.inf)
        same(om.semiring.matmul(a, a.T, over), (a[:, :, None] + n * a.T).min(1))
        same(om.reduce.Reduction(-np.inf, lambda x: x * n, np.maximum)(a, axis=1), (a * n).max(1))
        return len(compile._kernels)

    assert max(map(turn, range(70, 80))) == max(map(turn, range(80, 120)))


VAST = 2**24
TALL, ONES = (
    repeated(np.ones(2, np.float32), VAST),
    om.BitMatrix.from_packed(repeated(np.uint8([7]), 8 * VAST), bitorder="big"),
)
EDGE = [[[0, 0]]]
TOO_LARGE = {
    "BitMatrix": lambda: om.BitMatrix(repeated(repeated(np.True_, 8 * VAST), 8 * VAST)),
    "to_dense": lambda: om.BitMatrix.from_packed(
        repeated(repeated(np.uint8(1), VAST), VAST), bitorder="big"
    ).to_dense(),
    "binary.matmul": lambda: om.binary.matmul(ONES, ONES.T),
    "binary.tanimoto": lambda: om.binary.tanimoto(ONES, ONES),
    "binary.nearest": lambda: om.binary.nearest(ONES, ONES, VAST),
    "binary.conv2d": lambda: om.binary.conv2d(signs(1, 1, 1), signs(1, 1, 1, 1), padding=VAST),
    "boolean.matmul": lambda: om.boolean.matmul(ONES, ONES.T),
    "gf2.matmul": lambda: om.gf2.matmul(ONES, ONES.T),
    "gf2.nullspace": lambda: om.gf2.nullspace(np.zeros((0, VAST), bool)),
    "semiring.matmul": lambda: om.semiring.matmul(TALL, TALL.T, MIN_PLUS),
    "semiring.closure": lambda: om.semiring.closure(repeated(TALL[:, 0], VAST), MIN_PLUS),
    "reduce.sum": lambda: om.reduce.sum(repeated(TALL, VAST), 2),
    "reduce.Reduction": lambda: SPREAD(repeated(TALL, VAST), axis=2),
    "sparse.Rulebook": lambda: Rulebook.from_pairs(EDGE, 1, 2**58),
    "sparse.conv": lambda: om.sparse.conv([[1.0]], TALL.T[:1, None], Rulebook.from_pairs(EDGE, 1, VAST)),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_result_too_large_for_memory_is_refused_with_its_size(name):
    with pytest.raises(MemoryError, match=r"[\d.]+ [TPE]iB"):
        TOO_LARGE[name]()


def overlapping(tmp_path, how, x):
    """`x` as an operand, and an `out` of its shape and type that shares memory with it."""
    if how == "two maps":
        np.save(tmp_path / "x.npy", x)
        return np.load(tmp_path / "x.npy", "r"), np.load(tmp_path / "x.npy", "r+")
    memory = np.concatenate([x, x[:1]])
    return memory[:-1], {"same": memory[:-1], "shifted": memory[1:], "reversed": memory[:0:-1]}[how]


@pytest.mark.parametrize("how", ["same", "shifted", "reversed", "two maps"])
def test_out_overlapping_an_operand(tmp_path_factory, how):
    def check(product, x, as_operand=lambda x: x, as_out=lambda x: x):
        operand, out = overlapping(tmp_path_factory.mktemp("out"), how, x)
        same(product(as_operand(operand), out=as_out(out)), product(as_operand(x), out=None))

    def as_bits(words):
        return om.BitMatrix.from_packed(words, bitorder="little")

    n, filters = 640, signs(40, 40, 3, 3)
    words, numbers = np.packbits(random(n, n) < 0.03, 1), random(n, n)
    check(lambda x, out: om.gf2.matmul(x, x, out=out), words, as_bits, as_bits)
    check(lambda x, out: om.boolean.matmul(x, x, out=out), words, as_bits, as_bits)
    check(lambda x, out: om.binary.hamming(x, x, out=out), numbers.view(np.int32), as_bits)
    check(lambda x, out: om.binary.matmul(x, x, out=out), signs(n, n).astype(np.int32))
    check(lambda x, out: om.binary.conv2d(x, filters, padding=1, out=out), signs(9, 40, 20, 20).astype(np.int32))
    check(lambda x, out: om.semiring.matmul(x, x, MIN_PLUS, out=out), numbers)
    check(lambda x, out: om.reduce.sum(x, 1, out=out), numbers, as_out=lambda x: x[-1])
    check(lambda x, out: SPREAD(x, axis=1, out=out), numbers, as_out=lambda x: x[-1])


BEYOND = 2**31 + 77  # untouched zeros take no memory


def last_is_one(shape, dtype):
    x = np.zeros(shape, dtype)
    x.flat[-1] = 1
    return x


@pytest.mark.slow
def test_bits_beyond_32_bits():
    row = om.BitMatrix(last_is_one((1, 2 * BEYOND), bool))
    assert (row.count(), row[0, -1], (~row).count()) == (1, 1, 2 * BEYOND - 1)
    same(om.binary.hamming(row, ~row, dtype=np.int64), [[2 * BEYOND]])
    same(om.binary.matmul(row, (~row).T, dtype=np.int64), [[-2 * BEYOND]])
    same(om.gf2.matmul(row, row.T), [[1]])
    same(om.boolean.matmul(row, row.T), [[1]])
    with pytest.raises(ValueError, match="cannot hold"):
        om.binary.hamming(row, row)


@pytest.mark.slow
def test_a_database_beyond_32_bits():
    database = om.BitMatrix.from_packed(last_is_one((BEYOND, 1), np.uint8), bitorder="big")
    same(om.binary.nearest(database[-1], database, 2)[1], [BEYOND - 1, 0])
    same(om.binary.within(database[-1:], database, max_distance=0)[1], [BEYOND - 1])


@pytest.mark.slow
def test_bit_results_beyond_32_bits():
    n = 2**17 + 2**10 + 3  # even the bytes pass 2**31
    a = bits(n, 9)
    edge = counts(a[-70:], a.T)
    same(om.gf2.matmul(a, a.T)[-70:], edge % 2)
    same(om.boolean.matmul(a, a.T)[-70:], edge > 0)
    graph = last_is_one((n, n // 8 + 1), np.uint8)
    graph[-1, 0] = graph[0, -1] = 4  # the first node leads to the last, and that to two others
    graph = om.BitMatrix.from_packed(graph, bitorder="little", nbits=n)
    assert om.boolean.closure(graph).count() == 5
    assert om.gf2.rank(graph[:, -70:]) == 2


@pytest.mark.slow
def test_images_beyond_32_bits():
    result = om.binary.conv2d(signs(1, 2900, 2900), signs(256, 1, 1, 1), dtype=np.int8)
    same(result[-1], signs(2900, 2900) * signs(256)[-1])


@pytest.mark.slow
def test_numbers_beyond_32_bits():
    x = last_is_one(BEYOND, np.float32)
    assert om.semiring.matmul(x, x, om.semiring.MAX_PLUS, return_witness=True) == (2, BEYOND - 1)
    assert (om.reduce.argmax(x), om.reduce.mean(x)) == (BEYOND - 1, np.float32(1 / BEYOND))
    square = last_is_one((46_341, 46_341), np.float32)
    for a in square, square.T:
        same(om.semiring.matmul(a, square[-40:].T, om.semiring.MAX_TIMES)[-2:, -2:], [[0, 0], [0, 1]])
        same(om.reduce.sum(a, 0), square[-1])
    column = np.arange(46_341, dtype=np.float32)[:, None]
    same(om.semiring.matmul(column, column.T, MIN_PLUS)[-1], column[:, 0] + 46_340)

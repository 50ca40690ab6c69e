"""Run a kernel's tasks on the caller's thread and, when there is enough work, on helpers.

The caller comes back to Python every few hundredths of a second, to answer Ctrl-C and report progress.
"""

import ctypes
import os
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import cache
from queue import SimpleQueue

import numpy as np

from oddmul.arrays import to_integer
from oddmul.cpu import process
from oddmul.cpu.compile import Kernel
from oddmul.cpu.jobs import Job
from oddmul.cpu.staging import LINE

SHARE_FROM = 100e-6  # seconds of work; waking a helper takes about half of this
TASK_SECONDS = 0.02  # the longest that a task should run
_ROUND_SECONDS = 0.04
_LONG_SECONDS = 0.12  # the main thread does not start a task that would keep it from Ctrl-C for longer


class _PerThread(threading.local):
    workspace = np.empty(0, np.uint8)
    address = size = 0
    report: Callable[[float], None] | None = None
    on_torch = False
    limit = sys.maxsize

    def scratch(self, code: Kernel, threads: int = 1) -> int:
        size = code.scratch_bytes * threads
        if size > self.size:
            room = np.empty(size + LINE, np.uint8)
            # In one step, or Ctrl-C could leave the address of memory that was freed.
            self.workspace, self.address, self.size = room, -(-room.ctypes.data // LINE) * LINE, size
        return self.address


_here = _PerThread()
_jobs: SimpleQueue[Job] = SimpleQueue()
_helpers: list[threading.Thread] = []
_chosen: int | None = None
_forked = process.is_fork()  # OpenMP would wait for ever for the threads that the parent had


def _after_fork() -> None:
    global _jobs, _forked
    _jobs, _forked = SimpleQueue(), True
    _helpers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@cache
def _default_threads() -> int:
    for name in "ODDMUL_NUM_THREADS", "OMP_NUM_THREADS":
        text = os.environ.get(name, "").split(",")[0].strip()
        if text.isdecimal() and int(text) > 0:
            return int(text)
        if text and name.startswith("ODDMUL"):
            raise ValueError(f"{name} is {text!r}; set it to a whole number of 1 or more, or unset it")
    return process.cores()


def get_num_threads() -> int:
    """The most threads that one call uses, the caller's included."""
    return min(_here.limit, _chosen or _default_threads())


def set_num_threads(n: int) -> None:
    """Use at most `n` threads a call. Results do not depend on it."""
    global _chosen
    _chosen = to_integer(n, "n", 1)


class Settings:
    """Within this block, tell `report` of each piece of work done, and keep to torch's threads if `on_torch`.

    It is a class because every call on tensors enters it, and a generator would take several times as long.
    """

    def __init__(self, report: Callable[[float], None] | None, on_torch: bool) -> None:
        self._report, self._on_torch = report, on_torch

    def __enter__(self) -> None:
        self._before = _here.report, _here.on_torch, _here.limit
        _here.report, _here.on_torch = self._report, self._on_torch
        if self._on_torch:
            _here.limit = min(_here.limit, sys.modules["torch"].get_num_threads())

    def __exit__(self, *_: object) -> None:
        _here.report, _here.on_torch, _here.limit = self._before


@contextmanager
def limited(count: int) -> Iterator[None]:
    """Within this block, calls made on this thread use at most `count` threads."""
    before, _here.limit = _here.limit, max(1, min(_here.limit, count))
    try:
        yield
    finally:
        _here.limit = before


@contextmanager
def weighted(share: Callable[[], float]) -> Iterator[None]:
    """Within this block, only this share of the work is reported, since it is extra or may be thrown away."""
    if before := _here.report:
        _here.report = lambda work: before(work * share())
    try:
        yield
    finally:
        _here.report = before


def report(work: float) -> None:
    """Tell of work that `run` did not."""
    if _here.report:
        _here.report(work)


def threads_for(seconds: float) -> int:
    """How many threads are worth waking for this much work."""
    return 1 if seconds < SHARE_FROM else min(get_num_threads(), int(2 * seconds / SHARE_FROM))


def share(items: int, seconds: float, multiple: int = 1) -> tuple[int, int]:
    """Cut `items` that take `seconds` in all into tasks: the items in each, and how many tasks."""
    if seconds < SHARE_FROM or not items:
        return items, 1
    threads = threads_for(seconds)
    tasks = max(8 * threads if threads > 1 else 1, int(seconds / TASK_SECONDS))
    size = -(-items // (tasks * multiple)) * multiple
    return size, -(-items // size)


def run(
    code: Kernel,
    arrays: Sequence[np.ndarray],
    integers: Sequence[int],
    tasks: int = 1,
    seconds: float = 0,
    work: float = 0,
) -> int:
    """Run tasks 0 to `tasks - 1`, and give the sum of what they return.

    `seconds` is a rough time on one thread, and `work` is what to report in all.
    """
    if seconds > tasks * _LONG_SECONDS and _hears_signals():
        return _watch(Job(code, (*map(id, arrays), *integers), arrays, tasks), min(tasks, threads_for(seconds)), work)
    if tasks == 1:
        total = code.call(_packer(len(arrays) + len(integers))(*map(id, arrays), *integers), 0, _here.scratch(code))
        if _here.report:
            _here.report(work)
        return total
    job, threads = Job(code, (*map(id, arrays), *integers), arrays, tasks), min(tasks, threads_for(seconds))
    # Torch's workers spin between its operations, so threads of our own would fight them for cores.
    team = _torch_team() if _here.on_torch and threads > 1 and not _forked else None
    # The estimate may be far too low, as for data on disk. So the first round is short, unless it ends in a barrier.
    # No round is longer than the estimate allows, since the tasks so far may have been the cheap ones.
    most = max(1, int(tasks * _ROUND_SECONDS / max(seconds, SHARE_FROM)))
    quota, reported = most if team else -(-most // 8), 0
    try:
        if not team:
            _call_helpers(job, threads - 1)
        while reported < tasks:
            start = time.perf_counter()
            if team:
                job.on_team(team, threads, 2 * quota * threads, _here.scratch(code, threads))
            elif not job.lead(quota, _here.scratch(code)) and not job.settle():
                time.sleep(1e-5)
            done, took = job.done, (time.perf_counter() - start) / (2 if team else 1)
            report(work * (done - reported) / tasks)
            quota, reported = max(1, min(most, int(quota * _ROUND_SECONDS / max(took, _ROUND_SECONDS / 8)))), done
    finally:  # after Ctrl-C too, nothing may still be writing when the caller goes on
        while not team and not job.settle():
            time.sleep(1e-4)
    return job.total


def _hears_signals() -> bool:
    return threading.current_thread() is threading.main_thread() and threading.main_thread().is_alive()


def _watch(job: Job, threads: int, work: float) -> int:
    """Leave all the tasks to other threads, and wait in Python."""
    with futures.ThreadPoolExecutor(threads) as pool:
        try:
            running = [pool.submit(lambda: job.lead(job.tasks, _here.scratch(job.code))) for _ in range(threads)]
            reported, waiting = 0, True
            while waiting:
                waiting, done = bool(futures.wait(running, _ROUND_SECONDS).not_done), job.done
                report(work * (done - reported) / job.tasks)
                reported = done
        finally:
            job.cancel()
    for each in running:
        each.result()
    return job.total


@cache
def _packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"8x{count}q").pack


def _call_helpers(job: Job, count: int) -> None:
    with suppress(RuntimeError):  # no thread can start while Python exits, or past the system's limit
        while len(_helpers) < count:
            helper = threading.Thread(target=_serve, args=(_jobs,), name="oddmul", daemon=True)
            helper.start()
            _helpers.append(helper)
    for _ in _helpers[:count]:
        _jobs.put(job)


def _serve(jobs: SimpleQueue[Job]) -> None:
    while True:
        job = jobs.get()
        with suppress(MemoryError):  # the caller then does the work
            job.assist(_here.scratch(job.code))
        del job


@cache
def _torch_team() -> Callable[..., None] | None:
    """`GOMP_parallel` from the OpenMP library that torch brought, if it has one."""
    import threadpoolctl

    for library in threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers:
        if "torch" in library.filepath and hasattr(library.dynlib, "GOMP_parallel"):
            signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
            return signature(("GOMP_parallel", library.dynlib))
    return None

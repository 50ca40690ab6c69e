"""Run a kernel's tasks on the caller's thread and, when there is enough work, on helpers.

Threads claim tasks from a shared counter, in machine code. The caller comes back to Python every few
hundredths of a second, to answer Ctrl-C and report progress.
"""

import ctypes
import os
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from queue import SimpleQueue

import numpy as np

from oddmul.cpu.compile import Kernel, kernel
from oddmul.cpu.staging import BYTE, INDEX, LINE, Pointer, Value, Variable, function, least, loop, when

SHARE_FROM = 100e-6  # seconds of work; waking a helper takes about half of this
TASK_SECONDS = 0.02  # the longest that a task should run
_ROUND_SECONDS = 0.04
_SPINS = 200_000  # about as long as a short sleep

# The words of a job. Those that every thread writes have a cache line to themselves.
_KERNEL, _ARGUMENTS, _STOP, _ARENA, _STRIDE, _TICKET, _NEXT, _DONE, _TOTAL = 0, 1, 2, 3, 4, 5, 16, 17, 18
_Words = ctypes.c_int64 * 32


class _PerThread(threading.local):
    workspace = np.empty(0, np.uint8)
    address = size = 0
    report: Callable[[float], None] | None = None
    on_torch = False

    def scratch(self, size: int) -> int:
        if size > self.size:
            self.workspace = np.empty(size + LINE, np.uint8)
            self.address, self.size = -(-self.workspace.ctypes.data // LINE) * LINE, size
        return self.address


class _Job:
    """It keeps the arguments alive for as long as any thread may use them."""

    def __init__(self, code: Kernel, arguments: bytes, arrays: Sequence[np.ndarray], tasks: int) -> None:
        self.code, self.arrays, self.drain = code, arrays, kernel(_drain).call
        self.arguments, self.words = ctypes.create_string_buffer(arguments), _Words()
        self.words[_KERNEL : _STOP + 1] = [code.address, ctypes.addressof(self.arguments), tasks]

    def work(self, quota: int) -> int:
        return self.drain(self.words, quota, _here.scratch(self.code.scratch_bytes))


_here = _PerThread()
_jobs: SimpleQueue[_Job] = SimpleQueue()
_helpers: list[threading.Thread] = []
_chosen: int | None = None
_forked = False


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
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_num_threads() -> int:
    """The most threads that one call uses, the caller's included."""
    return _chosen or _default_threads()


def set_num_threads(n: int) -> None:
    """Use at most `n` threads a call. Results do not depend on it."""
    global _chosen
    if isinstance(n, bool) or not isinstance(n, int | np.integer):
        raise TypeError(f"n is {n!r}; pass a whole number of threads")
    if n < 1:
        raise ValueError(f"n is {n}; pass 1 or more threads")
    _chosen = int(n)


@contextmanager
def settings(report: Callable[[float], None] | None, on_torch: bool) -> Iterator[None]:
    """Within this block, tell `report` of each piece of work done, and borrow torch's threads if `on_torch`."""
    before = _here.report, _here.on_torch
    _here.report, _here.on_torch = report, on_torch
    try:
        yield
    finally:
        _here.report, _here.on_torch = before


def threads_for(seconds: float) -> int:
    """How many threads are worth waking for this much work."""
    return 1 if seconds < SHARE_FROM else min(get_num_threads(), int(2 * seconds / SHARE_FROM))


def share(items: int, seconds: float, multiple: int = 1) -> tuple[int, int]:
    """Cut `items` that take `seconds` in all into tasks: the items in each, and how many tasks."""
    if seconds < SHARE_FROM:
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
    arguments = struct.pack(f"{len(arrays) + len(integers)}q", *map(id, arrays), *integers)
    report = _here.report
    if tasks == 1:
        total = code.call(arguments, 0, _here.scratch(code.scratch_bytes))
        if report:
            report(work)
        return total
    job, threads = _Job(code, arguments, arrays, tasks), min(tasks, threads_for(seconds))
    quota = max(1, int(tasks * _ROUND_SECONDS / max(seconds, SHARE_FROM)))
    team = _torch_team() if _here.on_torch and threads > 1 and not _forked else None
    reported = 0
    with _on_team(job, tasks, threads, quota, team) if team else _on_helpers(job, tasks, threads, quota) as advance:
        while reported < tasks:
            done = advance()
            if report:
                report(work * (done - reported) / tasks)
            reported = done
    return job.words[_TOTAL]


@contextmanager
def _on_helpers(job: _Job, tasks: int, threads: int, quota: int) -> Iterator[Callable[[], int]]:
    settle = kernel(_settle).call

    def advance() -> int:
        if job.work(quota) < quota and not settle(job.words, tasks, None):
            time.sleep(1e-5)
        return job.words[_DONE]

    while len(_helpers) < threads - 1:
        helper = threading.Thread(target=_serve, args=(_jobs,), name="oddmul", daemon=True)
        helper.start()
        _helpers.append(helper)
    try:
        for _ in range(threads - 1):
            _jobs.put(job)
        yield advance
    finally:  # after Ctrl-C too, nothing may still be writing when the caller goes on
        while not settle(job.words, tasks, None):
            time.sleep(1e-4)


def _serve(jobs: SimpleQueue[_Job]) -> None:
    while True:
        jobs.get().work(1 << 62)


@contextmanager
def _on_team(job: _Job, tasks: int, threads: int, quota: int, team: Callable[..., None]) -> Iterator[Callable[[], int]]:
    """Torch's workers spin between its operations, so threads of our own would fight them for cores."""
    import torch

    threads, words, stride = min(threads, torch.get_num_threads()), job.words, job.code.scratch_bytes

    def advance() -> int:
        words[_ARENA], words[_STRIDE], words[_TICKET] = _here.scratch(threads * stride), stride, 0
        words[_NEXT], words[_STOP] = words[_DONE], min(tasks, words[_DONE] + 2 * quota * threads)
        team(kernel(_team_member).address, words, threads, 0)
        return words[_DONE]

    yield advance


@cache
def _torch_team() -> Callable[..., None] | None:
    """`GOMP_parallel` from the OpenMP library that torch brought, if it has one."""
    import threadpoolctl

    for library in threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers:
        if "torch" in library.filepath and hasattr(library.dynlib, "GOMP_parallel"):
            signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
            return signature(("GOMP_parallel", library.dynlib))
    return None


def _claim_and_run(job: Pointer, quota: Value | int, workspace: Pointer) -> Value:
    ran, finished = Variable(0), Variable(job[_STOP] <= 0)
    for _ in loop(0, quota, until=lambda: finished.value):
        task = (job + _NEXT).fetch_add(1)
        finished.value = task >= job[_STOP]
        with when(~finished.value):
            result = Pointer.at(job[_KERNEL], BYTE).run(Pointer.at(job[_ARGUMENTS], INDEX), task, workspace)
            (job + _TOTAL).fetch_add(result)
            (job + _DONE).fetch_add(1)
            ran.value += 1
    return ran.value


def _drain() -> Value:
    """Run up to a quota of tasks, and say how many there were."""
    return _claim_and_run(function().arguments, function().task, function().workspace)


def _team_member() -> None:
    job = function().arguments
    _claim_and_run(job, 1 << 62, Pointer.at(job[_ARENA] + (job + _TICKET).fetch_add(1) * job[_STRIDE], BYTE))


def _settle() -> Value:
    """Give up the tasks that nobody has claimed, wait a little for the others, and say whether all are over."""
    job, tasks = function().arguments, function().task
    (job + _DONE).fetch_add(tasks - least((job + _NEXT).fetch_add(tasks), tasks))
    for _ in loop(0, _SPINS, until=lambda: (job + _DONE).load_shared() == tasks):
        pass
    return (job + _DONE).load_shared() == tasks

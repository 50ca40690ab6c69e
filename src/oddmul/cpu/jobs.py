"""A job is a kernel's tasks and a counter that threads claim them from. This is the claiming, in machine code."""

import ctypes
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from oddmul.cpu.compile import Kernel, kernel
from oddmul.cpu.staging import (
    BYTE,
    INDEX,
    Index,
    Pointer,
    Value,
    Variable,
    function,
    least,
    loop,
    pause,
    when,
)

# The words of a job. Those that every thread writes have a cache line to themselves.
_KERNEL, _ARGUMENTS, _STOP, _SERIAL, _NEWEST, _ARENA, _STRIDE, _TICKET = range(8)
_NEXT, _DONE, _TOTAL = range(16, 19)
_HEADER = 32
_ALL = 1 << 62
_PAUSES = 5000  # 0.1 to 0.2 ms: a few times what it costs to sleep and be woken

_serials = itertools.count(1)
_newest = np.zeros(16, np.int64)  # holds the serial number of the last job to start
_NEWEST_ADDRESS = _newest[8:].ctypes.data


class Job:
    """It keeps the arrays alive for as long as any thread may use them."""

    def __init__(self, code: Kernel, arguments: Sequence[int], arrays: Sequence[np.ndarray], tasks: int) -> None:
        self.code, self.tasks, self._arrays = code, tasks, arrays
        self._lead, self._assist, self._settle = kernel(_lead).call, kernel(_assist).call, kernel(_settle).call
        words = self._words = (ctypes.c_int64 * (_HEADER + 1 + len(arguments)))()
        words[_HEADER + 1 :] = list(arguments)
        words[:_ARENA] = [code.address, ctypes.addressof(words) + 8 * _HEADER, tasks, next(_serials), _NEWEST_ADDRESS]

    @property
    def done(self) -> int:
        return self._words[_DONE]

    @property
    def total(self) -> int:
        """The sum of what the tasks returned."""
        return self._words[_TOTAL]

    def lead(self, quota: int, scratch: int) -> bool:
        """Run up to `quota` tasks, and say whether others may remain unclaimed."""
        return self._lead(self._words, quota, scratch) == quota

    def assist(self, scratch: int) -> None:
        """Run tasks while there are any, then stay awake for a moment in case another job follows."""
        self._assist(self._words, 0, scratch)

    def settle(self) -> bool:
        """Give up the tasks that nobody has claimed, wait a moment for the others, and say whether all are over."""
        if over := bool(self._settle(self._words, self.tasks, None)):
            self._arrays = ()  # a helper may keep the job a while longer, and the user may want to close their files
        return over

    def cancel(self) -> None:
        """Start no more tasks, and tell those that are running to stop."""
        self._words[_STOP], self._words[_HEADER] = 0, 1

    def on_team(self, parallel: Callable[..., None], threads: int, count: int, arena: int) -> None:
        """Run the next `count` tasks through OpenMP's `GOMP_parallel`. `arena` has scratch for every thread."""
        words = self._words
        words[_ARENA : _TICKET + 1] = [arena, self.code.scratch_bytes, 0]
        words[_NEXT], words[_STOP] = self.done, min(self.tasks, self.done + count)
        parallel(kernel(_team_member).address, words, threads, 0)


def _claim_and_run(job: Pointer, quota: Index, workspace: Pointer) -> Value:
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


def _wait(condition: Callable[[], Value]) -> Value:
    for _ in loop(0, _PAUSES, until=condition):
        pause()
    return condition()


def _lead() -> Value:
    job = function().arguments
    Pointer.at(job[_NEWEST], INDEX)[0] = job[_SERIAL]  # only now is Python's lock free for the helpers
    return _claim_and_run(job, function().task, function().workspace)


def _assist() -> None:
    job = function().arguments
    _claim_and_run(job, _ALL, function().workspace)
    _wait(lambda: Pointer.at(job[_NEWEST], INDEX).load_shared() > job[_SERIAL])


def _settle() -> Value:
    job, tasks = function().arguments, function().task
    (job + _DONE).fetch_add(tasks - least((job + _NEXT).fetch_add(tasks), tasks))
    return _wait(lambda: (job + _DONE).load_shared() == tasks)


def _team_member() -> None:
    job = function().arguments
    _claim_and_run(job, _ALL, Pointer.at(job[_ARENA] + (job + _TICKET).fetch_add(1) * job[_STRIDE], BYTE))

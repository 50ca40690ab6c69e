"""Race oddmul against its peers: check that all agree, then time them turn about."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

PAUSE = 0.12  # lets the last side's spinning threads go to sleep
BURST = 0.05  # a turn repeats a quick call for this long
ROUNDS, SECONDS = (3, 5), 2  # the fewest and most rounds, and the time after which no more start


@dataclass
class Side:
    run: Callable[[], Any]
    read: Callable[[Any], np.ndarray] = np.asarray  # from its result to something comparable; not timed


@dataclass
class Race:
    job: str
    ours: Side
    peers: dict[str, Side] = field(default_factory=dict)
    target: float | None = None  # the ratio that the project aims for
    tolerance: float = 0


@dataclass
class Result:
    job: str
    seconds: float
    peer: str
    peer_seconds: float
    target: float | None

    @property
    def ratio(self):
        return self.peer_seconds / self.seconds


def best_time(run):
    """The quickest call in one turn."""
    times, end = [], time.perf_counter() + BURST
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
        del result
    return min(times)


def race(entry):
    expected = entry.ours.read(entry.ours.run())
    for name, side in entry.peers.items():
        found = side.read(side.run())
        if not (
            np.allclose(found, expected, entry.tolerance, entry.tolerance)
            if entry.tolerance
            else np.array_equal(found, expected)
        ):
            raise AssertionError(f"{entry.job}: oddmul and {name} disagree")
    sides, best = {"oddmul": entry.ours, **entry.peers}, {}
    end = time.perf_counter() + SECONDS
    for number in range(ROUNDS[1]):
        if number >= ROUNDS[0] and time.perf_counter() > end:
            break
        for name, side in sides.items():
            time.sleep(PAUSE)
            best[name] = min(best_time(side.run), best.get(name, np.inf))
        quickest = min(best[name] for name in entry.peers)
        sides = {name: side for name, side in sides.items() if name == "oddmul" or best[name] < 3 * quickest}
    peer = min(entry.peers, key=best.get)
    return Result(entry.job, best["oddmul"], peer, best[peer], entry.target)

"""Times shmrt beside its peers: interleaved, in one run, with their answers checked equal.

A benchmark module holds functions marked `@case`. Each yields `Speed` rows (from `compare`) or `Cost` rows.
"""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

OURS = "shmrt"

# One round of work: the seconds that it took, and an answer to compare with the other contenders'.
Contender = Callable[[], tuple[float, Any]]


@dataclass(frozen=True)
class Speed:
    work: str
    unit: str
    rates: dict[str, float]  # units a second, by contender
    target: float | None = None  # the ratio to reach against the fastest peer

    @property
    def best_peer(self) -> str:
        return max((name for name in self.rates if name != OURS), key=self.rates.__getitem__)

    @property
    def ratio(self) -> float:
        return self.rates[OURS] / self.rates[self.best_peer]

    @property
    def met(self) -> bool:
        return self.target is None or self.ratio >= self.target


@dataclass(frozen=True)
class Cost:
    what: str
    measured: str
    target: str = ""
    met: bool = True


Case = Callable[[], Iterable[Speed | Cost]]
CASES: dict[str, Case] = {}


def case(function: Case) -> Case:
    """Register a case as `<module>.<function>`. The runner gives each a process of its own."""
    CASES[f"{function.__module__.rpartition('.')[2]}.{function.__name__}"] = function
    return function


def timed(work: Callable[[], Any], answer: Callable[[Any], Any] = lambda result: result) -> Contender:
    """A contender that times `work()`; `answer` turns its result into the common form, off the clock."""

    def run() -> tuple[float, Any]:
        start = time.perf_counter()
        result = work()
        return time.perf_counter() - start, answer(result)

    return run


def compare(
    work: str,
    unit: str,
    count: int | Mapping[str, int],
    contenders: Mapping[str, Contender],
    *,
    target: float | None = None,
    rounds: int = 5,
) -> Speed:
    """Run the contenders in turn, `rounds` times over, and keep each one's median rate.

    `count` is the units of work in a round: one number, or one per contender where slow peers are given less to do.
    One contender must be named "shmrt".
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        answers = {}
        for name, contender in contenders.items():
            elapsed, answers[name] = contender()
            seconds[name].append(elapsed)
        for name, answer in answers.items():
            if not _same(answer, answers[OURS]):
                raise AssertionError(f"{work}: {name} and shmrt give different answers")
    counts = count if isinstance(count, Mapping) else dict.fromkeys(contenders, count)
    return Speed(work, unit, {name: counts[name] / statistics.median(times) for name, times in seconds.items()}, target)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return np.array_equal(one, other)
    return one == other

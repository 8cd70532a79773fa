"""The one timing loop. Contestants take turns, so that a drifting clock favours none."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

Run = Callable[[], object]
# Makes this many calls, and returns the seconds that one took. A ceiling's ignores the count, and
# returns the seconds of one operation or one byte.
Timer = Callable[[int], float]


def seconds_of(run: Run, calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def timers(runs: Mapping[str, Run]) -> dict[str, Timer]:
    def timer(run: Run) -> Timer:
        return lambda calls: seconds_of(run, calls)

    return {name: timer(run) for name, run in runs.items()}


@dataclass
class Turns:
    """Each contestant's seconds a call, in each round."""

    times: dict[str, list[float]]

    def median(self, name: str) -> float:
        return statistics.median(self.times[name])

    def ratio(self, top: str, bottom: str) -> float:
        """Return the median of each round's own ratio."""
        pairs = zip(self.times[top], self.times[bottom], strict=True)
        return statistics.median(a / b for a, b in pairs)

    def fastest(self, names: Iterable[str]) -> str:
        return min(names, key=self.median)

    def keep_fastest(self, names: Iterable[str], as_name: str) -> str:
        """Let the fastest of several variants stand for all, and return which that is."""
        best = self.fastest(names)
        self.times[as_name] = self.times[best]
        return best


def take_turns(contestants: Mapping[str, Timer], rounds: int, turn_seconds: float = 0.02) -> Turns:
    """A turn is as many calls as fill `turn_seconds`. With 0 it is one, with no trial first."""

    def calls_of(timer: Timer) -> int:
        return max(1, int(turn_seconds / min(timer(1), timer(1)))) if turn_seconds else 1

    calls = {name: calls_of(timer) for name, timer in contestants.items()}
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, timer in contestants.items():
            times[name].append(timer(calls[name]))
    return Turns(times)

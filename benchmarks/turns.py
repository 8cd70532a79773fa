"""Times contestants in turn, so that a drifting clock favours none."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

Run = Callable[[], object]


def seconds_of(run: Run, calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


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


def take_turns(runs: Mapping[str, Run], rounds: int, turn_seconds: float = 0.02) -> Turns:
    calls = {
        name: max(1, int(turn_seconds / min(seconds_of(run), seconds_of(run))))
        for name, run in runs.items()
    }
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            times[name].append(seconds_of(run, calls[name]))
    return Turns(times)

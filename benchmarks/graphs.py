"""Times optimised models beside eager and compiled ones. docs/performance.md has the method."""

import argparse
import ctypes
import dataclasses
import functools
import gc
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest import mock

import torch
from rich import box
from rich.table import Table
from torch._inductor import config as inductor_config
from torch.utils import _pytree as pytree

import machine
import report
from graph_cases import CASES, Case
from latentops.graph import optimize
from latentops.graph._planner import Planner
from report import Figure, console
from turns import Run, Turns, seconds_of, take_turns, timers

GIB = 2**30


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


def settled_memory() -> int:
    """Give freed memory back, and start the high-water mark again."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


class Contestant:
    """Making it checks its result, and finds the memory that it adds to the weights in a call."""

    def __init__(self, case: Case, make: Callable[[], Any], expected: torch.Tensor | None = None):
        before, start = settled_memory(), time.perf_counter()
        self.model = make()
        self.run: Run = lambda model=self.model: model(**case.inputs)  # type: ignore[misc]
        self.result: torch.Tensor = pytree.tree_leaves(self.run())[0]
        self.first_seconds = time.perf_counter() - start
        expected = self.result if expected is None else expected
        self.error = float((self.result - expected).norm() / expected.norm())
        if not self.error < 1e-4:
            raise SystemExit(f"a result is off by {self.error:.1e}")
        settled_memory()
        self.seconds = seconds_of(self.run)
        self.peak_bytes = resident("VmHWM") - before


def race(contestants: dict[str, Contestant], rounds: int) -> Turns:
    runs = timers({name: each.run for name, each in contestants.items()})
    is_quick = min(each.seconds for each in contestants.values()) < 1
    return take_turns(runs, 5 * rounds) if is_quick else take_turns(runs, rounds, turn_seconds=0)


def checking_share(run: Run, calls: int) -> float:
    """Return the share of a call's CPU time that goes to looking for changes to the model.

    It is timed inside real calls, where the model's objects have left the CPU's caches.
    """
    spent, follow_changes = [], Planner.follow_changes

    def timed(planner: Planner) -> None:
        start = time.process_time()
        follow_changes(planner)
        spent.append(time.process_time() - start)

    with mock.patch.object(Planner, "follow_changes", timed):
        start = time.process_time()
        for _ in range(calls):
            run()
        return sum(spent) / (time.process_time() - start)


def measure_checks(name: str, options: argparse.Namespace) -> Iterator[Figure]:
    case = CASES[name]()
    fast = optimize(case.model.eval(), (), case.inputs, **case.options)
    run = functools.partial(fast, **case.inputs)
    run()
    calls = max(options.rounds, int(2 / seconds_of(run)))
    title = f"{name}, {torch.get_num_threads()} threads: % of a call that looks for changes"
    yield Figure("checks", title, 100 * checking_share(run, calls), at_most=2)


def measure(name: str, options: argparse.Namespace) -> Iterator[Figure]:
    case = CASES[name]()
    case.model.eval()
    if case.is_convolutional:  # torch's best layout
        case.model.to(memory_format=torch.channels_last)
    weights = sum(each.nbytes for each in case.model.parameters())
    for weight in case.model.parameters():
        weight.sum()  # Mapped weights become resident now, and do not count as a contestant's.
    contestants = {"eager": Contestant(case, lambda: case.model)}
    expected = contestants["eager"].result
    make = functools.partial(optimize, case.model, (), case.inputs, **case.options)
    ours = contestants["ours"] = Contestant(case, make, expected)
    if "torch.compile" in case.peers:
        with inductor_config.patch(freezing=True):
            contestants["torch.compile"] = Contestant(
                case, lambda: torch.compile(case.model), expected
            )
    with inductor_config.patch(freezing=True):
        turns = race(contestants, options.rounds)
    title = f"{name}, {torch.get_num_threads()} threads"
    table = Table(title, "s", "/ ours", "peak GiB", "first call, s", "error", box=box.SIMPLE_HEAD)

    def peak(each: Contestant) -> int:
        return int(weights + each.peak_bytes)

    is_widest = torch.get_num_threads() == max(options.threads)
    for peer in case.peers:
        yield Figure(
            "graphs",
            f"{case.name}: times the speed of {peer}",
            turns.ratio(peer, "ours"),
            case.at_least if peer == "eager" else 1,
        )
    if is_widest:
        yield Figure("graphs", f"{case.name}: seconds", turns.median("ours"))
        for label, each in contestants.items():
            yield Figure("graphs", f"{case.name}: peak GiB, {label}", peak(each) / GIB)
        if case.most_memory is not None:
            ratio = peak(ours) / peak(contestants["eager"])
            yield Figure(
                "graphs", f"{case.name}: times eager's memory", ratio, at_most=case.most_memory
            )
    for label, each in contestants.items():
        figures = turns.median(label), turns.ratio(label, "ours"), peak(each) / GIB
        cells = *(f"{figure:.3f}" for figure in figures), f"{each.first_seconds:.0f}"
        table.add_row(label, *cells, f"{each.error:.0e}")
    torch.compiler.reset()
    console.print(table, str(ours.model.report))


def main() -> None:
    parser = report.parser_for(__doc__, rounds=3)
    parser.add_argument("--only", choices=CASES, nargs="+", default=list(CASES))
    parser.add_argument("--checks", action="store_true", help="time only the search for changes")
    options = parser.parse_args()
    machine.need_vectorising_compiler()
    machine.keep_freed_memory()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    found = defaultdict(list)
    for name in options.only:
        for threads in options.threads:
            torch.set_num_threads(threads)
            for figure in (measure_checks if options.checks else measure)(name, options):
                found[figure.row].append(figure)
    means = [
        dataclasses.replace(each[0], value=geometric_mean(one.value for one in each))
        for each in found.values()
    ]
    report.finish(means, parser, options)


if __name__ == "__main__":
    main()

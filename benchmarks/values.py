"""Times sigmoid beside a copy and torch. docs/performance.md has the method."""

import argparse
import os
from collections import defaultdict
from collections.abc import Iterator
from statistics import geometric_mean

import numpy as np
import torch
from rich import box
from rich.console import Console
from rich.table import Table

import latentops as lo
import machine
from report import Ratio, ratios_table
from turns import Run, Turns, take_turns

IN_CACHE, IN_DRAM = (60_000, 250_000, 1_000_000), (32_000_000,)


def sigmoid(count: int) -> dict[str, Run]:
    x, y = 4 * torch.randn(count), torch.empty(count)
    np.testing.assert_array_max_ulp(lo.sigmoid(x).numpy(), x.double().sigmoid().float().numpy(), 3)
    return {
        "ours": lambda: lo.sigmoid(x, out=y),
        "torch": lambda: torch.sigmoid(x, out=y),
        "copy": lambda: y.copy_(x),
        "memcpy": lambda: np.copyto(y.numpy(), x.numpy()),
    }


def figures(count: int, turns: Turns) -> Iterator[tuple[str, float]]:
    if count in IN_CACHE:
        yield "sigmoid in cache: torch / ours", turns.ratio("torch", "ours")
    else:
        yield (
            "sigmoid in DRAM: ours / copy",
            max(turns.ratio("ours", c) for c in ("copy", "memcpy")),
        )
        yield "sigmoid in DRAM: torch / ours", turns.ratio("torch", "ours")


TARGETS = {
    "sigmoid in cache: torch / ours": {"at_least": 1.8},
    "sigmoid in DRAM: ours / copy": {"at_most": 1.15},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2][: os.cpu_count()])
    parser.add_argument("--rounds", type=int, default=9, help="turns that each contestant takes")
    options = parser.parse_args()
    if min(*options.threads, options.rounds) < 1:
        parser.error("counts must be positive")
    machine.keep_freed_memory()
    torch.manual_seed(0)
    table = Table("work", "threads", "microseconds", box=box.SIMPLE_HEAD)
    found = defaultdict(list)
    for count in IN_CACHE + IN_DRAM:
        runs = sigmoid(count)
        for threads in options.threads:
            torch.set_num_threads(threads)
            turns = take_turns(runs, options.rounds)
            table.add_row(
                f"sigmoid {count:,}",
                str(threads),
                ", ".join(f"{name} {turns.median(name) * 1e6:,.1f}" for name in runs),
            )
            for name, value in figures(count, turns):
                found[name].append(value)
    summary = [
        Ratio(name, geometric_mean(values), **TARGETS.get(name, {}))
        for name, values in found.items()
    ]
    Console(width=120).print(machine.describe(), table, ratios_table(summary))


if __name__ == "__main__":
    main()

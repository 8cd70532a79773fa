"""Times sigmoid, the norms and the convolution beside torch. docs/performance.md has the method."""

import argparse
import os
from collections import defaultdict
from statistics import geometric_mean

import torch
from rich import box
from rich.console import Console
from rich.table import Table

import machine
from diffusion_cases import convolutions, crossover, norms, sigmoids
from report import Ratio, ratios_table
from turns import take_turns

SUITES = {"sigmoid": sigmoids, "norms": norms, "conv": convolutions, "crossover": crossover}
TARGETS = {
    "sigmoid in cache: torch / ours": {"at_least": 1.8},
    "sigmoid in DRAM: ours / copy": {"at_most": 1.15},
    "LayerNorm + GELU, fp32: torch / ours": {"at_least": 2.5},
    "GroupNorm + SiLU, fp32: torch / ours": {"at_least": 2.0},
    "Winograd, fp32: torch / ours": {"at_least": 2.0},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SUITES, nargs="+", default=list(SUITES))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2][: os.cpu_count()])
    parser.add_argument("--rounds", type=int, default=9, help="turns that each contestant takes")
    options = parser.parse_args()
    if min(*options.threads, options.rounds) < 1:
        parser.error("counts must be positive")
    if "norms" in options.only:
        machine.need_vectorising_compiler()
    machine.keep_freed_memory()
    torch.manual_seed(0)
    table = Table(
        "work", "shape", "threads", "our us", "torch / ours", "torch's best", box=box.SIMPLE_HEAD
    )
    figures = defaultdict(list)
    for threads in options.threads:
        torch.set_num_threads(threads)  # which compiled code and packed weights are made for
        for case in (case for name in options.only for case in SUITES[name]()):
            turns = take_turns({"ours": case.ours} | case.peers | case.copies, options.rounds)
            ratio, best = min((turns.ratio(peer, "ours"), peer) for peer in case.peers)
            table.add_row(
                case.group,
                case.shape,
                str(threads),
                f"{turns.median('ours') * 1e6:,.1f}",
                f"{ratio:.2f}",
                best,
            )
            figures[f"{case.group}: torch / ours"].append(ratio)
            if case.copies:
                figures[f"{case.group}: ours / copy"].append(
                    max(turns.ratio("ours", copy) for copy in case.copies)
                )
    summary = [
        Ratio(name, geometric_mean(values), **TARGETS.get(name, {}))
        for name, values in figures.items()
    ]
    Console(width=120).print(machine.describe(), table, ratios_table(summary))


if __name__ == "__main__":
    main()

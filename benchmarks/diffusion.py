"""Times sigmoid, the norms and the convolution beside torch. docs/performance.md has the method."""

from collections import defaultdict
from statistics import geometric_mean

import torch
from rich import box
from rich.table import Table

import machine
import report
from diffusion_cases import convolutions, crossover, norms, sigmoids
from report import Figure, console
from turns import take_turns, timers

SUITES = {"sigmoid": sigmoids, "norms": norms, "conv": convolutions, "crossover": crossover}
AT_LEAST = {
    "Sigmoid in cache": 1.8,
    "LayerNorm + GELU, fp32": 2.5,
    "LayerNorm + GELU, fp32, rows with a mean of 30": 2.0,
    "GroupNorm + SiLU, fp32": 2.0,
    "Winograd, fp32": 2.0,
}


def main() -> None:
    parser = report.parser_for(__doc__, rounds=9)
    parser.add_argument("--only", choices=SUITES, nargs="+", default=list(SUITES))
    options = parser.parse_args()
    if "norms" in options.only:
        machine.need_vectorising_compiler()
    machine.keep_freed_memory()
    torch.manual_seed(0)
    table = Table(
        "work", "shape", "threads", "our us", "torch / ours", "torch's best", box=box.SIMPLE_HEAD
    )
    speed_ups, over_copies = defaultdict(list), []
    for threads in options.threads:
        torch.set_num_threads(threads)  # which compiled code and packed weights are made for
        for suite, case in ((name, case) for name in options.only for case in SUITES[name]()):
            turns = take_turns(
                timers({"ours": case.ours} | case.peers | case.copies), options.rounds
            )
            best = turns.fastest(case.peers)
            ratio = turns.ratio(best, "ours")
            table.add_row(
                case.group,
                case.shape,
                str(threads),
                f"{turns.median('ours') * 1e6:,.1f}",
                f"{ratio:.2f}",
                best,
            )
            speed_ups["crossover" if suite == "crossover" else "norms", case.group].append(ratio)
            if case.copies:
                over_copies.append(turns.ratio("ours", turns.fastest(case.copies)))
    figures = [
        Figure(name, f"{group}: times torch's speed", geometric_mean(ratios), AT_LEAST.get(group))
        for (name, group), ratios in speed_ups.items()
    ]
    if over_copies:
        row = "Sigmoid in DRAM: time over a copy's"
        figures.append(Figure("norms", row, geometric_mean(over_copies), at_most=1.15))
    console.print(table)
    report.finish(figures, parser, options)


if __name__ == "__main__":
    main()

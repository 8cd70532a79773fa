"""Times the tutorial's SwiGLU and softmax beside torch. docs/performance.md has the method."""

import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean

import torch
from rich import box
from rich.table import Table
from torch import Tensor
from torch.nn import functional

import latentops as lo
import machine
import report
import tutorial
from diffusion_cases import Case, checked, compiled
from report import Figure, console
from results import GRID
from turns import take_turns, timers

# A decode step, a batch and a prompt of an MLP; then a router, attention's scores and a vocabulary.
SWIGLU_SHAPES = [(1, 10944), (32, 10944), (1024, 10944)]
SOFTMAX_SHAPES = [(512, 64), (2364, 197), (2048, 4096), (8, 102400)]
TYPES = {"fp32": (torch.float32, 3e-7), "bf16": (torch.bfloat16, 3e-3)}
STEPS = ("Scalar", "Vectors", "Vectors on two threads")


def build(folder: Path) -> list[Figure]:
    """Load the tutorial's plug-ins, and return the profiler's figure at each of its steps."""

    def run(script: str) -> str:
        return subprocess.check_output(["bash", "-ec", script], cwd=folder, text=True)

    printed = "".join(tutorial.follow(folder, run))
    for name in ("swiglu", "softmax"):
        lo.load_plugin(folder / name / "build" / f"lib{name}.so")
    return [
        Figure("tutorial", f"{step}{GRID}{column}", value)
        for step, figures in zip(STEPS, tutorial.tuning_figures(printed), strict=True)
        for column, value in zip(("us", "% of the ceiling"), figures, strict=True)
    ]


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def cases() -> Iterator[Case]:
    work: list[tuple[str, Callable[..., Tensor], int, list[tuple[int, int]]]] = [
        ("SwiGLU", swiglu, 2, SWIGLU_SHAPES),
        ("Softmax", partial(torch.softmax, dim=-1), 1, SOFTMAX_SHAPES),
    ]
    for (name, formula, count, shapes), (short, (dtype, tolerance)) in product(work, TYPES.items()):
        for shape in shapes:
            inputs = [(2 * torch.randn(shape)).to(dtype) for _ in range(count)]
            eager = partial(formula, *inputs)
            case = Case(
                f"{name}, {short}",
                f"{shape[0]:,} x {shape[1]:,}",
                partial(getattr(lo.ops, name.lower()), *inputs),
                {"eager": eager, "compiled": compiled(eager)},
            )
            yield checked(case, formula(*(each.double() for each in inputs)), tolerance)


def main() -> None:
    parser = report.parser_for(__doc__, rounds=9)
    options = parser.parse_args()
    machine.need_vectorising_compiler()
    machine.keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        figures = build(Path(folder))
    torch.manual_seed(0)
    table = Table(
        "work", "shape", "threads", "our us", "eager / ours", "compiled / ours", box=box.SIMPLE_HEAD
    )
    speed_ups = defaultdict(list)
    for threads in options.threads:
        torch.set_num_threads(threads)
        for case in cases():
            turns = take_turns(timers({"ours": case.ours} | case.peers), options.rounds)
            ratios = [turns.ratio(peer, "ours") for peer in case.peers]
            ours = f"{turns.median('ours') * 1e6:,.1f}"
            table.add_row(case.group, case.shape, str(threads), ours, *(f"{r:.2f}" for r in ratios))
            speed_ups[case.group].append(min(ratios))
    console.print(table)
    for group, ratios in speed_ups.items():
        figures.append(
            Figure("plugins", f"{group}: times torch's speed", geometric_mean(ratios), 1)
        )
    least = min(min(ratios) for ratios in speed_ups.values())
    report.finish([*figures, Figure("plugins", "The worst single case", least)], parser, options)


if __name__ == "__main__":
    main()

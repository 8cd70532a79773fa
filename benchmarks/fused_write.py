"""Times the fused write beside the memory floor and torch. docs/performance.md has the method."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import geometric_mean

import torch
from rich import box
from rich.table import Table

import charts
import latentops as lo
import machine
import report
from native import Native
from report import Figure, console
from turns import Turns
from write_contestants import (
    Contestant,
    floors,
    from_cpp,
    from_python,
    from_torch,
    race,
    through_torch_ops,
)
from write_workload import Workload

SHOWN = ("floor", "bf16", "fp16", "int8", "fp8", "NZ", "compiled", "eager")


@dataclass
class Race:
    is_from_python: bool
    tokens: int
    shuffled: bool
    threads: int
    turns: Turns


def lower_isas() -> list[str]:
    """The levels for matrix units and for int8 change nothing in a write."""
    same = ("amx", "avx_vnni", "avx512_vnni", "neon_dot", "neon_i8mm")
    return [isa for isa in lo.info()["available_isas"] if isa not in same][:-1]


def write_contestants(native: Native, tokens: int, shuffled: bool) -> list[Contestant]:
    plain, nz = Workload(tokens, shuffled), Workload(tokens, shuffled, nz=True)
    return [
        *floors(native, "floor", plain),
        from_cpp(native, "bf16", plain),
        from_cpp(native, "fp16", Workload(tokens, shuffled, torch.float16)),
        from_cpp(native, "int8", Workload(tokens, shuffled, cache_dtype=torch.int8)),
        from_cpp(native, "fp8", Workload(tokens, shuffled, cache_dtype=torch.float8_e4m3fn)),
        from_cpp(native, "NZ", nz),
        *(floors(native, "NZ floor", nz) if shuffled else []),
        *(from_cpp(native, isa, plain, isa=isa) for isa in lower_isas()),
        from_cpp(native, "cached", plain, cached_stores=True),
        from_cpp(native, "bf16, read", plain, read_back=True),
        from_cpp(native, "cached, read", plain, cached_stores=True, read_back=True),
        *from_torch(plain),
    ]


def python_contestants(native: Native, tokens: int) -> list[Contestant]:
    work = Workload(tokens, True, torch.float16)
    ours = [from_cpp(native, "C++", work), from_python("Python", work)]
    return [
        *ours,
        from_python("NumPy", work, as_numpy=True),
        *through_torch_ops(work),
        *from_torch(work),
    ]


def races(native: Native, options: argparse.Namespace) -> Iterator[Race]:
    cases = [(False, *case) for case in product(options.tokens, (True, False))]
    cases += [(True, 64, True), (True, 1, True)]
    every = list(product(options.threads, cases))
    for number, (threads, (is_from_python, tokens, shuffled)) in enumerate(every, 1):
        console.print(f"[{number}/{len(every)}] tokens: {tokens}, threads: {threads}")
        torch.set_num_threads(threads)
        lo.set_num_threads(threads)
        if is_from_python:
            contestants = python_contestants(native, tokens)
        else:
            contestants = write_contestants(native, tokens, shuffled)
        yield Race(is_from_python, tokens, shuffled, threads, race(contestants, options.rounds))


def figures(all_races: list[Race]) -> Iterator[Figure]:
    writes = [each for each in all_races if not each.is_from_python]
    shuffled, in_order = ([r for r in writes if r.shuffled == kind] for kind in (True, False))
    decode, single = ([r for r in all_races if r.is_from_python and r.tokens == n] for n in (64, 1))

    def ratio(
        row: str, top: str, bottom: str, among: list[Race] = writes, at_most: float | None = None
    ) -> Figure:
        value = geometric_mean(each.turns.ratio(top, bottom) for each in among)
        return Figure("call" if among in (decode, single) else "write", row, value, at_most=at_most)

    yield ratio(
        "bf16: time over the floor's",
        "bf16",
        "floor",
        at_most=1.6 if lo.info()["isa"] == "avx2" else 1.15,
    )
    yield ratio("bf16: times `torch.compile`'s speed", "compiled", "bf16")
    yield ratio("bf16: times eager torch's speed", "eager", "bf16")
    for name in ("fp16", "int8", "fp8"):
        yield ratio(f"{name}: time over bf16's", name, "bf16")
    yield ratio("NZ, slots in order: time over ND's", "NZ", "bf16", in_order)
    yield ratio("NZ, slots shuffled: time over its own floor's", "NZ", "NZ floor", shuffled)
    for isa in reversed(lower_isas()):
        yield ratio(f"Capped at `{isa}`: time over the best level's", isa, "bf16")
    yield ratio("Without streaming stores: time over that with them", "cached", "bf16")
    yield ratio(
        "Without streaming stores, and then read: time over that with them",
        "cached, read",
        "bf16, read",
    )

    callers = {
        "C++": "C++",
        "NumPy": "Python, with NumPy arrays",
        "Python": "Python, with torch tensors",
        "torch.ops": "`torch.ops`",
    }
    for name, caller in callers.items():
        seconds = geometric_mean(each.turns.median(name) for each in single)
        yield Figure("call", f"One token from {caller}: µs", seconds * 1e6)
    yield ratio(
        "That `torch.ops` call: time over an empty operator's", "torch.ops", "empty", single, 1.5
    )
    yield ratio(
        "64 tokens from Python: times `torch.compile`'s speed", "compiled", "Python", decode
    )


def times_table(writes: list[Race]) -> Table:
    table = Table(title="Nanoseconds a token", box=box.SIMPLE_HEAD)
    for heading in ("tokens", "slots", "threads", *SHOWN):
        table.add_column(heading, justify="right")
    for each in writes:
        times = (f"{each.turns.median(name) * 1e9 / each.tokens:.0f}" for name in SHOWN)
        table.add_row(
            str(each.tokens), "shuffled" if each.shuffled else "in order", str(each.threads), *times
        )
    return table


@torch.no_grad()
def main() -> None:
    parser = report.parser_for(__doc__, rounds=9)
    parser.add_argument("--tokens", type=report.positive, nargs="+", default=[64, 4096, 65536])
    parser.add_argument("--chart", type=Path, default=machine.BUILD / "fused_write.svg")
    options = parser.parse_args()
    if max(options.tokens) > 65536:
        parser.error("tokens must be at most 65536")
    machine.need_vectorising_compiler()
    machine.keep_freed_memory()
    results = list(races(Native(machine.BUILD / "libnative.so"), options))
    writes = [each for each in results if not each.is_from_python]
    console.print(times_table(writes))
    report.finish(list(figures(results)), parser, options, free=["chart"])

    threads = max(options.threads)
    seconds = {
        each.tokens: {name: each.turns.median(name) for name in SHOWN}
        for each in writes
        if each.shuffled and each.threads == threads
    }
    caption = f"Nanoseconds a token: bf16, shuffled slots, threads: {threads}, {options.cpu}"
    charts.draw_writes(seconds, caption, options.chart)
    console.print(f"Wrote {options.chart}")


if __name__ == "__main__":
    main()

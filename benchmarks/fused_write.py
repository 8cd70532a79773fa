"""Times the fused write beside the memory floor and torch. docs/performance.md has the method."""

import argparse
import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from itertools import product
from pathlib import Path

import torch
from rich.console import Console

import latentops as lo
from contestants import Contestant, floors, from_cpp, from_python, from_torch, race
from machine import BUILD, describe, keep_freed_memory, need_vectorising_compiler
from native import Native
from report import Race, draw_chart, ratios, ratios_table, times_table
from workload import Workload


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
        *(from_cpp(native, isa, plain, isa=isa) for isa in lo.info()["available_isas"][:-1]),
        from_cpp(native, "cached", plain, cached_stores=True),
        from_cpp(native, "bf16, read", plain, read_back=True),
        from_cpp(native, "cached, read", plain, cached_stores=True, read_back=True),
        *from_torch(plain),
    ]


def python_contestants(native: Native, tokens: int) -> list[Contestant]:
    work = Workload(tokens, True, torch.float16)
    ours = [from_cpp(native, "C++", work), from_python("Python", work)]
    return [*ours, from_python("NumPy", work, as_numpy=True), *from_torch(work)]


def races(native: Native, options: argparse.Namespace, console: Console) -> Iterator[Race]:
    cases = [("write", *case) for case in product(options.tokens, (True, False))]
    cases += [("python", 64, True), ("python", 1, True)]
    every = list(product(options.threads, cases))
    for number, (threads, (kind, tokens, shuffled)) in enumerate(every, 1):
        console.print(f"[{number}/{len(every)}] {kind}, tokens: {tokens}, threads: {threads}")
        torch.set_num_threads(threads)
        lo.set_num_threads(threads)
        if kind == "write":
            contestants = write_contestants(native, tokens, shuffled)
        else:
            contestants = python_contestants(native, tokens)
        best = race(contestants, options.rounds)
        seconds = {name: result[0] for name, result in best.items()}
        variants = {name: result[1] for name, result in best.items() if result[1]}
        yield Race(kind, tokens, shuffled, threads, seconds, variants)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[64, 4096, 65536])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2][: os.cpu_count()])
    parser.add_argument("--rounds", type=int, default=9, help="turns that each contestant takes")
    parser.add_argument("--json", type=Path, default=BUILD / "fused_write.json")
    parser.add_argument("--chart", type=Path, default=BUILD / "fused_write.svg")
    options = parser.parse_args()
    if min(*options.tokens, *options.threads, options.rounds) < 1 or max(options.tokens) > 65536:
        parser.error("counts must be positive, and tokens at most 65536")
    vectors = need_vectorising_compiler()

    keep_freed_memory()
    console = Console(highlight=False, markup=False)
    machine = describe() | {"torch.compile isa": vectors}
    results = list(races(Native(BUILD / "libnative.so"), options, console))
    summary = ratios(results)

    console.print(", ".join(f"{name}: {value}" for name, value in machine.items()))
    console.print(times_table(results, "write"), times_table(results, "python"))
    console.print(ratios_table(summary))
    saved = {"machine": machine, "ratios": summary, "races": results}
    options.json.write_text(json.dumps(saved, indent=1, default=asdict) + "\n")
    draw_chart(results, machine["cpu"], options.chart)
    console.print(f"Wrote {options.json} and {options.chart}")


if __name__ == "__main__":
    main()

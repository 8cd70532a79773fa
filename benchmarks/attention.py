"""Times attention beside the CPU's peak and torch. docs/performance.md has the method."""

import argparse
import json
import os
import statistics
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Table

import latentops as lo
import machine
from attention_cases import Case, mla_decode, sparse_decode, tiled
from attention_costs import formats_table, long_context_table
from native import Native
from report import Ratio, ratios_table
from turns import seconds_of

FORMATS = ("bf16", "fp8_ds_mla", "int8_tiled")
# Heads, tokens, the widths of keys and values, whether it is causal, and the target share of peak.
TILED = {(8, 4096, 40, 40, False): 75, (12, 77, 64, 64, False): 60, (16, 4096, 192, 128, True): 75}
# Stable Diffusion's other shapes: heads, queries, width and keys.
DIFFUSION = (
    (8, 1024, 80, 1024),
    (8, 256, 160, 256),
    (1, 4096, 512, 4096),
    (8, 4096, 40, 77),
    (10, 1024, 64, 77),
    (8, 1024, 80, 77),
    (8, 256, 160, 77),
)


@dataclass
class Result:
    """Times are medians. Ratios are medians of each round's own, which cancels a drifting clock."""

    kind: str
    shape: str
    threads: int
    seconds: float
    peak_gflops: float
    percent_of_peak: float
    torch_variant: str
    torch_over_ours: float
    others_over_ours: dict[str, float]
    avx2_percent_of_peak: float | None
    error: float


def cases(only: str) -> Iterator[Case]:
    if only in ("all", "mla"):
        for heads, batch, length in product((16, 128), (1, 8), (4096, 16384)):
            is_largest = (heads, batch, length) == (16, 8, 16384)
            yield mla_decode(batch, length, heads, FORMATS if is_largest else FORMATS[:1])
    if only in ("all", "sparse"):
        yield sparse_decode(32768)
    if only in ("all", "tiled"):
        for dtype, shape in product((torch.float32, torch.bfloat16), TILED):
            yield tiled(*shape, dtype)
    if only in ("all", "diffusion"):
        for dtype, (heads, length, width, keys) in product(
            (torch.float32, torch.bfloat16), DIFFUSION
        ):
            yield tiled(heads, length, width, width, False, dtype, keys)


def with_isa(isa: str, run: Callable[[], object]) -> None:
    before = lo.info()["isa"]
    lo.set_max_isa(isa)
    run()
    lo.set_max_isa(before)


def race(case: Case, native: Native, rounds: int, slow: set[str]) -> Result:
    """`slow` gathers torch's variants that take over four times its best, and get no more turns."""
    isa, first = lo.info()["isa"], next(iter(case.ours))

    def checked(name: str) -> None:
        case.check(name, case.torch[name]())

    errors = {name: case.check(name, run()) for name, run in case.ours.items()}
    peers = {name: run for name, run in case.torch.items() if name not in slow}
    trial = {name: seconds_of(partial(checked, name)) for name in peers}
    trial = {name: min(trial[name], seconds_of(run)) for name, run in peers.items()}
    slow |= {name for name in trial if trial[name] > 4 * min(trial.values())}
    peers = {name: peers[name] for name in trial if trial[name] < 2 * min(trial.values())}

    peak_isas = {isa.removesuffix("_bf16")} | ({isa} if case.dtype == torch.bfloat16 else set())
    runs: dict[str, Callable[[], object]] = {**case.ours, **peers}
    if isa.startswith("avx512"):
        runs["avx2"] = partial(with_isa, "avx2", case.ours[first])
    calls = {name: max(1, int(0.03 / seconds_of(run))) for name, run in runs.items()}
    times: dict[str, list[float]] = {name: [] for name in runs}
    peaks, avx2_peaks = [], []
    for _ in range(rounds):
        peaks.append(max(map(native.peak, peak_isas)))
        avx2_peaks.append(native.peak("avx2") if "avx2" in runs else 0)
        for name, run in runs.items():
            times[name].append(seconds_of(run, calls[name]))

    def over_ours(name: str) -> float:
        return statistics.median(a / b for a, b in zip(times[name], times[first], strict=True))

    def percent(name: str, ceilings: list[float]) -> float:
        pairs = zip(times[name], ceilings, strict=True)
        return statistics.median(100 * case.operations / taken / peak for taken, peak in pairs)

    best = min(peers, key=over_ours)
    return Result(
        case.kind,
        case.shape,
        torch.get_num_threads(),
        statistics.median(times[first]),
        statistics.median(peaks) / 1e9,
        percent(first, peaks),
        best,
        over_ours(best),
        {name: over_ours(name) for name in case.ours if name != first},
        percent("avx2", avx2_peaks) if "avx2" in runs else None,
        max(errors.values()),
    )


def ratios(results: list[Result]) -> Iterator[Ratio]:
    def of(
        kind: str, percent: float | None, speed_up: float | None, shape: str = ""
    ) -> Iterator[Ratio]:
        among = [r for r in results if r.kind == kind and r.shape.startswith(shape)]
        figures = (
            ("% of peak", [r.percent_of_peak for r in among], percent),
            ("% of AVX2's peak", [r.avx2_percent_of_peak or 0 for r in among], None),
            ("torch / ours", [r.torch_over_ours for r in among], speed_up),
        )
        for name, values, target in figures:
            if values and all(values):
                label = f"{kind}{', ' * bool(shape)}{shape}: {name}"
                yield Ratio(label, statistics.geometric_mean(values), at_least=target)

    yield from of("MLA, 16 heads", 65, 2.5)
    yield from of("MLA, 128 heads", 85, 1.45)
    for name in FORMATS[1:]:
        if values := [r.others_over_ours[name] for r in results if r.others_over_ours]:
            yield Ratio(f"MLA: {name} / bf16", statistics.geometric_mean(values), at_most=1)
    yield from of("indexer + sparse", None, 3)
    for (heads, length, *_), percent in TILED.items():
        yield from of("tiled, fp32", percent, None, f"{heads} x {length:,}")
    yield from of("tiled, fp32", None, 2.5)
    yield from of("tiled, bf16", None, 2.5)
    yield from of("diffusion, fp32", None, None)
    yield from of("diffusion, bf16", None, None)


def results_table(results: list[Result]) -> Table:
    table = Table("work", "shape", box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for heading in ("threads", "ms", "peak", "% peak", "torch / ours"):
        table.add_column(heading, justify="right")
    for r in results:
        figures = (f"{r.seconds * 1e3:.2f}", f"{r.peak_gflops:.0f}", f"{r.percent_of_peak:.0f}")
        table.add_row(r.kind, r.shape, str(r.threads), *figures, f"{r.torch_over_ours:.2f}")
    table.caption = "The peak is in GFLOP/s. The JSON names torch's fastest formulations."
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", choices=["all", "mla", "sparse", "tiled", "diffusion", "costs"], default="all"
    )
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2][: os.cpu_count()])
    parser.add_argument("--rounds", type=int, default=7, help="turns that each contestant takes")
    parser.add_argument("--json", type=Path, default=machine.BUILD / "attention.json")
    options = parser.parse_args()
    if min(*options.threads, options.rounds) < 1:
        parser.error("counts must be positive")
    if lo.info()["isa"] == "portable":
        parser.exit(1, "The portable code has no one instruction whose peak could be measured.\n")

    machine.keep_freed_memory()
    torch.manual_seed(0)
    console, native = Console(highlight=False, markup=False), Native(machine.BUILD / "libnative.so")
    results: list[Result] = []
    for case in cases(options.only):
        console.print(f"{case.kind}: {case.shape}")
        slow: set[str] = set()
        for threads in options.threads:
            torch.set_num_threads(threads)
            results.append(race(case, native, options.rounds, slow))
    summary = list(ratios(results))

    console.print(", ".join(f"{name}: {value}" for name, value in machine.describe().items()))
    if results:
        console.print(results_table(results), ratios_table(summary))
        saved = {"machine": machine.describe(), "ratios": summary, "results": results}
        options.json.write_text(json.dumps(saved, indent=1, default=asdict) + "\n")
        console.print(f"Wrote {options.json}")
    if options.only in ("all", "costs"):
        torch.set_num_threads(max(options.threads))
        console.print(long_context_table(native), formats_table())


if __name__ == "__main__":
    main()

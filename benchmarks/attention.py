"""Times attention beside the CPU's ceilings and torch. docs/performance.md has the method."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from statistics import geometric_mean, median

import torch
from rich import box
from rich.table import Table

import ceilings
import latentops as lo
import machine
import report
from attention_cases import Case, grouped_decode, mla_decode, sparse_decode, tiled
from attention_costs import formats_table, long_contexts
from native import Native
from report import Figure, console
from turns import Run, Turns, seconds_of, take_turns, timers

FORMATS = ("bf16", "fp8_ds_mla", "int8_tiled")
# Heads, tokens, the widths of keys and values, and whether it is causal.
TILED = ((8, 4096, 40, 40, False), (12, 77, 64, 64, False), (16, 4096, 192, 128, True))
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
    kind: str
    shape: str
    threads: int
    operations: int
    bytes_read: int
    turns: Turns  # with "ours", "torch", "peak" and "bandwidth" among its contestants
    torch_variant: str

    def percent_of_peak(self, name: str = "ours", peak: str = "peak") -> float:
        return 100 * self.operations * self.turns.ratio(peak, name)

    def percent_of_roofline(self) -> float:
        times = self.turns.times
        return median(
            100 * max(self.operations * operation, self.bytes_read * byte) / taken
            for taken, operation, byte in zip(
                times["ours"], times["peak"], times["bandwidth"], strict=True
            )
        )

    def speed_up(self) -> float:
        return self.turns.ratio("torch", "ours")


def cases(only: str) -> Iterator[Case]:
    if only in ("all", "mla"):
        for heads, batch, length in product((16, 128), (1, 8), (4096, 16384)):
            is_largest = (heads, batch, length) == (16, 8, 16384)
            yield mla_decode(batch, length, heads, FORMATS if is_largest else FORMATS[:1])
    if only in ("all", "grouped"):
        for heads_first, key_heads, length in product((True, False), (8, 32), (4096, 16384)):
            yield grouped_decode(length, key_heads, heads_first)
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


def with_isa(isa: str, run: Run) -> None:
    before = lo.info()["isa"]
    lo.set_max_isa(isa)
    run()
    lo.set_max_isa(before)


def close_peers(case: Case, slow: set[str]) -> dict[str, Run]:
    """Check torch's variants, and return those within twice the time of its best.

    `slow` gathers those that take over four times as long, and are not tried again.
    """

    def checked(name: str) -> None:
        case.check(name, case.torch[name]())

    peers = {name: run for name, run in case.torch.items() if name not in slow}
    trial = {name: seconds_of(partial(checked, name)) for name in peers}
    trial = {name: min(trial[name], seconds_of(run)) for name, run in peers.items()}
    slow |= {name for name in trial if trial[name] > 4 * min(trial.values())}
    return {name: peers[name] for name in trial if trial[name] < 2 * min(trial.values())}


def race(case: Case, native: Native, rounds: int, slow: set[str]) -> Result:
    isa = lo.info()["isa"]
    in_fp32 = ceilings.FP32_OF.get(isa, isa)
    for name, run in case.ours.items():
        case.check(name, run())
    (_, first), *others = case.ours.items()
    peers = close_peers(case, slow)
    contestants = timers({"ours": first, **dict(others), **peers})
    contestants["peak"] = ceilings.peak(
        native, *{in_fp32, isa if case.dtype == torch.bfloat16 else in_fp32}
    )
    contestants["bandwidth"] = ceilings.bandwidth(native)
    if in_fp32 == "avx512":
        contestants |= timers({"avx2": partial(with_isa, "avx2", first)})
        contestants["avx2's peak"] = ceilings.peak(native, "avx2")
    turns = take_turns(contestants, rounds, 0.03)
    best = turns.keep_fastest(peers, "torch")
    return Result(
        case.kind,
        case.shape,
        torch.get_num_threads(),
        case.operations,
        case.bytes_read,
        turns,
        best,
    )


def figures(results: list[Result]) -> Iterator[Figure]:
    has_amx = lo.info()["isa"] == "amx"
    beside_amx = 1.5 if has_amx else None

    def of(kind: str, shape: str = "", **targets: float | None) -> Iterator[Figure]:
        """Yield those of the figures peak, roofline and torch that `targets` names."""
        among = [r for r in results if r.kind == kind and r.shape.startswith(shape)]
        measures = {
            "peak": ("% of the peak", Result.percent_of_peak),
            "roofline": ("% of the roofline", Result.percent_of_roofline),
            "torch": ("times torch's speed", Result.speed_up),
        }
        label = f"{kind}, {shape}" if shape else kind
        for name, target in targets.items() if among else ():
            words, measure = measures[name]
            yield Figure(
                "attention", f"{label}: {words}", geometric_mean(map(measure, among)), target
            )
        if "peak" in targets and among and "avx2" in among[0].turns.times:
            capped = geometric_mean(r.percent_of_peak("avx2", "avx2's peak") for r in among)
            yield Figure("attention", f"{label}, capped at `avx2`: % of its peak", capped)

    for threads in dict.fromkeys(r.threads for r in results):
        among = [r for r in results if r.threads == threads]
        for row, name in (
            ("The highest peak, GFLOP/s", "peak"),
            ("Read bandwidth, GB/s", "bandwidth"),
        ):
            seconds = min(r.turns.median(name) for r in among)
            yield Figure(
                "ceilings", f"{row}, on {threads} thread{'s' * (threads > 1)}", 1e-9 / seconds
            )
    yield from of("MLA decode, 16 heads", peak=None if has_amx else 65, torch=beside_amx)
    if has_amx:
        yield from of("MLA decode, 16 heads", roofline=70)
    for name in FORMATS[1:]:
        if ratios := [r.turns.ratio(name, "ours") for r in results if name in r.turns.times]:
            yield Figure(
                "attention",
                f"MLA decode, 16 heads, `{name}`: time over `bf16`'s",
                geometric_mean(ratios),
            )
    yield from of("MLA decode, 128 heads", peak=None if has_amx else 80, torch=beside_amx)
    for order in ("heads first", "tokens first"):
        yield from of(f"Grouped-query decode, {order}", roofline=70, torch=1)
    yield from of("Indexer, then sparse attention", peak=None, torch=None)
    yield from of("Tiled, fp32", "8 x 4,096 x 40", peak=75)
    yield from of("Tiled, fp32", peak=None, torch=None)
    yield from of("Tiled, bf16", peak=None, torch=beside_amx)
    for dtype in ("fp32", "bf16"):
        yield from of(f"Stable Diffusion's shapes, {dtype}", peak=None, torch=None)


def results_table(results: list[Result]) -> Table:
    table = Table("work", "shape", box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for heading in ("threads", "ms", "% peak", "% roofline", "torch / ours", "torch's best"):
        table.add_column(heading, justify="right")
    for r in results:
        shares = f"{r.percent_of_peak():.0f}", f"{r.percent_of_roofline():.0f}"
        cells = f"{r.turns.median('ours') * 1e3:.2f}", *shares, f"{r.speed_up():.2f}"
        table.add_row(r.kind, r.shape, str(r.threads), *cells, r.torch_variant)
    return table


def main() -> None:
    parser = report.parser_for(__doc__, rounds=7)
    parts = ["all", "mla", "grouped", "sparse", "tiled", "diffusion", "costs"]
    parser.add_argument("--only", choices=parts, default="all")
    options = parser.parse_args()
    if lo.info()["isa"] == "portable":
        parser.exit(1, "The portable code has no one instruction whose peak could be measured.\n")

    machine.keep_freed_memory()
    torch.manual_seed(0)
    native = Native(machine.BUILD / "libnative.so")
    results: list[Result] = []
    for case in cases(options.only):
        console.print(f"{case.kind}: {case.shape}")
        slow: set[str] = set()
        for threads in options.threads:
            torch.set_num_threads(threads)
            results.append(race(case, native, options.rounds, slow))
    found = list(figures(results))
    if results:
        console.print(results_table(results))
    if options.only in ("all", "costs"):
        torch.set_num_threads(max(options.threads))
        found += long_contexts(native, options.rounds)
        console.print(formats_table())
    report.finish(found, parser, options)


if __name__ == "__main__":
    main()

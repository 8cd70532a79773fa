"""Times linear and moe beside the CPU's ceilings, torch and ik_llama.cpp.

docs/performance.md has the method.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch
from rich import box
from rich.table import Table
from torch.nn import functional

import ceilings
import latentops as lo
import machine
import report
from ggml_peer import Ggml
from native import Native
from report import Figure, console
from results import GRID
from turns import Run, Timer, Turns, seconds_of, take_turns, timers
from weight_sources import FORMATS, GGUF, INTEGERS, random_source

ROWS = (2048, 4096, 10944)
WIDTH, HIDDEN, EXPERTS, TOP_K = 2048, 1408, 64, 6  # DeepSeek-V2-Lite's
# A pass over a weight's copies reads this much, or with 512 tokens does about this many operations.
PASS_BYTES, PASS_OPERATIONS = 2**29, 2**35
IN_GGML = (*GGUF, "fp32", "fp16", "bf16")


@dataclass
class Case:
    """Each contestant makes one pass over its own copies of the weights."""

    work: str
    format: str
    tokens: int
    shape: str
    operations: int  # of one product
    bytes_read: int
    passes: Mapping[str, tuple[Callable[[], Any], int]]  # the pass, and its number of products
    expected: torch.Tensor  # of the first product, which each pass returns


def copies_of(weight_bytes: int, operations: int) -> int:
    return max(2, min(PASS_BYTES // weight_bytes, PASS_OPERATIONS // operations))


def first_of(calls: list[Callable[[], Any]]) -> tuple[Callable[[], Any], int]:
    def run() -> Any:
        first = calls[0]()
        for call in calls[1:]:
            call()
        return first

    return run, len(calls)


def random_x(format: str, tokens: int) -> torch.Tensor:
    """A model that is published in bf16 or fp8 runs in bf16."""
    is_narrow = format in ("bf16", "fp8_block")
    return torch.randn(tokens, WIDTH).to(torch.bfloat16 if is_narrow else torch.float32)


def linear_case(format: str, tokens: int, rows: int, ggml: Path | None) -> Case:
    source, x = random_source(format, rows, WIDTH), random_x(format, tokens)
    operations = 2 * tokens * rows * WIDTH
    weights = [source.pack() for _ in range(copies_of(source.nbytes, operations))]
    values = torch.from_numpy(weights[0].unpack())
    out = x.new_empty(tokens, rows)
    passes = {"ours": first_of([partial(lo.linear, x, weight, out=out) for weight in weights])}
    for dtype in (torch.bfloat16, torch.float32) if format != "fp32" else (torch.float32,):
        count = copies_of(values.numel() * dtype.itemsize, operations)
        plain = [values.to(dtype, copy=True) for _ in range(count)]
        calls: list[Callable[[], Any]] = [partial(functional.linear, x.to(dtype), w) for w in plain]
        passes[f"torch {dtype}"] = first_of(calls)
    if ggml is not None and format in IN_GGML:
        peer = Ggml(ggml, len(weights) * (source.nbytes + 4 * out.numel()))
        passes["ik"] = peer.linear(x, format, source.values, len(weights)), len(weights)
    expected = x.float() @ values.T
    return Case("linear", format, tokens, f"{rows}", operations, source.nbytes, passes, expected)


def moe_case(format: str, tokens: int, ggml: Path | None) -> Case:
    """Its peer "linear" does the same operations on the same bytes: each active expert's share."""
    shapes = (2 * HIDDEN, WIDTH), (WIDTH, HIDDEN)
    sources = [random_source(format, *shape, EXPERTS) for shape in shapes]
    gate_up, down = (source.pack() for source in sources)
    x, shares = random_x(format, tokens), torch.rand(tokens, TOP_K)
    if tokens == 1:  # Calls take turns through the experts, so that none is in a cache.
        all_ids = list(torch.randperm(EXPERTS)[: EXPERTS // TOP_K * TOP_K].view(-1, 1, TOP_K))
    else:
        all_ids = [torch.rand(tokens, EXPERTS).topk(TOP_K).indices]
    passes = {"ours": first_of([partial(lo.moe, x, gate_up, down, ids, shares) for ids in all_ids])}

    active = min(tokens * TOP_K, EXPERTS)
    same = random_source(format, 3 * HIDDEN, WIDTH)
    same.values = same.values[None].repeat(active, 0).reshape(-1, same.values.shape[1])
    few = x[: tokens * TOP_K // active]
    out = x.new_empty(len(few), len(same.values))
    passes["linear"] = first_of([partial(lo.linear, few, same.pack(), out=out) for _ in all_ids])
    if ggml is not None:
        peer = Ggml(ggml, sum(source.nbytes for source in sources))
        routes = [(ids, shares) for ids in all_ids]
        passes["ik"] = peer.moe(x, format, [each.values for each in sources], routes), len(routes)

    first, second = (
        torch.from_numpy(random_source(format, *shape).pack().unpack()) for shape in shapes
    )
    gate, up = (x.float() @ first.T).chunk(2, -1)
    expected = (functional.silu(gate) * up) @ second.T * shares.sum(1, keepdim=True)
    operations = 6 * tokens * TOP_K * HIDDEN * WIDTH
    return Case("moe", format, tokens, "V2-Lite", operations, same.nbytes, passes, expected)


def peak_of(native: Native, format: str) -> Timer:
    """The best that the vector units can do in the type that is multiplied."""
    isa = lo.info()["isa"]
    if format in INTEGERS:
        return ceilings.peak(native, f"{ceilings.INT8_OF.get(isa, isa)} int8")
    plain = ceilings.FP32_OF.get(isa, isa)
    return ceilings.peak(native, plain, isa if random_x(format, 0).itemsize == 2 else plain)


def measure(case: Case, native: Native, rounds: int) -> Turns:
    """Return the seconds of one product."""

    def timer(run: Callable[[], Any], products: int) -> Timer:
        return lambda calls: seconds_of(run, calls) / products

    for name, (run, _) in case.passes.items():
        error = 0 if name == "linear" else (run() - case.expected).norm() / case.expected.norm()
        if not error < 3e-2:
            raise SystemExit(
                f"{name} is off by {error:.2g} on {case.format} with {case.tokens} tokens"
            )
    contestants = {name: timer(*each) for name, each in case.passes.items()}
    contestants["peak"] = peak_of(native, case.format)
    contestants["bandwidth"] = ceilings.bandwidth(native, has_huge_pages=True)
    return take_turns(contestants, rounds, 0)


def shares_of(case: Case, turns: Turns) -> dict[str, float]:
    """Return our share of the roofline in percent, and our speed over each peer's."""
    times = turns.times
    rounds = zip(times["ours"], times["peak"], times["bandwidth"], strict=True)
    shares = {
        "roofline": median(
            100 * max(case.operations * p, case.bytes_read * b) / t for t, p, b in rounds
        )
    }
    if torches := [name for name in times if name.startswith("torch")]:
        turns.keep_fastest(torches, "torch")
    return shares | {
        peer: turns.ratio(peer, "ours") for peer in ("torch", "ik", "linear") if peer in times
    }


def target_of(format: str, tokens: int) -> float | None:
    if tokens == 1:
        return 70 if format == "fp8_block" else 85
    if tokens < 512:
        return 65
    return None if lo.info()["isa"] == "amx" else 55 if format in INTEGERS else 80


def tokens_text(tokens: int) -> str:
    return f"{tokens} token" + "s" * (tokens > 1)


def figures_of(shares: Mapping[tuple[str, str, int, str], list[float]]) -> Iterator[Figure]:
    names = {"roofline": "% of the roofline", "ik": "times ik_llama.cpp"}
    for (work, format, tokens, against), values in shares.items():
        target: float | None = 0.85 if against == "linear" else None
        if (work, against) == ("linear", "roofline"):
            target = target_of(format, tokens)
        elif (lo.info()["isa"], against, tokens) == ("amx", "torch", 512):
            target = 1
        what, count = names.get(against, f"times {against}"), tokens_text(tokens)
        if work == "moe":
            table, row = "moe", f"`{format}`, {count}{GRID}{what}"
        else:
            table, row = f"linear-{against}", f"`{format}`{GRID}{count}: {what}"
        yield Figure(table, row, geometric_mean(values), target)


def packing(formats: list[str], rounds: int) -> Iterator[Figure]:
    """Into fresh memory, on one thread."""
    lo.set_num_threads(1)
    floats = random_source("bf16", ROWS[-1], WIDTH).values
    for format in formats:
        source = random_source(format, ROWS[-1], WIDTH)
        runs: dict[str, tuple[Run, int]] = {"repacking": (source.pack, source.nbytes)}
        if format in ("q8_0", "q4_0"):
            runs["rounding bf16"] = partial(lo.PackedWeight.pack, floats, format), floats.nbytes
        turns = take_turns(timers({name: run for name, (run, _) in runs.items()}), rounds, 0)
        for name, (_, size) in runs.items():
            rate = size / turns.median(name) / 1e9
            yield Figure("packing", f"`{format}`{GRID}{name}: GB/s of source", rate, 1)


def main() -> None:
    parser = report.parser_for(__doc__, rounds=5)
    suites = ["linear", "moe", "packing"]
    parser.add_argument("--only", choices=suites, nargs="+", default=suites)
    parser.add_argument("--formats", choices=FORMATS, nargs="+", default=list(FORMATS))
    parser.add_argument("--tokens", type=report.positive, nargs="+", default=[1, 4, 16, 512])
    parser.add_argument("--ggml", type=Path, help="libggml.so, from a build of ik_llama.cpp")
    options = parser.parse_args()
    machine.keep_freed_memory()
    torch.manual_seed(0)
    native = Native(machine.BUILD / "libnative.so")

    makers: list[Callable[[], Case]] = []
    if "linear" in options.only:
        makers += [
            partial(linear_case, format, tokens, rows, options.ggml)
            for format, tokens, rows in product(options.formats, options.tokens, ROWS)
        ]
    if "moe" in options.only:
        formats = [format for format in ("bf16", "q8_0", "q4_0") if format in options.formats]
        counts = [tokens for tokens in options.tokens if tokens in (1, 512)]
        makers += [
            partial(moe_case, format, tokens, options.ggml)
            for format, tokens in product(formats, counts)
        ]
    columns = (
        "work",
        "format",
        "tokens",
        "rows",
        "threads",
        "our us",
        "GB/s",
        "Gop/s",
        "% of roofline",
    )
    table = Table(*columns, "torch / ours", "ik / ours", "linear / ours", box=box.SIMPLE_HEAD)
    shares, figures = defaultdict(list), []
    for make, threads in product(makers, options.threads):
        torch.set_num_threads(threads)
        case = make()
        turns = measure(case, native, options.rounds)
        found, seconds = shares_of(case, turns), turns.median("ours")
        for against, value in found.items():
            shares[case.work, case.format, case.tokens, against].append(value)
        rates = seconds * 1e6, case.bytes_read / seconds / 1e9, case.operations / seconds / 1e9
        cells = [f"{value:,.0f}" for value in (*rates, found["roofline"])]
        cells += [
            f"{found[peer]:.2f}" if peer in found else "" for peer in ("torch", "ik", "linear")
        ]
        table.add_row(case.work, case.format, str(case.tokens), case.shape, str(threads), *cells)
        if (case.shape, threads) == (str(ROWS[1]), options.threads[-1]):
            row = f"`{case.format}`{GRID}{tokens_text(case.tokens)}: microseconds"
            figures.append(Figure("formats", row, seconds * 1e6))
    figures += figures_of(shares)
    if "packing" in options.only:
        figures += packing(options.formats, options.rounds)
    console.print(table)
    report.finish(figures, parser, options, free=["ggml"])


if __name__ == "__main__":
    main()

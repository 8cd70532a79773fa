"""Times patched transformers models beside stock ones. docs/performance.md has the method."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from rich import box
from rich.table import Table

import charts
import machine
import model_cases as cases
import report
from model_cases import Runner
from report import Figure, console
from turns import Run, Timer, Turns, take_turns

DECODE_TARGETS = {4096: 11, 16384: 30}
PROMPTS = (32, 512, 4096)
SPARSE_PROMPT = 3072
CONTEXTS = (256, 1024, 4096, 16384)
CHUNK = 256
TYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass
class Result:
    model: str
    dtype: str
    context: int
    tokens: int
    threads: int
    turns: Turns

    def speed_up(self, peer: str) -> float:
        return self.turns.ratio(peer, "latentops")


def time_to(last: Any, model: Any, run: Run) -> tuple[float, torch.Tensor]:
    """Return the time from the call of a model's decoder to the end of `last`, and its result."""
    seen: list[Any] = []
    with (
        model.model.register_forward_pre_hook(lambda *_: seen.append(time.perf_counter())),
        last.register_forward_hook(lambda _, __, out: seen.extend([time.perf_counter(), out[0]])),
    ):
        run()
    return seen[1] - seen[0], seen[2].float()


def timed(runner: Runner, ids: torch.Tensor, whole: bool) -> tuple[float, torch.Tensor]:
    """Run the model, and return the time and result up to its logits or its first attention."""
    last = runner.model if whole else runner.model.model.layers[0].self_attn
    return time_to(last, runner.model, lambda: runner(ids))


def race(name: str, runners: dict[str, Runner], tokens: int, rounds: int) -> Result:
    """One call each in turn, so that each finds the CPU's caches as cold as a deep model would."""
    model, context = runners["stock"].model, runners["stock"].cache.get_seq_length()
    ids, whole = torch.randint(256, (1, tokens)), len(model.model.layers) > 1
    for runner in runners.values():
        runner(ids[:, :1])
    outputs: dict[str, torch.Tensor] = {}

    def timer(each: str) -> Timer:
        def one_checked_call(calls: int) -> float:
            seconds, outputs[each] = timed(runners[each], ids, whole)
            error = (outputs[each] - outputs["stock"]).norm() / outputs["stock"].norm()
            if not error < (1e-3 if model.dtype == torch.float32 else 0.02 * (1 + 2 * whole)):
                raise SystemExit(f"{name}: {each} is {error:.2g} from the stock model")
            return seconds

        return one_checked_call

    turns = take_turns({each: timer(each) for each in runners}, rounds, turn_seconds=0)
    if variants := [each for each in runners if each.startswith("absorbed")]:
        turns.keep_fastest(variants, "absorbed torch")
    dtype = next(each for each in TYPES if TYPES[each] == model.dtype)
    return Result(name, dtype, context, tokens, torch.get_num_threads(), turns)


def two_ways(model: Any, context: int) -> dict[str, Runner]:
    return {"stock": cases.stock(model, context), "latentops": cases.patched(model, context)}


def absorbed_ways(model: Any, context: int) -> dict[str, Runner]:
    return {
        f"absorbed, {dtype}, {keys_first}": cases.absorbed(model, context, dtype, keys_first)
        for dtype, keys_first in product({torch.float32, model.dtype}, (False, True))
    }


def layer_decode(rounds: int, counts: list[int]) -> Iterator[Result]:
    for dtype, context in product(TYPES.values(), DECODE_TARGETS):
        model = cases.random_model("V2-Lite", dtype)
        runners = two_ways(model, context) | absorbed_ways(model, context)
        for threads in counts:
            torch.set_num_threads(threads)
            yield race("V2-Lite", runners, 1, rounds)


def layer_prefill(rounds: int) -> Iterator[Result]:
    for dtype, tokens in product(TYPES.values(), PROMPTS):
        runners = two_ways(cases.random_model("V2-Lite", dtype), 0)
        yield race("V2-Lite", runners, tokens, max(min(rounds, 3), rounds * 256 // tokens))
    runners = two_ways(cases.random_model("sparse", cases.fastest_type()), 0)
    yield race("sparse", runners, SPARSE_PROMPT, min(rounds, 3))
    prompt = torch.randint(256, (1, SPARSE_PROMPT))
    for runner in runners.values():
        runner.model(prompt, None, None, runner.cache)
    yield race("sparse", runners, 1, rounds)


def whole_model(model: Any, rounds: int) -> Iterator[Result]:
    yield race("Youtu", two_ways(model, 0), 2 * CHUNK, min(rounds, 3))
    for context in CONTEXTS:
        runners = two_ways(model, context)
        yield race("Youtu", runners, CHUNK, 1 if context > 1024 else min(rounds, 3))
        yield race("Youtu", runners | absorbed_ways(model, context), 1, min(rounds, 3))


def bytes_a_token(model: Any) -> dict[str, int]:
    layers = cases.stock_cache(model, 1).layers
    sizes = {"stock": sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)}
    for format in ("fp32", "bf16", "int8_tiled"):
        runner = cases.patched(model, 64, format)
        runner(torch.zeros(1, 1, dtype=torch.long))
        sizes[format] = runner.cache.nbytes // 64
    return sizes


def figures(results: list[Result]) -> Iterator[Figure]:
    decodes = [r for r in results if (r.model, r.tokens) == ("V2-Lite", 1)]
    for dtype, context in dict.fromkeys((r.dtype, r.context) for r in decodes):
        among = [r for r in decodes if (r.dtype, r.context) == (dtype, context)]
        label = f"A layer's step, {dtype}, after {context:,} tokens"
        yield Figure("decode", f"{label}: ms", among[-1].turns.median("latentops") * 1e3)
        for peer, target in (("stock", DECODE_TARGETS[context]), ("absorbed torch", 1)):
            mean = geometric_mean(r.speed_up(peer) for r in among)
            yield Figure("decode", f"{label}: times {peer}'s speed", mean, target)
    names = {"V2-Lite": "A layer", "sparse": "A sparse layer", "Youtu": "The whole model"}
    for r in results:
        label = f"{names[r.model]}, {r.dtype}"
        if r.context == 0:
            row = f"{label}, {r.tokens:,} tokens: times stock's speed"
            yield Figure("prefill", row, r.speed_up("stock"), 1)
        elif r.tokens == 1 and r.model != "V2-Lite" and r.context in (SPARSE_PROMPT, CONTEXTS[-1]):
            for peer in (peer for peer in ("stock", "absorbed torch") if peer in r.turns.times):
                step = f"{names[r.model]}'s step, {r.dtype}, after {r.context:,} tokens"
                yield Figure("decode", f"{step}: times {peer}'s speed", r.speed_up(peer))


def results_table(results: list[Result]) -> Table:
    table = Table("model", "type", title="Milliseconds a call", box=box.SIMPLE_HEAD)
    for heading in ("context", "tokens", "threads", *charts.MODELS):
        table.add_column(heading, justify="right")
    for r in results:
        times = (
            f"{r.turns.median(each) * 1e3:,.1f}" if each in r.turns.times else ""
            for each in charts.MODELS
        )
        table.add_row(r.model, r.dtype, f"{r.context:,}", f"{r.tokens:,}", str(r.threads), *times)
    return table


def draw_chart(results: list[Result], model: Any, cpu: str, path: Path) -> None:
    rates = {
        title: {
            r.context: {name: tokens / r.turns.median(name) for name in r.turns.times}
            for r in results
            if (r.model, r.tokens) == ("Youtu", tokens)
        }
        for title, tokens in (("Decode", 1), (f"Prefill of {CHUNK} more", CHUNK))
    }
    caption = (
        f"Youtu-LLM-2B's sizes, {len(model.model.layers)} layers of random {results[-1].dtype}"
        f" weights, threads: {results[-1].threads}, {cpu}"
    )
    charts.draw_models(rates, bytes_a_token(model), caption, path)
    console.print(f"Wrote {path}")


@torch.no_grad()
def main() -> None:
    parser = report.parser_for(__doc__, rounds=9)
    parser.add_argument("--only", choices=["all", "decode", "prefill", "whole"], default="all")
    parser.add_argument("--layers", type=int, default=32, help="of the whole model; 32 take 22 GB")
    parser.add_argument("--chart", type=Path, default=machine.BUILD / "models.svg")
    options = parser.parse_args()
    if options.layers < 2:
        parser.error("the layers must be at least 2")
    machine.keep_freed_memory()
    results = []

    def gather(races: Iterator[Result]) -> None:
        for r in races:
            console.print(f"{r.model}, {r.dtype}: {r.tokens:,} after {r.context:,}")
            results.append(r)

    if options.only in ("all", "decode"):
        gather(layer_decode(options.rounds, sorted(options.threads)))
    torch.set_num_threads(max(options.threads))
    if options.only in ("all", "prefill"):
        gather(layer_prefill(options.rounds))
    if options.only in ("all", "whole"):
        model = cases.random_model("Youtu", cases.fastest_type(), num_hidden_layers=options.layers)
        gather(whole_model(model, options.rounds))
        draw_chart(results, model, options.cpu, options.chart)
    console.print(results_table(results))
    report.finish(list(figures(results)), parser, options, free=["chart"])


if __name__ == "__main__":
    main()

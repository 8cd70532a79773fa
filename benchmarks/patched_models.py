"""Times patched transformers models beside stock ones. docs/performance.md has the method."""

import argparse
import json
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table

import machine
import model_cases as cases
from model_cases import Runner
from report import Ratio, ratios_table, save_chart

DECODE_TARGETS = {4096: 11, 16384: 30}
PROMPTS = (32, 512, 4096)
SPARSE_PROMPT = 3072
CONTEXTS = (256, 1024, 4096, 16384)
CHUNK = 256
TYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
COLOURS = {"stock": "#b3452c", "absorbed torch": "#d9822b", "latentops": "#1a7f5a"}


@dataclass
class Result:
    model: str
    dtype: str
    context: int
    tokens: int
    threads: int
    seconds: dict[str, float]  # medians
    over_ours: dict[str, float]  # medians of each round's own ratio


def timed(runner: Runner, ids: torch.Tensor, whole: bool) -> tuple[float, torch.Tensor]:
    """Run the model, and return the time and result up to its logits or its first attention."""
    seen: list[Any] = []
    last = runner.model if whole else runner.model.model.layers[0].self_attn
    with (
        runner.model.model.register_forward_pre_hook(lambda *_: seen.append(time.perf_counter())),
        last.register_forward_hook(lambda _, __, out: seen.extend([time.perf_counter(), out[0]])),
    ):
        runner(ids)
    return seen[1] - seen[0], seen[2].float()


def race(name: str, runners: dict[str, Runner], tokens: int, rounds: int) -> Result:
    """One call each in turn, so that each finds the CPU's caches as cold as a deep model would."""
    model, context = runners["stock"].model, runners["stock"].cache.get_seq_length()
    ids, whole = torch.randint(256, (1, tokens)), len(model.model.layers) > 1
    for runner in runners.values():
        runner(ids[:, :1])
    times: dict[str, list[float]] = {each: [] for each in runners}
    for _ in range(rounds):
        outputs = {}
        for each, runner in runners.items():
            seconds, outputs[each] = timed(runner, ids, whole)
            times[each].append(seconds)
        for each, out in outputs.items():
            error = (out - outputs["stock"]).norm() / outputs["stock"].norm()
            if not error < (1e-3 if model.dtype == torch.float32 else 0.02 * (1 + 2 * whole)):
                raise SystemExit(f"{name}: {each} is {error:.2g} from the stock model")
    if variants := [times.pop(each) for each in runners if each.startswith("absorbed")]:
        times["absorbed torch"] = min(variants, key=statistics.median)
    seconds_of = {each: statistics.median(taken) for each, taken in times.items()}
    over_ours = {
        each: statistics.median(a / b for a, b in zip(taken, times["latentops"], strict=True))
        for each, taken in times.items()
    }
    dtype = next(each for each in TYPES if TYPES[each] == model.dtype)
    return Result(name, dtype, context, tokens, torch.get_num_threads(), seconds_of, over_ours)


def two_ways(model: Any, context: int) -> dict[str, Runner]:
    return {"stock": cases.stock(model, context), "latentops": cases.patched(model, context)}


def absorbed_ways(model: Any, context: int) -> dict[str, Runner]:
    return {
        f"absorbed, {dtype}, {keys_first}": cases.absorbed(model, context, dtype, keys_first)
        for dtype, keys_first in product({torch.float32, model.dtype}, (False, True))
    }


def layer_decode(rounds: int) -> Iterator[Result]:
    counts = sorted({1, torch.get_num_threads()})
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


def ratios(results: list[Result]) -> Iterator[Ratio]:
    decodes = [r for r in results if (r.model, r.tokens) == ("V2-Lite", 1)]
    for dtype, context in dict.fromkeys((r.dtype, r.context) for r in decodes):
        among = [r.over_ours for r in decodes if (r.dtype, r.context) == (dtype, context)]
        for peer, target in (("stock", DECODE_TARGETS[context]), ("absorbed torch", 1)):
            name = f"V2-Lite, {dtype}, decode at {context:,}: {peer} / ours"
            mean = statistics.geometric_mean(each[peer] for each in among)
            yield Ratio(name, mean, at_least=target)
    for r in (r for r in results if r.context == 0):
        name = f"{r.model}, {r.dtype}, a prompt of {r.tokens:,}: stock / ours"
        yield Ratio(name, r.over_ours["stock"], at_least=1)


def results_table(results: list[Result]) -> Table:
    table = Table("model", "type", title="Milliseconds a call", box=box.SIMPLE_HEAD)
    for heading in ("context", "tokens", "threads", *COLOURS):
        table.add_column(heading, justify="right")
    for r in results:
        times = (f"{r.seconds[each] * 1e3:,.1f}" if each in r.seconds else "" for each in COLOURS)
        table.add_row(r.model, r.dtype, f"{r.context:,}", f"{r.tokens:,}", str(r.threads), *times)
    return table


def draw_chart(results: list[Result], sizes: dict[str, int], caption: str, path: Path) -> None:
    figure = Figure(figsize=(9.5, 3), layout="constrained")
    decode, prefill, memory = figure.subplots(1, 3)
    for panel, tokens, title in (
        (decode, 1, "Decode"),
        (prefill, CHUNK, f"Prefill of {CHUNK} more"),
    ):
        shown = [r for r in results if (r.model, r.tokens) == ("Youtu", tokens)]
        for name in (name for name in COLOURS if name in shown[0].seconds):
            rates = [tokens / r.seconds[name] for r in shown]
            panel.plot([f"{r.context:,}" for r in shown], rates, "o-", c=COLOURS[name], label=name)
        panel.set(title=title, ylabel="tokens a second", xlabel="tokens of context", ylim=(0, None))
    decode.legend(frameon=False, fontsize=9)
    colours = [COLOURS.get(name, COLOURS["latentops"]) for name in sizes]
    labels = [name.replace("int8_tiled", "8-bit") for name in sizes]
    memory.bar_label(memory.bar(labels, list(sizes.values()), color=colours), fmt="{:,.0f}")
    memory.set(title="Cache, bytes a token", yticks=[], ylim=(0, 1.12 * max(sizes.values())))
    for panel in (decode, prefill, memory):
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(caption, size=9)
    save_chart(figure, path)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["all", "decode", "prefill", "whole"], default="all")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9, help="turns in decode; others scale")
    parser.add_argument("--layers", type=int, default=32, help="of the whole model; 32 take 22 GB")
    parser.add_argument("--json", type=Path, default=machine.BUILD / "models.json")
    parser.add_argument("--chart", type=Path, default=machine.BUILD / "models.svg")
    options = parser.parse_args()
    if min(options.threads, options.rounds, options.layers - 1) < 1:
        parser.error("counts must be positive, and the layers at least 2")
    machine.BUILD.mkdir(parents=True, exist_ok=True)
    machine.keep_freed_memory()
    torch.set_num_threads(options.threads)
    facts = machine.describe() | {"transformers": transformers.__version__}
    console, results, sizes = Console(highlight=False, markup=False), [], {}

    def gather(races: Iterator[Result]) -> None:
        for r in races:
            console.print(f"{r.model}, {r.dtype}: {r.tokens:,} after {r.context:,}")
            results.append(r)

    if options.only in ("all", "decode"):
        gather(layer_decode(options.rounds))
    if options.only in ("all", "prefill"):
        gather(layer_prefill(options.rounds))
    if options.only in ("all", "whole"):
        model = cases.random_model("Youtu", cases.fastest_type(), num_hidden_layers=options.layers)
        gather(whole_model(model, options.rounds))
        sizes = bytes_a_token(model)
        caption = (
            f"Youtu-LLM-2B's sizes, {options.layers} layers of random {results[-1].dtype} weights,"
            f" threads: {options.threads}, {facts['cpu']}"
        )
        draw_chart(results, sizes, caption, options.chart)
        console.print(f"Cache bytes a token: {sizes}. Wrote {options.chart}")

    summary = list(ratios(results))
    console.print(", ".join(f"{name}: {value}" for name, value in facts.items()))
    console.print(results_table(results), ratios_table(summary))
    saved = {"machine": facts, "ratios": summary, "results": results, "bytes_a_token": sizes}
    options.json.write_text(json.dumps(saved, indent=1, default=asdict) + "\n")
    console.print(f"Wrote {options.json}")


if __name__ == "__main__":
    main()

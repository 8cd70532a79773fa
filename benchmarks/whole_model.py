"""Times a loaded model beside the bandwidth and its peers. docs/performance.md has the method."""

import argparse
import copy
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch

import ceilings
import charts
import latentops as lo
import machine
import model_cases
import published_sizes
import report
from latentops.transformers import load, unpatch
from llama_bench import Peer
from native import Native
from report import Figure, console
from results import GRID
from turns import Timer, Turns, seconds_of, take_turns

DEPTHS = (128, 4096, 16384)
STEPS, PROMPT = 64, 512
OURS, IK = "latentops", "ik_llama.cpp"
_MOST_ERROR = 0.05  # Two ways to one result round their activations to 8 bits differently.
_PRODUCTS = {"linear", "moe", "gated_mlp", "mla_prolog", "mla_attention", "mla_epilog"}


def random_ids(model: Any, count: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (1, count))


def distance(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """The median over tokens, as a near tie among experts may go either way."""
    return float(((logits.float() - expected).norm(dim=1) / expected.norm(dim=1)).median())


def check(model: Any, is_deep: bool = False) -> None:
    """Steps must give what transformers' own attention and routers make of our products."""
    ids, stock = random_ids(model, 17), unpatch(copy.deepcopy(model))
    expected, bound = stock(ids).logits[0, 8:].float(), _MOST_ERROR
    if is_deep:
        # Many random layers magnify any rounding. So the measure is how far the stock layers' own
        # result moves when their input is rounded to bf16, as our cache is.
        rounded = stock.model.embed_tokens(ids).bfloat16().float()
        bound = 1.5 * distance(stock(inputs_embeds=rounded).logits[0, 8:], expected)
    cache = model_cases.stock_cache(model, 0)
    model(ids[:, :8], None, None, cache)
    got = torch.cat([model(each, None, None, cache).logits[0] for each in ids[:, 8:].split(1, 1)])
    if not (error := distance(got, expected)) < bound:
        raise SystemExit(f"a step is {error:.2g} from the stock layers' result, past {bound:.2g}")


def decode_timer(model: Any, depth: int) -> Timer:
    """Random tokens, so that each step reads other experts."""
    cache = model_cases.stock_cache(model, depth)

    def steps() -> float:
        ids = random_ids(model, STEPS).split(1, 1)
        start = time.perf_counter()
        for each in ids:
            model(each, None, None, cache)
        seconds = time.perf_counter() - start
        cache.crop(-STEPS)
        return seconds / STEPS

    steps()
    return lambda calls: median(steps() for _ in range(calls + 2))


def generate_timer(model: Any) -> Timer:
    """A step of `generate`, which samples, so that random weights do not repeat one token."""

    def steps(calls: int) -> float:
        times: list[float] = []

        def never(*arguments: Any, **options: Any) -> bool:
            times.append(time.perf_counter())
            return False

        options = {"max_new_tokens": STEPS + 1, "do_sample": True, "stopping_criteria": [never]}
        model.generate(random_ids(model, DEPTHS[0]), **options)
        return (times[-1] - times[0]) / (len(times) - 1)

    return steps


def prefill_timer(model: Any, logits_to_keep: int = 0) -> Timer:
    def prompt() -> None:
        model(random_ids(model, PROMPT), logits_to_keep=logits_to_keep)

    prompt()
    return lambda calls: median(seconds_of(prompt) for _ in range(3))


def bytes_of_a_step(model: Any) -> float:
    """Every weight but the embeddings and the experts that are not chosen."""
    chosen = model.config.num_experts_per_tok / model.config.n_routed_experts
    return float(
        sum(
            getattr(each, "packed", each).nbytes * (chosen if ".experts." in name else 1)
            for name, each in model.named_parameters()
            if "embed_tokens" not in name
        )
    )


def share_of_bandwidth(model: Any, steps: Turns) -> float:
    return 100 * bytes_of_a_step(model) * steps.ratio("a byte", OURS)


def share_outside_products(model: Any) -> float:
    """In percent. A fused operator counts as a product, with its norms and its activation."""
    cache, ids = model_cases.stock_cache(model, DEPTHS[0]), random_ids(model, STEPS).split(1, 1)
    model(ids[0], None, None, cache)
    with lo.profile() as profile:
        start = time.perf_counter()
        for each in ids[1:]:
            model(each, None, None, cache)
        seconds = time.perf_counter() - start
    inside = sum(call.seconds for call in profile.calls if call.op in _PRODUCTS)
    return 100 * (1 - inside / seconds)


class Races:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        programs = {"llama.cpp": options.llama_bench, IK: options.ik_bench}
        self.peers = [
            Peer(name, path, max(options.threads)) for name, path in programs.items() if path
        ]
        self.engines = OURS, *(peer.name for peer in reversed(self.peers))
        self.options, self.folder = options, folder
        self.native = Native(machine.BUILD / "libnative.so")
        self.rates: dict[str, dict[int, float]] = {}  # of q4_0, for the chart

    def file_of(self, config: Any, format: str) -> Path:
        path = self.folder / f"{config.num_hidden_layers} layers of {format}.gguf"
        published_sizes.write_random(path, config, format)
        return path

    def decode(self, path: Path, model: Any, depth: int) -> Turns:
        def timer(peer: Peer) -> Timer:
            return lambda calls: peer.decode(path, depth, STEPS)

        # A peer's timed steps come last in its run, so ours follow them closely.
        contestants = {peer.name: timer(peer) for peer in self.peers}
        contestants |= {
            OURS: decode_timer(model, depth),
            "a byte": ceilings.bandwidth(self.native, True),
        }
        rounds = self.options.rounds if depth == DEPTHS[0] else min(self.options.rounds, 3)
        return take_turns(contestants, rounds, turn_seconds=0)

    def prefill(self, peers_file: Path, ours: Timer) -> Turns:
        def timer(peer: Peer) -> Timer:
            return lambda calls: peer.prefill(peers_file, PROMPT) * PROMPT

        contestants = {peer.name: timer(peer) for peer in self.peers} | {OURS: ours}
        return take_turns(contestants, min(self.options.rounds, 5), turn_seconds=0)

    def row(
        self, table: str, name: str, turns: Turns, tokens: int, target: float | None
    ) -> Iterator[Figure]:
        for engine in self.engines:
            yield Figure(table, f"{name}{GRID}{engine}", tokens / turns.median(engine))
        if IK in turns.times:
            yield Figure(table, f"{name}{GRID}times ik", turns.ratio(IK, OURS), target)

    def cut_model(self, format: str) -> Iterator[Figure]:
        path = self.file_of(published_sizes.v2_lite(is_whole=False), format)
        model = load(path, dtype=torch.bfloat16 if format == "bf16" else None)
        check(model)
        is_q4 = format == "q4_0"
        for depth in self.options.depths if is_q4 else DEPTHS[:1]:
            turns, name = self.decode(path, model, depth), f"{format}, a step after {depth:,}"
            yield from self.row("whole-model", name, turns, 1, 1.4 if is_q4 else None)
            if depth == DEPTHS[0]:
                share = share_of_bandwidth(model, turns)
                yield Figure(
                    "whole-model", f"{name}{GRID}% of bandwidth", share, 70 if is_q4 else 75
                )
            for engine in self.engines if is_q4 else ():
                self.rates.setdefault(engine, {})[depth] = 1 / turns.median(engine)
        # A peer skips its last MLP and the logits. With one more layer it does our work, to 1%.
        longer = published_sizes.v2_lite(is_whole=False)
        longer.num_hidden_layers += 1
        turns = self.prefill(self.file_of(longer, format), prefill_timer(model))
        name = f"{format}, a prompt of {PROMPT}"
        yield from self.row("whole-model", name, turns, PROMPT, None if format == "bf16" else 1.4)
        if is_q4:
            share = median(share_outside_products(model) for _ in range(5))
            yield Figure(
                "whole-step", "% of a q4_0 step outside products and attention", share, at_most=10
            )
        if format == "bf16":
            both = {"bf16": prefill_timer(model), "fp32": prefill_timer(load(path, weights="fp32"))}
            ratio = take_turns(both, self.options.rounds, 0).ratio("fp32", "bf16")
            yield Figure("whole-step", "A bf16 prompt, times an fp32 one's speed", ratio, 1)
        for each in self.folder.iterdir():
            each.unlink()

    def all_layers(self) -> Iterator[Figure]:
        path = self.file_of(published_sizes.v2_lite(is_whole=True), "q4_0")
        start = time.perf_counter()
        model = load(path)
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        size = path.stat().st_size / 1e9
        yield Figure("loading", "The file, GB", size)
        yield Figure("loading", "Seconds to load", seconds)
        yield Figure("loading", "The process's peak memory, GB", peak, at_most=size + 1.5)
        check(model, is_deep=True)
        step = self.decode(path, model, DEPTHS[0])
        name = f"A step after {DEPTHS[0]}"
        yield from self.row("all-layers", name, step, 1, 1.4)
        yield Figure("all-layers", f"{name}{GRID}% of bandwidth", share_of_bandwidth(model, step))
        yield Figure("all-layers", f"{name}{GRID}% outside products", share_outside_products(model))
        rate = 1 / median(generate_timer(model)(1) for _ in range(3))
        yield Figure("all-layers", f"The same inside `generate`{GRID}{OURS}", rate)
        prompt = self.prefill(path, prefill_timer(model, logits_to_keep=1))
        yield from self.row("all-layers", f"A prompt of {PROMPT}", prompt, PROMPT, 1.4)


@torch.no_grad()
def main() -> None:
    parser = report.parser_for(__doc__, rounds=7)
    parser.set_defaults(threads=[2])
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's, built for this CPU")
    parser.add_argument("--ik-bench", type=Path, help="ik_llama.cpp's llama-bench")
    parser.add_argument(
        "--formats", nargs="+", default=["q4_0", "q8_0", "bf16"], choices=["q4_0", "q8_0", "bf16"]
    )
    parser.add_argument("--depths", type=report.positive, nargs="+", default=list(DEPTHS))
    parser.add_argument("--all-layers", action="store_true", help="V2-Lite whole, in 20 GB")
    parser.add_argument("--chart", type=Path, default=machine.BUILD / "whole_model.svg")
    options = parser.parse_args()
    torch.set_num_threads(max(options.threads))
    with tempfile.TemporaryDirectory(dir=machine.BUILD) as folder:
        races = Races(options, Path(folder))
        if options.all_layers:
            figures = list(races.all_layers())
        else:
            figures = [each for format in options.formats for each in races.cut_model(format)]
    if races.rates:
        cores = f"{max(options.threads)} cores of {options.cpu}"
        caption = f"Three layers of DeepSeek-V2-Lite's sizes in q4_0, on {cores}"
        charts.draw_peers(races.rates, caption, options.chart)
        console.print(f"Wrote {options.chart}")
    report.finish(figures, parser, options, free=["chart", "llama_bench", "ik_bench", "all_layers"])


if __name__ == "__main__":
    main()

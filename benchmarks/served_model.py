"""Times `vllm serve` beside our transformers path and stock vLLM. See docs/performance.md."""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, median
from typing import Any

import tokenizers
import torch
import transformers

import machine
import published_sizes
import report
from latentops.transformers import load
from report import Figure
from results import GRID
from turns import Timer, take_turns
from vllm_server import Server, serve

DEPTH, STEPS = 4096, 96
CLIENTS = 1, 8
OURS, STOCK, IN_TRANSFORMERS = "vLLM with latentops", "stock vLLM", "latentops in transformers"
_STOCK_SPINS_SECONDS = 1.5  # after a request, which would slow the next turn
_MOST_ERROR = 0.1  # in a log-probability. The logits are in bf16, and near 4 are 0.03 apart.


def write_random(folder: Path) -> None:
    config = published_sizes.v2_lite(is_whole=False)
    config.n_group = config.topk_group = 1
    torch.manual_seed(0)
    factory: Any = transformers.AutoModelForCausalLM
    model = factory.from_config(config, dtype=torch.bfloat16)
    # With embeddings this large the token decides the routing, so a batch spreads over the experts.
    model.model.embed_tokens.weight.normal_()
    model.save_pretrained(folder)
    words = {f"w{number}": number for number in range(config.vocab_size)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    wrapper: Any = transformers.PreTrainedTokenizerFast
    wrapper(tokenizer_object=core).save_pretrained(folder)


def random_ids(model: Any, *shape: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, shape)


def check(name: str, server: Server, model: Any) -> None:
    """The median over tokens, as a near tie among experts may go either way."""
    prompt = random_ids(model, 300).tolist()
    tokens, got = server.scored(prompt, 16)
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].float()
    expected = logits.log_softmax(-1)[range(len(tokens)), tokens]
    if not (error := float((torch.tensor(got) - expected).abs().median())) < _MOST_ERROR:
        raise SystemExit(f"{name}'s log-probabilities are {error:.2g} from transformers'")


def transformers_timer(model: Any, prompts: torch.Tensor) -> Timer:
    """Bare forward calls with random tokens: no scheduler, no sampling, no text and no HTTP."""
    cache = transformers.DynamicCache(config=model.config)
    for chunk in prompts.split(512, dim=1):
        model(chunk, None, None, cache, logits_to_keep=1)

    def steps(calls: int) -> float:
        ids = random_ids(model, len(prompts), STEPS).split(1, 1)
        start = time.perf_counter()
        for each in ids:
            model(each, None, None, cache)
        seconds = time.perf_counter() - start
        cache.crop(-STEPS)
        return seconds / STEPS / len(prompts)

    steps(1)
    return steps


def seconds_a_token(arrivals: list[list[float]]) -> float:
    """While every client is past its first token, and none has had its last."""
    start, stop = max(each[0] for each in arrivals), min(each[-1] for each in arrivals)
    return (stop - start) / sum(start < moment <= stop for each in arrivals for moment in each)


def race(servers: dict[str, Server], model: Any, clients: int, rounds: int) -> Iterator[Figure]:
    row = "1 client" if clients == 1 else f"{clients} clients"
    first_tokens: dict[str, list[float]] = {name: [] for name in servers}
    whole: dict[str, list[float]] = {name: [] for name in servers}

    def timer(name: str) -> Timer:
        def requests(calls: int) -> float:
            # The prompts are new each time, so that no cache has seen them.
            arrivals = servers[name].stream(random_ids(model, clients, DEPTH).tolist(), STEPS)
            first_tokens[name].append(mean(each[0] for each in arrivals))
            whole[name].append(clients * (DEPTH + STEPS) / max(each[-1] for each in arrivals))
            time.sleep(_STOCK_SPINS_SECONDS if name == STOCK else 0)
            return seconds_a_token(arrivals)

        return requests

    timers = {name: timer(name) for name in reversed(servers)}
    timers[IN_TRANSFORMERS] = transformers_timer(model, random_ids(model, clients, DEPTH))
    turns = take_turns(timers, rounds if clients == 1 else min(rounds, 3), turn_seconds=0)
    for name in (*servers, IN_TRANSFORMERS):
        yield Figure("vllm-decode", f"{row}{GRID}{name}", 1 / turns.median(name))
    share = 100 * turns.ratio(IN_TRANSFORMERS, OURS)
    yield Figure("vllm-decode", f"{row}{GRID}% of transformers", share, at_least=85)
    if STOCK in servers:
        yield Figure("vllm-decode", f"{row}{GRID}times stock", turns.ratio(STOCK, OURS), at_least=2)
    for label, samples in (
        ("seconds to the first token", first_tokens),
        ("tokens a second", whole),
    ):
        for name in servers:
            yield Figure("vllm-requests", f"{row}, {label}{GRID}{name}", median(samples[name]))


@torch.no_grad()
def main() -> None:
    parser = report.parser_for(__doc__, rounds=9)
    parser.set_defaults(threads=[2])
    parser.add_argument(
        "--stock", type=Path, help="the Python of an environment with vLLM's CPU build"
    )
    parser.add_argument("--clients", type=report.positive, nargs="+", default=list(CLIENTS))
    options: argparse.Namespace = parser.parse_args()
    threads = max(options.threads)
    torch.set_num_threads(threads)
    machine.BUILD.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=machine.BUILD)))
        write_random(folder)
        pythons = {OURS: None} | ({STOCK: options.stock} if options.stock else {})
        servers = {
            name: stack.enter_context(serve(folder, threads, DEPTH + 2 * STEPS, python))
            for name, python in pythons.items()
        }
        model = load(folder)
        for name, server in servers.items():
            check(name, server, model)
        figures = [
            each for n in options.clients for each in race(servers, model, n, options.rounds)
        ]
    report.finish(figures, parser, options, free=["stock"])


if __name__ == "__main__":
    main()

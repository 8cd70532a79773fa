"""Times the graph optimiser on published models. docs/performance.md has the method."""

import argparse
import copy
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import machine
import report
from latentops.graph import PASSES, optimize
from report import Figure, console
from results import GRID
from turns import seconds_of, take_turns, timers

_TRANSFORMERS: Any = transformers
BERT, GPT2 = "google-bert/bert-base-uncased", "openai-community/gpt2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# For each of `weights=`: its name, the largest relative error, and the least speed over eager's.
FORMATS = {
    None: ("default", 1e-4, 1.15),
    "fp32": ("`fp32`", 1e-4, None),
    "q8_0": ("`q8_0`", 0.1, 1.5),
}


def text(batch: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def images(batch: int) -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


MODELS: dict[str, tuple[str, str, Callable[[], list[dict[str, torch.Tensor]]]]] = {
    "BERT-base": ("AutoModel", BERT, lambda: [text(1, 128), text(8, 64)]),
    "ViT-base": (
        "AutoModelForImageClassification",
        "google/vit-base-patch16-224",
        lambda: [images(1), images(4)],
    ),
    "ResNet-50": (
        "AutoModelForImageClassification",
        "microsoft/resnet-50",
        lambda: [images(1), images(8)],
    ),
}


def loaded(kind: str, name: str) -> Any:
    return getattr(_TRANSFORMERS, kind).from_pretrained(name).eval()


def check(name: str, got: torch.Tensor, expected: torch.Tensor, bound: float) -> None:
    if not (error := float((got - expected).norm() / expected.norm())) < bound:
        raise SystemExit(f"{name}: a result is off by {error:.1e}")


def speeds(options: argparse.Namespace) -> Iterator[Figure]:
    for name, (kind, checkpoint, make_inputs) in MODELS.items():
        model = loaded(kind, checkpoint)
        peers = {"eager": model}
        if name == "ResNet-50":
            peers["channels-last"] = copy.deepcopy(model).to(memory_format=torch.channels_last)
        ours = {title: optimize(model, weights=each) for each, (title, _, _) in FORMATS.items()}
        ratios: dict[str, list[float]] = {title: [] for title in ours}
        for inputs, threads in itertools.product(make_inputs(), options.threads):
            torch.set_num_threads(threads)
            runs = {key: functools.partial(each, **inputs) for key, each in (peers | ours).items()}
            for title, bound, _ in FORMATS.values():
                check(f"{name}, {title}", runs[title]()[0], runs["eager"]()[0], bound)
            turns = take_turns(timers(runs), options.rounds)
            turns.keep_fastest(peers, "torch")
            times = ", ".join(f"{key} {1e3 * turns.median(key):.1f}" for key in runs)
            console.print(
                f"{name} {list(next(iter(inputs.values())).shape)}, {threads} threads, ms: {times}"
            )
            for title in ours:
                ratios[title].append(turns.ratio("torch", title))
        for title, _, target in FORMATS.values():
            row = f"{name}{GRID}{title}: times eager's speed"
            yield Figure("published", row, statistics.geometric_mean(ratios[title]), target)
        yield Figure(
            "published", f"{name}{GRID}% of the operations ours", 100 * ours["default"].report.share
        )


def passes(options: argparse.Namespace) -> Iterator[Figure]:
    """What each pass is worth. Short calls show the cost of the steps between the kernels."""
    for name, inputs in ("BERT-base", text(1, 16)), ("ResNet-50", images(1)):
        model = loaded(*MODELS[name][:2])
        lists = {off: [each for each in PASSES if each != off] for off in ("nothing", *PASSES)}
        runs = {
            off: functools.partial(optimize(model, passes=on), **inputs)
            for off, on in lists.items()
        }
        for off, run in runs.items():
            check(f"{name} without {off}", run()[0], model(**inputs)[0], 1e-4)
        turns = take_turns(timers(runs), 3 * options.rounds)
        for off in PASSES:
            yield Figure("passes", f"Without `{off}`{GRID}{name}", turns.ratio(off, "nothing"))


def new_lengths(options: argparse.Namespace) -> Iterator[Figure]:
    """A length's first call beside its second, once two lengths have made the plan."""
    for name, kind, checkpoint in (
        ("BERT-base", "AutoModel", BERT),
        ("GPT-2", "AutoModelForCausalLM", GPT2),
    ):
        model = loaded(kind, checkpoint)
        fast = optimize(model)
        planning = [seconds_of(functools.partial(fast, **text(1, length))) for length in (7, 9)]
        extra = []
        for length in range(10, 130, 4):
            inputs = text(1, length)
            first, second = (seconds_of(functools.partial(fast, **inputs)) for _ in range(2))
            extra.append(1e3 * (first - second))
            check(f"{name}, {length} tokens", fast(**inputs)[0], model(**inputs)[0], 1e-4)
        yield Figure("lengths", f"{name}: seconds for the first two lengths", sum(planning))
        yield Figure(
            "lengths", f"{name}: further ms for a new length", statistics.mean(extra), at_most=20
        )


def generation(options: argparse.Namespace) -> Iterator[Figure]:
    model = loaded("AutoModelForCausalLM", GPT2)
    models = {"eager": model, "default": optimize(model), "`q8_0`": optimize(model, weights="q8_0")}
    prompt = _TRANSFORMERS.AutoTokenizer.from_pretrained(GPT2)(
        "A kernel library is chosen for its speed, and kept because", return_tensors="pt"
    )
    settings = {"min_new_tokens": 64, "max_new_tokens": 64, "do_sample": False, "pad_token_id": 0}
    runs = {
        key: functools.partial(each.generate, **prompt, **settings) for key, each in models.items()
    }
    first = {key: seconds_of(run) for key, run in runs.items()}
    if not torch.equal(runs["default"](), runs["eager"]()):
        raise SystemExit("generate: the tokens differ")
    turns = take_turns(timers(runs), options.rounds, turn_seconds=0)
    yield Figure("lengths", "GPT-2's `generate`: seconds for the first", first["default"])
    yield Figure(
        "lengths", "GPT-2's `generate`, eager: tokens a second", 64 / turns.median("eager")
    )
    for key in "default", "`q8_0`":
        yield Figure(
            "lengths", f"GPT-2's `generate`, {key}: times eager's speed", turns.ratio("eager", key)
        )


def mixed_reviews() -> list[str]:
    """Each praises one thing and blames another, so many lie near the model's boundary."""
    parts = "the acting", "the plot", "the music", "the ending"
    praise = "wonderful", "fine", "moving", "clever enough"
    blame = "dreadful", "a little slow", "forgettable", "uneven"
    forms = "{} is {}, and {} is {}.", "{2} may be {3}; {0} is {1}.", "{} is {}, though {} is {}."
    return [
        form.format(first, good, second, bad)
        for first, second in itertools.permutations(parts, 2)
        for good, bad, form in itertools.product(praise, blame, forms)
    ]


def accuracy(options: argparse.Namespace) -> Iterator[Figure]:
    model = loaded("AutoModelForSequenceClassification", SENTIMENT)
    tokenise = _TRANSFORMERS.AutoTokenizer.from_pretrained(SENTIMENT)
    path = options.sentences
    sentences = path.read_text(encoding="utf-8").splitlines() if path else mixed_reviews()
    batches = [
        tokenise(sentences[i : i + 32], padding=True, truncation=True, return_tensors="pt")
        for i in range(0, len(sentences), 32)
    ]

    def positive(classifier: Any) -> torch.Tensor:
        return torch.cat([classifier(**batch).logits.softmax(-1)[:, 1] for batch in batches])

    expected = positive(model)
    for weights in None, "bf16", "q8_0", "q4_0":
        got, row = (
            positive(optimize(model, weights=weights)),
            f"`{weights}`" if weights else "default",
        )
        differing = int(((got > 0.5) != (expected > 0.5)).sum())
        yield Figure(
            "sentiment", f"{row}{GRID}% of predictions that differ", 100 * differing / len(got)
        )
        yield Figure(
            "sentiment",
            f"{row}{GRID}mean change of a probability, in %",
            100 * float((got - expected).abs().mean()),
        )


SUITES = {
    "speeds": speeds,
    "passes": passes,
    "lengths": new_lengths,
    "generate": generation,
    "accuracy": accuracy,
}


def main() -> None:
    parser = report.parser_for(__doc__, rounds=7)
    parser.add_argument("--only", choices=SUITES, nargs="+", default=list(SUITES))
    parser.add_argument("--sentences", type=Path, help="for the sentiment model, one on each line")
    options = parser.parse_args()
    machine.keep_freed_memory()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    figures: list[Figure] = []
    for name in options.only:
        torch.set_num_threads(max(options.threads))
        figures += SUITES[name](options)
    report.finish(figures, parser, options)


if __name__ == "__main__":
    main()

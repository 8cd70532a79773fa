"""The targets, and the tables and chart that hold the measurements against them."""

from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure
from rich import box
from rich.table import Table


@dataclass
class Race:
    kind: str
    tokens: int
    shuffled: bool
    threads: int
    seconds: dict[str, float]
    variants: dict[str, str]


@dataclass
class Ratio:
    """A geometric mean over races."""

    name: str
    value: float
    at_most: float | None = None
    at_least: float | None = None


def ratios(races: list[Race]) -> list[Ratio]:
    def mean(among: list[Race], top: str, bottom: str) -> float:
        return geometric_mean(race.seconds[top] / race.seconds[bottom] for race in among)

    writes = [race for race in races if race.kind == "write"]
    shuffled, in_order = ([r for r in writes if r.shuffled == kind] for kind in (True, False))
    decode, single = ([r for r in races if (r.kind, r.tokens) == ("python", n)] for n in (64, 1))
    call_us = {
        name: geometric_mean(r.seconds[name] for r in single) * 1e6 for name in single[0].seconds
    }
    isas = [isa for isa in ("avx512", "avx2", "portable") if isa in writes[0].seconds]
    return [
        Ratio("bf16 / floor", mean(writes, "bf16", "floor"), at_most=1.3),
        Ratio("torch.compile / bf16", mean(writes, "compiled", "bf16"), at_least=7),
        Ratio("torch eager / bf16", mean(writes, "eager", "bf16")),
        Ratio(
            "decode step: torch.compile / Python", mean(decode, "compiled", "Python"), at_least=10
        ),
        Ratio("one-token call with torch tensors, us", call_us["Python"], at_most=2),
        Ratio("one-token call with NumPy arrays, us", call_us["NumPy"]),
        Ratio("fp16 / bf16", mean(writes, "fp16", "bf16"), at_most=1.2),
        Ratio("int8 / bf16", mean(writes, "int8", "bf16"), at_most=1.0),
        Ratio("fp8 / bf16", mean(writes, "fp8", "bf16"), at_most=1.5),
        Ratio("in order: NZ / bf16", mean(in_order, "NZ", "bf16"), at_most=1.4),
        Ratio("shuffled: NZ / NZ floor", mean(shuffled, "NZ", "NZ floor"), at_most=1.15),
        *(Ratio(f"{isa} / bf16", mean(writes, isa, "bf16")) for isa in isas),
        Ratio("cached stores / streaming", mean(writes, "cached", "bf16")),
        Ratio("the same, rows then read", mean(writes, "cached, read", "bf16, read")),
    ]


def ratios_table(summary: list[Ratio]) -> Table:
    table = Table("geometric mean", "reached", "target", "", box=box.SIMPLE_HEAD)
    for ratio in summary:
        target, met = "", None
        if ratio.at_most is not None:
            target, met = f"at most {ratio.at_most:g}", ratio.value <= ratio.at_most
        if ratio.at_least is not None:
            target, met = f"at least {ratio.at_least:g}", ratio.value >= ratio.at_least
        verdict = {None: "", True: "met", False: "MISSED"}[met]
        table.add_row(ratio.name, f"{ratio.value:.2f}", target, verdict)
    return table


def times_table(races: list[Race], kind: str) -> Table:
    """The main contestants' times. The JSON has the rest."""
    names = {
        "write": ["floor", "bf16", "fp16", "int8", "fp8", "NZ", "compiled", "eager"],
        "python": ["C++", "NumPy", "Python", "compiled", "eager"],
    }[kind]
    title = "Nanoseconds a token" if kind == "write" else "Microseconds a call, fp16"
    table = Table(title=title, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for heading in ("tokens", "slots", "threads", *names):
        table.add_column(heading, justify="right", no_wrap=True)
    for race in (race for race in races if race.kind == kind):
        scale, digits = (1e9 / race.tokens, 0) if kind == "write" else (1e6, 2)
        times = (f"{race.seconds[name] * scale:.{digits}f}" for name in names)
        order = "shuffled" if race.shuffled else "in order"
        table.add_row(str(race.tokens), order, str(race.threads), *times)
    return table


def draw_chart(races: list[Race], cpu: str, path: Path) -> None:
    bars = {
        "floor": ("copy alone (the floor)", "#b0b7bf"),
        "bf16": ("latentops", "#1a7f5a"),
        "compiled": ("torch.compile", "#d9822b"),
        "eager": ("torch eager", "#b3452c"),
    }
    threads = max(race.threads for race in races)
    shown = [r for r in races if r.kind == "write" and r.shuffled and r.threads == threads]
    figure = Figure(figsize=(8.5, 2.1), layout="constrained")
    panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    for panel, race in zip(panels, shown, strict=True):
        times = [race.seconds[name] / race.tokens * 1e9 for name in bars]
        labels, colours = zip(*bars.values(), strict=True)
        panel.bar_label(panel.barh(labels, times, color=colours), fmt="%.0f", padding=3)
        panel.set(title=f"{race.tokens:,} tokens", xticks=[], xlim=(0, 1.25 * max(times)))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(left=False)
    panels[0].invert_yaxis()
    figure.supxlabel(
        f"Nanoseconds a token: bf16, shuffled slots, threads: {threads}, {cpu}", size=9
    )
    save_chart(figure, path)


def save_chart(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})

"""The charts of the README and the manual."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_WRITERS = {
    "floor": ("copy alone (the floor)", "#b0b7bf"),
    "bf16": ("latentops", "#1a7f5a"),
    "compiled": ("torch.compile", "#d9822b"),
    "eager": ("torch eager", "#b3452c"),
}
MODELS = {"stock": "#b3452c", "absorbed torch": "#d9822b", "latentops": "#1a7f5a"}
_ENGINES = {"latentops": "#1a7f5a", "ik_llama.cpp": "#d9822b", "llama.cpp": "#b3452c"}


def _save(figure: Figure, caption: str, path: Path) -> None:
    figure.supxlabel(caption, size=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def draw_writes(seconds: Mapping[int, Mapping[str, float]], caption: str, path: Path) -> None:
    """`seconds` has each contestant's time for each count of tokens."""
    figure = Figure(figsize=(8.5, 2.1), layout="constrained")
    panels = figure.subplots(1, len(seconds), sharey=True, squeeze=False)[0]
    for panel, (tokens, taken) in zip(panels, seconds.items(), strict=True):
        times = [taken[name] / tokens * 1e9 for name in _WRITERS]
        labels, colours = zip(*_WRITERS.values(), strict=True)
        panel.bar_label(panel.barh(labels, times, color=colours), fmt="%.0f", padding=3)
        panel.set(title=f"{tokens:,} tokens", xticks=[], xlim=(0, 1.25 * max(times)))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(left=False)
    panels[0].invert_yaxis()
    _save(figure, caption, path)


def draw_models(
    rates: Mapping[str, Mapping[int, Mapping[str, float]]],
    sizes: Mapping[str, int],
    caption: str,
    path: Path,
) -> None:
    """`rates` has two panels, each with every contestant's tokens a second at each context."""
    figure = Figure(figsize=(9.5, 3), layout="constrained")
    *panels, memory = figure.subplots(1, 3)
    for panel, (title, by_context) in zip(panels, rates.items(), strict=True):
        contexts = [f"{context:,}" for context in by_context]
        for name in (name for name in MODELS if name in next(iter(by_context.values()))):
            line = [each[name] for each in by_context.values()]
            panel.plot(contexts, line, "o-", c=MODELS[name], label=name)
        panel.set(title=title, ylabel="tokens a second", xlabel="tokens of context", ylim=(0, None))
    panels[0].legend(frameon=False, fontsize=9)
    colours = [MODELS.get(name, MODELS["latentops"]) for name in sizes]
    labels = [name.replace("int8_tiled", "8-bit") for name in sizes]
    memory.bar_label(memory.bar(labels, list(sizes.values()), color=colours), fmt="{:,.0f}")
    memory.set(title="Cache, bytes a token", yticks=[], ylim=(0, 1.12 * max(sizes.values())))
    for panel in (*panels, memory):
        panel.spines[["top", "right"]].set_visible(False)
    _save(figure, caption, path)


def draw_peers(rates: Mapping[str, Mapping[int, float]], caption: str, path: Path) -> None:
    """`rates` has each engine's tokens a second at each context."""
    figure = Figure(figsize=(8.5, 2.6), layout="constrained")
    panel = figure.subplots()
    contexts, width = list(rates["latentops"]), 0.8 / len(rates)
    for number, (name, line) in enumerate(rates.items()):
        places = [at + (number - (len(rates) - 1) / 2) * width for at in range(len(contexts))]
        bars = panel.bar(places, list(line.values()), width, color=_ENGINES[name], label=name)
        panel.bar_label(bars, fmt="%.0f")
    panel.set_xticks(range(len(contexts)), [f"after {each:,} tokens" for each in contexts])
    panel.set(ylabel="tokens a second", yticks=[], ymargin=0.12)
    panel.legend(frameon=False)
    panel.spines[["top", "right", "left"]].set_visible(False)
    _save(figure, caption, path)

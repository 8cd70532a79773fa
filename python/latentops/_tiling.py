"""Tile sizes: showing them, setting them and finding the best."""

import itertools
import operator
import os
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from latentops import _native

# Noise is of about this size, so a smaller gain leaves the standard sizes.
_LEAST_GAIN = 1.02
_MOST_CANDIDATES = 256


class Tile(NamedTuple):
    size: int
    source: Literal["set", "tuned", "standard"]
    standard: int
    candidates: list[int]
    changes_bits: bool


def tiling(op: str) -> dict[str, Tile]:
    """Return an operator's tiles by name."""
    return {name: Tile(*fields) for name, *fields in _native.tiling(op)}


def set_tiling(op: str, /, **sizes: int | None) -> None:
    """Choose tile sizes for the whole process, over any tuning. None undoes a choice."""
    tiles = tiling(op)
    for name, size in sizes.items():
        if name not in tiles:
            raise ValueError(f"[{op}] tile: expected {' or '.join(tiles) or 'none'}, got {name!r}")
        is_integer = hasattr(size, "__index__") and not isinstance(size, bool)
        if size is not None and not (is_integer and size in tiles[name].candidates):
            error = ValueError if is_integer else TypeError
            raise error(f"[{op}] {name}: expected one of {tiles[name].candidates}, got {size!r}")
    for name, size in sizes.items():
        _native.set_tile(op, name, operator.index(size or 0))


def tuning_path() -> Path | None:
    """Return where tuned sizes are kept: LATENTOPS_TUNING, or a file in the user's cache folder."""
    path = _native.tuning_path()
    return Path(os.fsdecode(path)) if path else None


def load_tuning() -> None:
    if warning := _native.load_tuning():
        warnings.warn(warning, stacklevel=3)


def _seconds(run: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return time.perf_counter() - start


def tune(op: str, *workloads: Callable[[], object], rounds: int = 7, save: bool = True) -> float:
    """Time every combination of an operator's tile sizes, and use the best from now on.

    Args:
        op: The operator's name.
        workloads: Functions that call it, and return when it is done. Each counts alike.
        rounds: The turns that each combination takes.
        save: Whether to write the sizes to `tuning_path()`, for later runs.

    Returns:
        How many times as fast as the standard sizes they are.
    """
    tiles = tiling(op)
    combinations = list(
        itertools.islice(
            itertools.product(*(t.candidates for t in tiles.values())), _MOST_CANDIDATES + 1
        )
    )
    for argument, holds, expected, got in (
        ("op", tiles, "an operator with tiles", repr(op)),
        (
            "op",
            len(combinations) <= _MOST_CANDIDATES,
            f"at most {_MOST_CANDIDATES} combinations of tiles",
            "more",
        ),
        ("workloads", workloads, "at least one", "none"),
        ("rounds", rounds >= 1, "at least 1", rounds),
        ("save", not save or tuning_path(), "false, as LATENTOPS_TUNING is empty", save),
    ):
        if not holds:
            raise ValueError(f"[tune] {argument}: expected {expected}, got {got}")

    def use(sizes: Sequence[int | None]) -> None:
        set_tiling(op, **dict(zip(tiles, sizes, strict=True)))

    def gains_on(run: Callable[[], object]) -> dict[tuple[int, ...], float]:
        """Combinations take turns, and each turn is judged against its own round."""
        calls = max(1, int(0.004 / min(_seconds(run, 1) for _ in range(2))))
        times: dict[tuple[int, ...], list[float]] = {sizes: [] for sizes in combinations}
        for _, sizes in itertools.product(range(rounds), combinations):
            use(sizes)
            times[sizes].append(_seconds(run, calls))
        return {
            sizes: statistics.median(map(operator.truediv, times[standard], own))
            for sizes, own in times.items()
        }

    standard = tuple(tile.standard for tile in tiles.values())
    after: Sequence[int | None] = [t.size if t.source == "set" else None for t in tiles.values()]
    try:
        measured = [gains_on(run) for run in workloads]
        gains = {
            sizes: statistics.geometric_mean(each[sizes] for each in measured)
            for sizes in combinations
        }
        best = max(gains, key=gains.__getitem__)
        best = best if gains[best] >= _LEAST_GAIN else standard
        use(best)
        if save:
            _native.save_tuning(op)
        after = [None] * len(tiles) if save else best
    finally:
        use(after)
    return gains[best]

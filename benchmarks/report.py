"""What every benchmark shares: its options, and its figures beside their targets."""

import argparse
import datetime
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

import latentops as lo
import machine
import results

console = Console(width=120, highlight=False, markup=False)


@dataclass
class Figure:
    """A row of a table in docs/performance.md. Its target is shown here, and never saved."""

    table: str
    row: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    def verdict(self) -> tuple[str, str]:
        if self.at_least is not None:
            return f"at least {self.at_least:g}", "met" if self.value >= self.at_least else "MISSED"
        if self.at_most is not None:
            return f"at most {self.at_most:g}", "met" if self.value <= self.at_most else "MISSED"
        return "", ""


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive count, got {text}")
    return int(text)


def parser_for(description: str | None, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=positive, nargs="+", default=[1, 2][: os.cpu_count()])
    parser.add_argument("--rounds", type=positive, default=rounds, help="turns for each contestant")
    parser.add_argument(
        "--json", type=Path, help="save the figures there, and leave the docs alone"
    )
    parser.add_argument(
        "--cpu", default=machine.cpu_name(), help="its name, if a virtual machine hides the model"
    )
    return parser


def figures_table(figures: Iterable[Figure]) -> Table:
    table = Table("figure", "reached", "target", "", box=box.SIMPLE_HEAD)
    for figure in figures:
        table.add_row(figure.row, results.as_text(figure.value), *figure.verdict())
    return table


def save(figures: Iterable[Figure], facts: Mapping[str, str], path: Path) -> None:
    tables: dict[str, dict[str, float]] = {}
    for figure in figures:
        tables.setdefault(figure.table, {})[figure.row] = figure.value
    results.replace_tables(path, {"measured": str(datetime.date.today()), **facts}, tables)
    console.print(f"Wrote {path}")


def has_standard_settings() -> bool:
    """Whether the instruction set is uncapped, streaming is automatic and no tile is tuned."""
    tiles = [tile for op in lo.list_ops() for tile in lo.tiling(op).values()]
    return (
        not os.environ.get("LATENTOPS_ISA")
        and lo.info()["streaming"] == "auto"
        and all(tile.size == tile.standard for tile in tiles)
    )


def finish(
    figures: list[Figure],
    parser: argparse.ArgumentParser,
    options: argparse.Namespace,
    free: Iterable[str] = (),
) -> None:
    """Print the figures. A standard run also replaces this CPU's last, and the docs' tables.

    A run is standard if the library has its own settings, and only `free` options were changed.
    """
    facts = machine.describe(options.cpu)
    console.print(", ".join(f"{name}: {value}" for name, value in facts.items()))
    console.print(figures_table(figures))
    changed = [
        name
        for name, value in vars(options).items()
        if value != parser.get_default(name) and name not in (*free, "cpu")
    ]
    if options.json is not None:
        save(figures, facts, options.json)
    elif changed or not has_standard_settings():
        console.print("Not saved, as only standard runs can be compared. --json saves any run.")
    else:
        save(figures, facts, results.path_for(facts["cpu"]))
        results.update_docs()
        console.print("Updated the docs' tables")

"""Keeps each CPU's last figures, and makes the docs' tables from them.

A file in results/ maps each table's name to its figures, and to the facts of their run.
Run this script to make the tables again.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).with_name("results")
PAGES = [
    Path(__file__).parents[1] / "docs" / name
    for name in ("performance.md", "weights.md", "loading.md", "tutorial.md")
]
GRID = " / "
_TABLE = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def path_for(cpu: str) -> Path:
    return FOLDER / f"{'-'.join(re.findall('[a-z0-9]+', cpu.lower()))}.json"


def _read(path: Path) -> dict[str, Any]:
    tables: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    return tables


def _write(path: Path, text: str) -> None:
    """Whole or not at all, since the file holds other runs' figures too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".new")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def replace_tables(
    path: Path, facts: Mapping[str, str], tables: Mapping[str, Mapping[str, float]]
) -> None:
    saved = _read(path) if path.exists() else {}
    for name, rows in tables.items():
        saved[name] = {**facts, "figures": {row: float(f"{x:.4g}") for row, x in rows.items()}}
    _write(path, json.dumps(saved, indent=1, ensure_ascii=False) + "\n")


def as_text(value: float) -> str:
    """Runs differ by a few percent, so more digits would say nothing."""
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}" if value >= 4 else f"{value:.2f}"


def _markdown(lines: list[list[str]]) -> str:
    return "".join(
        f"| {' | '.join(cell.replace('|', '&#124;') for cell in line)} |\n" for line in lines
    )


def _heading(run: Mapping[str, Any]) -> str:
    return f"{run['cpu']}, `{run['isa']}`"


def _grid(run: Mapping[str, Any]) -> str:
    cells = {tuple(name.split(GRID)): as_text(value) for name, value in run["figures"].items()}
    rows, columns = (dict.fromkeys(cell[i] for cell in cells) for i in (0, 1))
    return _markdown(
        [
            [f"{_heading(run)}, {run['measured']}", *columns],
            ["---", *["---:"] * len(columns)],
            *([row, *(cells.get((row, column), "") for column in columns)] for row in rows),
        ]
    )


def table_of(name: str, runs: list[dict[str, Any]]) -> str:
    """A column for each CPU that has run it. The one with the most rows comes first.

    If the figures are named by a row, GRID and a column, each CPU has such a table of its own.
    """
    columns = sorted((run[name] for run in runs if name in run), key=lambda c: -len(c["figures"]))
    if not columns:
        return "Nothing has been measured yet.\n"
    if all(GRID in row for row in columns[0]["figures"]):
        return "\n".join(map(_grid, columns))
    rows = dict.fromkeys(row for column in columns for row in column["figures"])
    lines = [
        ["", *map(_heading, columns)],
        ["---", *["---:"] * len(columns)],
        *(
            [row, *(as_text(c["figures"][row]) if row in c["figures"] else "" for c in columns)]
            for row in rows
        ),
        ["Measured", *(column["measured"] for column in columns)],
    ]
    return _markdown(lines)


def with_tables(page: str, folder: Path = FOLDER) -> str:
    runs = [_read(path) for path in sorted(folder.glob("*.json"))]
    return _TABLE.sub(lambda found: found[1] + table_of(found[2], runs) + found[3], page)


def update_docs() -> None:
    for page in PAGES:
        _write(page, with_tables(page.read_text(encoding="utf-8")))


if __name__ == "__main__":
    update_docs()

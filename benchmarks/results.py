"""Keeps each CPU's last figures, and makes the tables of docs/performance.md from them.

A file in results/ maps each table's name to its figures, and to the facts of their run.
Run this script to make the tables again.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).with_name("results")
DOCS = Path(__file__).parents[1] / "docs" / "performance.md"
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


def table_of(name: str, runs: list[dict[str, Any]]) -> str:
    """A column for each CPU that has run it. The one with the most rows comes first."""
    columns = sorted((run[name] for run in runs if name in run), key=lambda c: -len(c["figures"]))
    if not columns:
        return "Nothing has been measured yet.\n"
    rows = dict.fromkeys(row for column in columns for row in column["figures"])
    lines = [
        ["", *(f"{column['cpu']}, `{column['isa']}`" for column in columns)],
        ["---", *["---:"] * len(columns)],
        *(
            [row, *(as_text(c["figures"][row]) if row in c["figures"] else "" for c in columns)]
            for row in rows
        ),
        ["Measured", *(column["measured"] for column in columns)],
    ]
    return "".join(
        f"| {' | '.join(cell.replace('|', '&#124;') for cell in line)} |\n" for line in lines
    )


def with_tables(page: str, folder: Path = FOLDER) -> str:
    runs = [_read(path) for path in sorted(folder.glob("*.json"))]
    return _TABLE.sub(lambda found: found[1] + table_of(found[2], runs) + found[3], page)


def update_docs() -> None:
    _write(DOCS, with_tables(DOCS.read_text(encoding="utf-8")))


if __name__ == "__main__":
    update_docs()

"""Follows docs/tutorial.md as a reader would, for its test and for the plug-ins' benchmark."""

import re
from collections.abc import Callable
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"


def _apply(diff: str, folder: Path) -> None:
    for name, lines in re.findall(r"@@ (\S+)\n((?:[-+].*\n)+)", diff):
        old, new = (
            "\n".join(line[1:] for line in lines.splitlines() if line[0] == sign) for sign in "-+"
        )
        text = (folder / name).read_text(encoding="utf-8")
        if text.count(old) != 1:
            raise ValueError(f"{name} should have this once: {old}")
        (folder / name).write_text(text.replace(old, new), encoding="utf-8")


def tuning_figures(printed: str) -> list[tuple[float, float]]:
    """Return the microseconds and the share of the ceiling, at each step of tuning."""
    lines = re.findall(r"^swiglu +200 +\S+ +(\S+) .* (\d+)% of ", printed, re.M)
    return [(float(us), float(share)) for us, share in lines]


def follow(folder: Path, run: Callable[[str], str]) -> list[str]:
    """Make the page's edits and files in `folder`, and return what `run` gives for each script."""
    printed = []
    for kind, code in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.S):
        if kind == "sh":
            printed.append(run(code))
        elif kind == "diff":
            _apply(code, folder)
        elif kind == "python":  # Its first line is a comment with the file's name.
            (folder / code.split()[1]).write_text(code, encoding="utf-8")
        elif not any(code in each.read_text(encoding="utf-8") for each in folder.glob("*/src/*")):
            raise ValueError(f"the page shows code that is in none of its projects: {code}")
    return printed

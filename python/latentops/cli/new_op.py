"""`latentops new-op`: copies a scaffold, which is a working project, under another name."""

import contextlib
import keyword
import os
import re
import shlex
from pathlib import Path

import latentops as lo
from latentops.cli.errors import UsageError

_SCAFFOLD = Path(__file__).parents[1] / "scaffold"
# Each folder of files, and the name that the operator has in them.
KINDS = {"elementwise": "gated_tanh", "rowwise": "scaled_softmax"}
_COMMON = {"common": "my_op"}
_LONGEST_NAME = 64 - len("_backward")
# torch takes these for itself.
_RESERVED = {"name", "self"}


def _check_name(name: str) -> None:
    is_identifier = re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) and len(name) <= _LONGEST_NAME
    if not is_identifier or keyword.iskeyword(name) or name in _RESERVED:
        raise UsageError(
            f"NAME: expected an identifier (a letter, then letters, digits or underscores; at most"
            f" {_LONGEST_NAME}; no keyword), got {name!r}"
        )
    if {name, f"{name}_backward"} & lo.list_ops().keys():
        raise UsageError(f"NAME: expected a name that is free, got {name!r}, which an operator has")


def _cmake_text(text: str) -> str:
    """Return a bracket argument, in which nothing is special."""
    fence = "=" * (text.count("=") + 1)
    return f"[{fence}[{text}]{fence}]"


def _files(name: str, kind: str) -> dict[Path, str]:
    files = {}
    for folder, placeholder in {**_COMMON, kind: KINDS[kind]}.items():
        for source in sorted((_SCAFFOLD / folder).rglob("*")):
            if source.is_file() and "__pycache__" not in source.parts:
                text = source.read_text().replace(placeholder, name)
                path = str(source.relative_to(_SCAFFOLD / folder)).replace(placeholder, name)
                files[Path(path)] = text.replace("@INSTALLED@", _cmake_text(str(lo.cmake_dir())))
    return files


def _write_all(files: dict[Path, str]) -> None:
    """After a failure, nothing that this has made is left."""
    with contextlib.ExitStack() as undo:
        for path, text in files.items():
            for folder in reversed(path.parents):
                if not folder.is_dir():
                    folder.mkdir()
                    undo.callback(folder.rmdir)
            with path.open("x", encoding="utf-8", errors="surrogateescape") as file:
                undo.callback(path.unlink)
                file.write(text)
        undo.pop_all()


def run_new_op(name: str, folder: Path, kind: str) -> int:
    _check_name(name)
    files = {folder / path: text for path, text in _files(name, kind).items()}
    if taken := [str(path) for path in files if os.path.lexists(path)]:
        raise UsageError(
            f"DIR: nothing was written, as these files exist already: {', '.join(taken)}"
        )
    try:
        _write_all(files)
    except OSError as error:
        raise UsageError(f"DIR: nothing was written: {error}") from error
    print(*files, sep="\n")
    there = shlex.quote(str(folder.absolute()))  # which cd cannot take for an option
    print(f"\nNext: cd {there} && cmake -B build && cmake --build build && pytest")
    return 0

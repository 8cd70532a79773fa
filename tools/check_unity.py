"""Fails if a source uses a name that is private to another source of its group.

A group is compiled as one file (cmake/objects.cmake). There the anonymous namespace of one source
can hide a name that a later source means, and the compiler says nothing.

Usage: check_unity.py BUILD_FOLDER
"""

import json
import shlex
import subprocess
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from clang import cindex

NAMESPACES = (cindex.CursorKind.NAMESPACE, cindex.CursorKind.NAMESPACE_ALIAS)


def file_of(cursor: cindex.Cursor) -> str:
    return cursor.location.file.name if cursor.location.file else ""


def captured_names(group: str, command: list[str]) -> Iterator[str]:
    builtins = subprocess.check_output([command[0], "-print-file-name=include"], text=True).strip()
    flags = [flag for flag in command if flag.startswith(("-I", "-D", "-std"))]
    flags += [f"-isystem{path}" for flag, path in pairwise(command) if flag == "-isystem"]
    # Clang cannot read GCC's intrinsics. It reports that, and goes on.
    unit = cindex.Index.create().parse(group, [*flags, "-isystem", builtins, "-ferror-limit=0"])
    for fatal in (each for each in unit.diagnostics if each.severity == each.Fatal):
        yield f"{group} could not be read: {fatal}"
    for top in unit.cursor.get_children():
        if not file_of(top).endswith(".cc"):
            continue
        for use in top.walk_preorder():
            declared = use.referenced
            if (
                declared is not None
                and file_of(declared).endswith(".cc")
                and file_of(use) not in ("", file_of(declared))
                and declared.kind not in NAMESPACES
                and declared.linkage != cindex.LinkageKind.EXTERNAL
            ):
                where = f"{file_of(use)}:{use.location.line}"
                yield f"{where}: '{declared.spelling}' is private to {file_of(declared)}"


def main(build: Path) -> int:
    groups = {
        entry["file"]: shlex.split(entry["command"])
        for entry in json.loads((build / "compile_commands.json").read_text())
        if "/Unity/" in entry["file"] and "nanobind-static" not in entry["file"]
    }
    if not groups:
        sys.exit(f"{build} compiles no sources in groups")
    found = {problem for group in groups.items() for problem in captured_names(*group)}
    sys.stderr.writelines(f"{problem}\n" for problem in sorted(found))
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

"""The `latentops` command."""

import argparse
import json
import sys
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

import latentops as lo
from latentops.cli.demo import run_demo
from latentops.cli.selftest import run_selftest


def _show_info(options: argparse.Namespace) -> int:
    facts = lo.info() | {"operators": list(lo.list_ops()), "cmake_dir": str(lo.cmake_dir())}
    if options.json:
        print(json.dumps(facts, indent=2))
        return 0
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in facts.items():
        table.add_row(name, Text(", ".join(value) if isinstance(value, list) else str(value)))
    Console().print(table)
    return 0


def _show_cmake_dir(_: argparse.Namespace) -> int:
    print(lo.cmake_dir())
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="latentops", description=lo.__doc__)
    parser.add_argument("--version", action="version", version=f"latentops {lo.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    demo = commands.add_parser("demo", help="check and time the fused cache write against NumPy")
    demo.set_defaults(run=lambda _: run_demo(Console()))

    selftest = commands.add_parser("selftest", help="compare a device with the float64 reference")
    selftest.add_argument("--device", choices=["cpu", "cuda", "npu"], default="cpu")
    selftest.set_defaults(run=lambda options: run_selftest(Console(), options.device))

    info = commands.add_parser("info", help="show this build, and how it runs on this machine")
    info.add_argument("--json", action="store_true", help="print JSON")
    info.set_defaults(run=_show_info)

    cmake = commands.add_parser("cmake-dir", help="print the value for CMake's latentops_DIR")
    cmake.set_defaults(run=_show_cmake_dir)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if "run" not in options:
        parser.print_help()
        return 0
    try:
        lo.info()
    except ValueError as error:  # A LATENTOPS_* variable holds something that it cannot.
        print(f"latentops: {error}", file=sys.stderr)
        return 2
    status: int = options.run(options)
    return status

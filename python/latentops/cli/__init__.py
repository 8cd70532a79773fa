"""The `latentops` command."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

import latentops as lo
from latentops import _native
from latentops.cli.demo import run_demo
from latentops.cli.errors import UsageError
from latentops.cli.new_op import KINDS, run_new_op
from latentops.cli.profile import run_profile
from latentops.cli.selftest import run_selftest
from latentops.cli.tune import run_tune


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


def _show_pkg_config_dir(_: argparse.Namespace) -> int:
    print(lo.pkg_config_dir())
    return 0


def _run_chat(options: argparse.Namespace) -> int:
    try:
        from latentops.cli.chat import run_chat

        return run_chat(options)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"chat needs {error.name}: pip install 'latentops[transformers]'"
        ) from None


def _add_chat(add: Callable[..., argparse.ArgumentParser]) -> None:
    chat = add("chat", help="talk with a model; each line of the input is a turn")
    chat.add_argument("model", metavar="MODEL", help="a .gguf file, a folder, or a name on the hub")
    chat.add_argument("--weights", help="repack as q4_0, q8_0, bf16, fp16 or fp32")
    chat.add_argument("--cache-format", help="for a model with MLA, such as int8_tiled")
    chat.add_argument("--system", metavar="TEXT", help="the system prompt")
    chat.add_argument("--temperature", type=float, help="0 is greedy; by default the model's own")
    chat.add_argument("--max-tokens", type=int, default=2048, help="in one reply")
    chat.set_defaults(run=_run_chat)


def _add_kit_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    new_op = add("new-op", help="write a plug-in project with one working operator")
    new_op.add_argument("name", metavar="NAME", help="the operator's, as in latentops.ops.NAME")
    new_op.add_argument("folder", metavar="DIR", type=Path)
    new_op.add_argument(
        "--kind",
        choices=list(KINDS),
        default="elementwise",
        help="a gated activation (the default), or a softmax along rows",
    )
    new_op.set_defaults(run=lambda options: run_new_op(options.name, options.folder, options.kind))

    profile = add("profile", help="run a Python script, and report its calls of operators")
    profile.add_argument("-o", "--trace", type=Path, help="save Chrome trace JSON there")
    profile.add_argument("--plot", type=Path, help="draw a roofline there")
    profile.add_argument("--each-call", action="store_true", help="print a line for each call")
    profile.add_argument(
        "--max-calls", type=int, default=_native.STANDARD_CALLS, help="the most to keep"
    )
    profile.add_argument("script")
    profile.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    profile.set_defaults(run=run_profile)

    tune = add("tune", help="time the operators' tile sizes on this machine, and save the best")
    tune.add_argument("ops", metavar="OP", nargs="*", help="by default, every built-in with tiles")
    tune.add_argument("--show", action="store_true", help="only print the sizes in use")
    tune.set_defaults(run=lambda options: run_tune(Console(), options.ops, options.show))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="latentops", description=lo.__doc__)
    parser.add_argument("--version", action="version", version=f"latentops {lo.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    demo = commands.add_parser(
        "demo", help="check and time a cache write, attention and a linear layer"
    )
    demo.set_defaults(run=lambda _: run_demo(Console()))

    _add_chat(commands.add_parser)

    selftest = commands.add_parser("selftest", help="compare a device with the float64 reference")
    selftest.add_argument("--device", choices=["cpu", "cuda", "npu"], default="cpu")
    selftest.set_defaults(run=lambda options: run_selftest(Console(), options.device))

    info = commands.add_parser("info", help="show this build, and how it runs on this machine")
    info.add_argument("--json", action="store_true", help="print JSON")
    info.set_defaults(run=_show_info)

    cmake = commands.add_parser("cmake-dir", help="print the value for CMake's latentops_DIR")
    cmake.set_defaults(run=_show_cmake_dir)
    pkg_config = commands.add_parser("pkg-config-dir", help="print the value for PKG_CONFIG_PATH")
    pkg_config.set_defaults(run=_show_pkg_config_dir)
    _add_kit_commands(commands.add_parser)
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
    try:
        status: int = options.run(options)
    except UsageError as error:
        print(f"latentops: {error}", file=sys.stderr)
        return 2
    return status

"""`latentops profile`: a whole script under the profiler."""

import argparse
import importlib
import os
import runpy
import sys
import threading
from pathlib import Path

import latentops as lo
from latentops.cli.errors import UsageError


def _check(options: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail only after the script has run."""
    if not Path(options.script).is_file():
        raise UsageError(f"script: expected a file, got {options.script!r}")
    for name in ("trace", "plot"):
        path: Path | None = getattr(options, name)
        if path is None:
            continue
        if (
            path.is_dir()
            or not path.parent.is_dir()
            or not os.access(path if path.exists() else path.parent, os.W_OK)
        ):
            raise UsageError(f"--{name}: expected a file that can be written, got {str(path)!r}")
        if path.exists() and path.samefile(options.script):
            raise UsageError(f"--{name}: expected another file than the script, got {str(path)!r}")
    if options.plot:
        figure = importlib.import_module("latentops._roofline").Figure()
        if options.plot.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
            raise UsageError(
                f"--plot: expected a suffix such as .svg or .png, got {str(options.plot)!r}"
            )


def run_profile(options: argparse.Namespace) -> int:
    try:
        _check(options)
        profile = lo.profile(max_calls=options.max_calls)
    except (ImportError, ValueError) as error:
        raise UsageError(error) from error
    # The script may change the working folder, or fork.
    trace, plot = (path and path.absolute() for path in (options.trace, options.plot))
    process = os.getpid()
    sys.argv = [options.script, *options.arguments]
    sys.path.insert(0, str(Path(options.script).resolve().parent))
    try:
        with profile:
            try:
                runpy.run_path(options.script, run_name="__main__")
            finally:
                # As the interpreter does at exit: tell thread pools to stop, and wait for all.
                vars(threading)["_shutdown"]()
    finally:
        if os.getpid() == process:
            print(profile.table(each_call=options.each_call), end="")
            if trace:
                profile.save(trace)
            if plot:
                profile.plot(plot)
    return 0

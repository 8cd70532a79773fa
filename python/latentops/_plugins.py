"""Loads plug-ins: by path, and those that installed packages announce."""

import importlib.metadata
import os
import warnings

from latentops import _native, ops

ENTRY_POINTS = "latentops.plugins"


def load_plugin(path: str | os.PathLike[str], *, replace: bool = False) -> list[str]:
    """Register a plug-in's operators, all or none, and return their names.

    Each is then `latentops.ops.<name>` and `torch.ops.latentops.<name>`. With `replace`, a rebuilt
    plug-in takes over its own operators, if their schemas are unchanged.
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"[load_plugin] path: expected a path, got {type(path).__name__}")
    names = _native.load_plugin(os.fsencode(path), bool(replace))
    for name in names:
        getattr(ops, name)
    return names


def load_entry_points() -> None:
    """Each names a path, or a function that returns one."""
    for point in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            found = point.load()
            load_plugin(found() if callable(found) else found)
        except Exception as error:  # One broken package must not take latentops with it.
            warnings.warn(
                f"[latentops] the plug-in {point.name} was not loaded: {error}", stacklevel=1
            )

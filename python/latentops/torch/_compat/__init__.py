"""Workarounds for faults in torch's compiler. They use its private names, and so fail closed.

Each is a module that is imported right after the part of torch that it concerns. If that import
fails, or LATENTOPS_TORCH_WORKAROUNDS=0 prevents it, whatever would need the workaround is refused.
"""

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from latentops._imports import import_after

_SWITCH = "LATENTOPS_TORCH_WORKAROUNDS"
if (_setting := os.environ.get(_SWITCH, "")) not in ("", "0", "1"):
    raise ValueError(f"{_SWITCH}: expected 0 or 1, got {_setting!r}")
_IS_ON = _setting != "0"
_FOR_WRITES = {
    "_aliases": "torch._dynamo",
    "_slices": "torch._dynamo",
    "_offsets": "torch._inductor.lowering",
}


def install() -> None:
    for name, part in _FOR_WRITES.items() if _IS_ON else ():
        import_after(part, f"{__name__}.{name}")


def _why_missing() -> str | None:
    """Say why a workaround for writes is neither in place nor waiting for its part of torch."""
    if not _IS_ON:
        return f"{_SWITCH} has switched them off"
    for name, part in _FOR_WRITES.items():
        if f"{__name__}.{name}" not in sys.modules and (
            part in sys.modules or importlib.util.find_spec(part) is None
        ):
            return f"the one for {name[1:]} does not fit torch {torch.__version__}"
    return None


def size_hint(size: int | torch.SymInt) -> int | None:
    """Return a symbolic size's present value, without tying the compiled code to it."""
    hint = size if isinstance(size, int) else size.node.hint
    return hint if isinstance(hint, int) else None


def _is_whole(tensor: torch.Tensor) -> bool:
    size = size_hint(tensor.numel() * tensor.itemsize)
    return size is not None and size == size_hint(tensor.untyped_storage().nbytes())


def check_writes(op: str, written: Mapping[str, torch.Tensor]) -> None:
    """Call with the fake tensors that an operator writes. It refuses what torch may misplace."""
    if written and (reason := _why_missing()):
        for name, tensor in written.items():
            if not (tensor.is_meta or _is_whole(tensor)):
                raise ValueError(
                    f"[{op}] {name}: expected a whole tensor, got a view of a larger one. torch's"
                    f" compiler misplaces such a write without our workarounds, and {reason}."
                )
    if written and (aliases := sys.modules.get(f"{__name__}._aliases")):
        aliases.watch(op, written)


@functools.cache
def dict_tagger() -> Callable[[dict[Any, Any]], int] | None:
    """Return what gives a dict's tag. Without it the caller must compare items, which is slower."""
    with contextlib.suppress(ImportError):
        return importlib.import_module(f"{__name__}._dict_tags").dict_version if _IS_ON else None
    return None


def guard_hooks() -> None:
    """Call from a back end. Make Dynamo compile again when a module gets its first hook."""
    if _IS_ON:
        with contextlib.suppress(AttributeError, ImportError):
            importlib.import_module(f"{__name__}._hooks").guard_empty_tables()
            return
    if torch._dynamo.config.skip_nnmodule_hook_guards:
        raise RuntimeError(
            "[optimize] torch.compile would ignore a hook that is added later, and our workaround"
            " is off or does not fit this torch."
            " Set torch._dynamo.config.skip_nnmodule_hook_guards = False."
        )

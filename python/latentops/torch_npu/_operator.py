"""What every operator here shares: NPU tensors go to the vendor, and errors use its names."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, ParamSpec, TypeVar

import torch

from latentops.torch_npu._checks import refuse

P = ParamSpec("P")
R = TypeVar("R")

# The vendor takes these as lists of integers, for which a CPU tensor will do.
_HOST_LISTS = ("actual_seq_lengths", "actual_seq_lengths_kv", "actual_seq_qlen", "actual_seq_kvlen")


def vendor() -> Any:
    import torch_npu

    if torch_npu.__name__ != "torch_npu":
        raise ImportError("NPU tensors need the vendor's torch_npu, but latentops has its name")
    return torch_npu


def on_npu(op: str, arguments: Mapping[str, Any]) -> bool:
    """Whether the tensors are on an NPU. If one is, all must be on that one."""
    devices = [
        (name, each.device)
        for name, value in arguments.items()
        for each in (value if isinstance(value, (list, tuple)) else [value])
        if hasattr(each, "device") and getattr(each, "ndim", None) != 0  # NumPy's numbers have one.
    ]
    npus = [(name, device) for name, device in devices if getattr(device, "type", "") == "npu"]
    if not npus:
        return False
    first, npu = npus[0]
    for name, device in devices:
        if device != npu and name not in _HOST_LISTS:
            raise TypeError(f"[{op}] {name}: expected device {npu}, as {first}, got {device}")
    return True


def respelled(op: str, error: Exception, names: Mapping[str, str]) -> Exception:
    """Rename the argument that leads a message, and those in it that are no plain words."""
    message = re.sub(r"^\[\w+\] ", "", str(error))
    message = re.sub(r"^\w+(?=:)|\w+_\w+", lambda m: names.get(m[0], m[0]), message)
    return type(error)(f"[{op}] {message}")


def operator(
    *,
    names: Mapping[str, str] | None = None,
    unsupported: Collection[str] = (),
    is_traced: bool = False,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a function the CPU's side of the vendor's operator of the same name.

    Args:
        names: For an argument of the code below the function, what the caller knows it as.
        unsupported: Keywords that are refused off an NPU, unless they have their defaults.
        is_traced: Whether torch.compile may look inside. A function that reads lengths or indices
            in Python would be cut into many graphs, and compiled again for each length.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        op, parameters = function.__name__, inspect.signature(function).parameters
        in_order = tuple(parameters)
        defaults = {name: parameters[name].default for name in unsupported}
        run: Callable[P, R] = function if is_traced else torch.compiler.disable(function)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            # Not zip, which torch 2.8 cannot trace where the lengths differ.
            named = {name: args[i] for i, name in enumerate(in_order[: len(args)])}
            if on_npu(op, {**named, **kwargs}):
                # Only what the caller gave: older versions of the vendor's lack some keywords.
                result: R = getattr(vendor(), op)(*args, **kwargs)
                return result
            try:
                for name, default in defaults.items():
                    value = kwargs.get(name, default)
                    if hasattr(value, "shape") or value != default:
                        refuse(name, f"{default} (nothing else is implemented)", value)
                return run(*args, **kwargs)
            except (TypeError, ValueError, IndexError) as error:
                raise respelled(op, error, names or {}) from None

        return call

    return decorate

"""Sends a call straight to the kernel, or through torch.ops when torch has to see it."""

from collections.abc import Callable
from typing import Any

from latentops import _native


def _never() -> bool:
    return False


def _no_torch() -> None:
    pass


# latentops.torch fills in these three.
is_dynamo_tracing: Callable[[], bool] = _never
tell_torch_of_new_operators: Callable[[], None] = _no_torch
through_torch: dict[str, Callable[..., Any]] = {}


def operator(name: str) -> Callable[..., Any]:
    """Return a function of the schema's arguments. It allocates the outputs that are None."""
    direct = _native.direct(name)

    def call(*values: Any) -> Any:
        if not is_dynamo_tracing():
            results = direct(*values)
            if results is not NotImplemented:
                return results
        if name not in through_torch:
            raise TypeError(
                f"[{name}] tracing, autocast, meta tensors and subclasses need torch 2.8 or later"
            )
        return through_torch[name](*values)

    return call

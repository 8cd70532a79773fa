"""transformers' `generate`, with each of its steps optimised."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from latentops.graph._arguments import ArgumentError
from latentops.graph._capture import CaptureError
from latentops.graph._planner import Planner, warn_of_original

# A prompt, the steps after it and a window that has filled each need a plan. Many more mean that
# something other than a size changes with each token.
_MOST_PLANS_FOR_ONE_TEXT = 8


@functools.cache
def _class_of_stand_ins(kind: type) -> Any:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._step(*args, **kwargs)

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (kind,), {"__slots__": ["_step"], "__call__": call, **names})


def _stand_in_for(model: Any, step: Callable[..., Any]) -> Any:
    """Return an object with the model's methods and its very attributes, whose call is `step`."""
    stand_in = object.__new__(_class_of_stand_ins(model.__class__))
    object.__setattr__(stand_in, "__dict__", vars(model))
    object.__setattr__(stand_in, "_step", step)
    return stand_in


class _Steps:
    """Those of one text. Where they cannot be planned, they are the original's."""

    def __init__(self, model: torch.nn.Module, planner: Planner) -> None:
        self._model, self._planner = model, planner
        self._most_plans = planner.plans_made + _MOST_PLANS_FOR_ONE_TEXT
        self.count = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.count += 1
        planner, original = self._planner, functools.partial(self._model, *args, **kwargs)
        if planner.plans_made > self._most_plans:
            planner.why_not_generate = "each of its steps needs a plan of its own"
        lasting = reason = planner.why_not_generate
        if reason is None:
            try:
                return planner.run(args, kwargs, original, all_vary=True)
            except CaptureError as error:
                lasting = reason = f"torch.export cannot follow it: {error.reason}"
            except ArgumentError as error:
                reason = str(error).removeprefix("[optimize] ")
        result = original()  # If this raises too, the fault is the call's and not the model's.
        planner.why_not_generate = lasting
        warn_of_original(reason)
        return result


def generate(fast: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the `generate` of an optimised model's original."""
    steps = _Steps(fast.original, fast._planner)
    result = _stand_in_for(fast.original, steps).generate(*args, **kwargs)
    if steps.count == 0:
        warn_of_original("its generate calls another module; optimise that one instead")
    return result

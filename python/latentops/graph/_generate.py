"""transformers' `generate`, with each of its steps optimised."""

import copy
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


def optimised_generate(model: torch.nn.Module, planner: Planner) -> Callable[..., Any]:
    """Return the model's `generate`. Where its steps cannot be planned, they are the original's."""
    method: Any = model.generate

    @functools.wraps(method)
    def generate(*args: Any, **kwargs: Any) -> Any:
        most_plans = planner.plans_made + _MOST_PLANS_FOR_ONE_TEXT
        has_stepped = False

        def step(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_stepped
            has_stepped = True
            original = functools.partial(model, *args, **kwargs)
            if planner.plans_made > most_plans:
                planner.why_not_generate = "each of its steps needs a plan of its own"
            if planner.why_not_generate is None:
                try:
                    return planner.run(args, kwargs, original, all_vary=True)
                except CaptureError as error:
                    planner.why_not_generate = f"torch.export cannot follow it: {error.reason}"
                except ArgumentError as error:
                    warn_of_original(str(error).removeprefix("[optimize] "))
                    return original()
            warn_of_original(planner.why_not_generate)
            return original()

        # A shallow copy has the model's class, submodules and configuration. Only its calls differ,
        # by the attribute that `Module.compile` sets.
        stand_in: Any = copy.copy(model)
        stand_in._compiled_call_impl = step
        result = stand_in.generate(*args, **kwargs)
        if not has_stepped:
            warn_of_original("its generate calls another module; optimise that one instead")
        return result

    return generate

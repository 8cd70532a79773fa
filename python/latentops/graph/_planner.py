"""Keeps a plan for each kind of call, and knows the calls that no plan can serve."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from latentops import _native
from latentops.graph._arguments import Arguments
from latentops.graph._plan import Plan, Settings, Shared
from latentops.graph._report import Report
from latentops.graph._stages import TRACING
from latentops.graph._state import State, as_module

_MOST_PLANS = 32


def warn_of_original(reason: str) -> None:
    warnings.warn(f"[optimize] running the original model, as {reason}", stacklevel=6)


def _is_traced() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._get_tracing_state() is not None


class Planner:
    def __init__(self, model: Callable[..., Any], settings: Settings) -> None:
        self.original, self.settings = model, settings
        self.report: Report | None = None
        self.reset()

    def reset(self) -> None:
        with TRACING:
            self._module = as_module(self.original)
            self._plans: OrderedDict[Any, Plan] = OrderedDict()
            self._shared = Shared()
            self.state = State(self._module)

    def plan_for(self, arguments: Arguments) -> Plan:
        with TRACING, torch.no_grad():
            if not self.state.is_current():
                self.reset()
            key = arguments.key(self.state.storages), _native.isa()
            if key not in self._plans:
                self._plans[key] = Plan(self._module, arguments, self.settings, self._shared)
            self._plans.move_to_end(key)
            if len(self._plans) > _MOST_PLANS:
                self._plans.popitem(last=False)
                warnings.warn(
                    f"[optimize] has planned over {_MOST_PLANS} kinds of call, and each new one"
                    " takes seconds. Keep sizes fixed, and pass numbers that change as tensors.",
                    stacklevel=1,
                )
            self.report = self._plans[key].report
            return self._plans[key]

    def _obstacle(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
        if self.state.is_training():
            return "the model is in training mode"
        if torch._C._is_any_autocast_enabled():
            return "autocast is on (pass precision= instead)"
        if torch.is_grad_enabled() and self.state.needs_gradients(args, kwargs):
            return "gradients are on (call it under torch.no_grad())"
        if torch.autograd.forward_ad._current_level >= 0:
            return "forward-mode gradients are on"
        if torch._C._are_functorch_transforms_active():
            return "a transform of torch.func is on"
        return None

    def run(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], original: Callable[[], Any]
    ) -> Any:
        """`original` makes the same call of the model as it is."""
        if torch.compiler.is_dynamo_compiling() or _is_traced():
            return original()  # A tracer has to see torch's operators.
        if (reason := self._obstacle(args, kwargs)) is None:
            arguments = Arguments(args, kwargs)
            plan = self.plan_for(arguments)
            if not (plan.enables_gradients and self.state.needs_gradients(args, kwargs)):
                with torch.no_grad():
                    return plan(arguments.tensors)
            reason = "it turns gradients on"
        warn_of_original(reason)
        return original()

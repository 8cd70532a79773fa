"""Keeps a plan for each kind of call, and knows the calls that no plan can serve."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.modules import module as modules

from latentops import _native
from latentops.graph._arguments import Arguments
from latentops.graph._capture import SideEffectError
from latentops.graph._lock import TRACING
from latentops.graph._names import Names
from latentops.graph._plan import Plan, Settings, Shared
from latentops.graph._report import Report
from latentops.graph._state import State
from latentops.graph._walk import every_attribute

_MOST_PLANS = 32
_MOST_PLANS_IN_A_ROW = 4  # that changes to the model cause, before a warning


def warn_of_original(reason: str) -> None:
    warnings.warn(f"[optimize] running the original model, as {reason}", stacklevel=6)


def has_global_hooks() -> bool:
    return bool(modules._global_forward_hooks or modules._global_forward_pre_hooks)


def _is_traced() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._get_tracing_state() is not None


class Planner:
    """With `is_fixed`, nobody else holds the model, so only its weights' values can change."""

    def __init__(
        self, model: Callable[..., Any], settings: Settings, is_fixed: bool = False
    ) -> None:
        self._model, self.settings, self._is_fixed = model, settings, is_fixed
        self.report: Report | None = None
        self.reset()

    def reset(self) -> None:
        with TRACING:
            # None stands for a call that has side effects, which only the original can serve.
            self._plans: OrderedDict[Any, Plan | None] = OrderedDict()
            self._shared = Shared()
            self._keeps_changing = False
            self._names = Names()
            self.state = self._read_state()
            self._outdated: State | None = None  # the state of the last call, if it has changed
            self._plans_in_a_row = 0

    def _read_state(self) -> State:
        return State(self._model, self._names.may_read)

    def _outdate_folded_weights(self) -> None:
        self._shared.samples.assume_written()
        for plan in filter(None, self._plans.values()):
            plan.stages.release_folded()

    def follow_changes(self) -> None:
        """Bring `state` up to date, and drop whatever a change to the model has made stale."""
        with TRACING:
            self._outdated = None
            if not (self._is_fixed or self.state.is_current()):
                before, self.state = self.state, self._read_state()
                self._outdated = before
                if before.tensor_layouts != self.state.tensor_layouts:
                    self._plans, self._shared = OrderedDict(), Shared()
                elif before.snapshot.fingerprint != self.state.snapshot.fingerprint:
                    # It may have come with writes too sparse for the samples, as in a merge.
                    self._outdate_folded_weights()
            self._shared.samples.compare()

    def _new_plan(self, arguments: Arguments) -> Plan | None:
        whole = State(self._model, every_attribute)
        try:
            return Plan(whole, self._names, arguments, self.settings, self._shared)
        except SideEffectError:
            return None
        finally:
            whole.snapshot.restore(self._names.may_write)
            self.state = self._read_state()  # The trace may have named more attributes.

    def _key(self, arguments: Arguments) -> Any:
        state = self.state
        flags = self._names.has_requires_grad and state.which_require_grad()
        return state.snapshot.fingerprint, flags, arguments.key(state.storages), _native.isa()

    def _count_changes(self, needs_a_plan: bool) -> None:
        before, self._outdated = self._outdated, None
        self._plans_in_a_row = self._plans_in_a_row + 1 if before and needs_a_plan else 0
        if before and self._plans_in_a_row == _MOST_PLANS_IN_A_ROW:
            what = ", ".join(before.snapshot.changed_attributes()[:3]) or "a list, dict or global"
            warnings.warn(
                f"[optimize] is planning every call anew, which takes seconds, as {what} keeps"
                " changing. Keep what the model does not need outside it, and pass numbers that"
                " change as tensors.",
                stacklevel=1,
            )

    def plan_for(self, arguments: Arguments) -> Plan | None:
        with TRACING, torch.no_grad():
            key = self._key(arguments)
            self._count_changes(needs_a_plan=key not in self._plans)
            if (plan := self._plans.get(key)) is not None and not plan.numbers.are_current():
                del self._plans[key]
                warnings.warn(
                    "[optimize] is planning again, as a tensor that the model may read as a Python"
                    " number has changed. Register it as a buffer, or pass it as an argument.",
                    stacklevel=1,
                )
            if key not in self._plans:
                plan = self._new_plan(arguments)
                self._plans[key := self._key(arguments)] = plan
            self._plans.move_to_end(key)
            if len(self._plans) > _MOST_PLANS:
                self._plans.popitem(last=False)
                warnings.warn(
                    f"[optimize] has planned over {_MOST_PLANS} kinds of call, and each new one"
                    " takes seconds. Keep sizes and the model's attributes fixed, and pass numbers"
                    " that change as tensors.",
                    stacklevel=1,
                )
            if (plan := self._plans[key]) is not None:
                self.report = plan.report
            return plan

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
        if has_global_hooks():
            return "a hook is registered for all modules"
        return None

    def run(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], original: Callable[[], Any]
    ) -> Any:
        """`original` makes the same call of the model as it is."""
        if torch.compiler.is_dynamo_compiling() or _is_traced():
            return original()  # A tracer has to see torch's operators.
        with TRACING:
            self.follow_changes()
            plan, reason = None, self._obstacle(args, kwargs)
            if reason is None and not self._keeps_changing:
                arguments, state = Arguments(args, kwargs), self.state
                plan = self.plan_for(arguments)
                # A trace may have led to more tensors, which need gradients.
                reason = None if self.state is state else self._obstacle(args, kwargs)
        if plan is not None and reason is None:
            if not (plan.enables_gradients and self.state.needs_gradients(args, kwargs)):
                with torch.no_grad():
                    return plan(arguments.tensors)
            reason = "it turns gradients on"
        warn_of_original(reason or "a call changes a Python object, such as a hook's list")
        return original() if reason else self._run_with_side_effects(original)

    def _run_with_side_effects(self, original: Callable[[], Any]) -> Any:
        """Planning would be in vain until a call leaves the model as it was."""
        before = self.state.snapshot.fingerprint
        result = original()
        self.follow_changes()
        self._keeps_changing = self.state.snapshot.fingerprint != before
        return result

"""Keeps a plan for each kind of call, and knows the calls that no plan can serve."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as modules

from latentops import _native
from latentops.graph._arguments import Arguments
from latentops.graph._capture import SideEffectError
from latentops.graph._lock import TRACING
from latentops.graph._names import Names
from latentops.graph._plan import Layout, Plan, Shared
from latentops.graph._settings import Settings
from latentops.graph._state import State
from latentops.graph._varying import Axes, Sizes, axes_to_vary, every_axis
from latentops.graph._walk import every_attribute

_MOST_PLANS = 32
_MOST_PLANS_IN_A_ROW = 4  # that changes to the model cause, before a warning
_MOST_PLANS_OF_SIZES = 4  # in which the same axes should have varied, before a warning


def warn_of_original(reason: str) -> None:
    warnings.warn(f"[optimize] running the original model, as {reason}", stacklevel=6)


def has_global_hooks() -> bool:
    return bool(modules._global_forward_hooks or modules._global_forward_pre_hooks)


def _is_traced() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._get_tracing_state() is not None


class _Entry(NamedTuple):
    model: Any  # the keys of the model's state and of the call, without its sizes
    call: Any
    sizes: Sizes
    plan: Plan | None  # None for a call with side effects, which only the original can serve


class Planner:
    """With `is_fixed`, nobody else holds the model, so only its weights' values can change."""

    def __init__(
        self, model: Callable[..., Any], settings: Settings, is_fixed: bool = False
    ) -> None:
        self._model, self.settings, self._is_fixed = model, settings, is_fixed
        self.plans_made = 0
        self.reset()

    def reset(self) -> None:
        with TRACING:
            self._drop_plans()
            self._keeps_changing = False
            self._names = Names()
            self.state = self._read_state()
            self._outdated: State | None = None  # the state of the last call, if it has changed
            self._plans_in_a_row = 0

    def _drop_plans(self) -> None:
        self._entries: list[_Entry] = []  # in the order of their last use
        self._shared = Shared()
        self._sizes_can_vary = not self.settings.inductor  # Inductor compiles for one size.
        self.why_not_generate: str | None = None
        self.latest: Layout | None = None

    def _read_state(self) -> State:
        return State(self._model, self._names.may_read)

    def _outdate_folded_weights(self) -> None:
        self._shared.samples.assume_written()
        for entry in self._entries:
            for variant in entry.plan.variants if entry.plan else ():
                variant.stages.release_folded()

    def follow_changes(self) -> None:
        """Bring `state` up to date, and drop whatever a change to the model has made stale."""
        with TRACING:
            self._outdated = None
            if not (self._is_fixed or self.state.is_current()):
                before, self.state = self.state, self._read_state()
                self._outdated = before
                if before.tensor_layouts != self.state.tensor_layouts:
                    self._drop_plans()
                elif before.snapshot.fingerprint != self.state.snapshot.fingerprint:
                    # It may have come with writes too sparse for the samples, as in a merge.
                    self._outdate_folded_weights()
            self._shared.samples.compare()

    def _trace(self, arguments: Arguments, varying: Axes) -> Plan | None:
        whole = State(self._model, every_attribute)
        self.plans_made += 1
        try:
            return Plan(whole, self._names, arguments, varying, self.settings, self._shared)
        except SideEffectError:
            return None
        finally:
            whole.snapshot.restore(self._names.may_write)
            self.state = self._read_state()  # The trace may have named more attributes.

    def _new_plan(self, arguments: Arguments, varying: Axes) -> Plan | None:
        """Return one in which those axes vary if they can, and otherwise one for these sizes."""
        if not (varying and self._sizes_can_vary):
            return self._trace(arguments, frozenset())
        try:
            plan = self._trace(arguments, varying)
            # Whoever declares the sizes takes torch.export's rules for them.
            if self._names.use_of_real_size and not self.settings.dynamic:
                reason = self._names.use_of_real_size
            elif plan is None or plan.layout_for(arguments) is not None:
                return plan
            else:
                reason = "torch's guards do not admit their own example"
        except Exception as error:  # If the sizes were not the cause, the next trace raises too.
            reason = getattr(error, "reason", str(error))
        plan = self._trace(arguments, frozenset())
        self._sizes_can_vary = False
        warnings.warn(
            f"[optimize] plans each size on its own, which takes seconds, as {reason}", stacklevel=1
        )
        return plan

    def _keys(self, arguments: Arguments) -> tuple[Any, Any]:
        state = self.state
        flags = self._names.has_requires_grad and state.which_require_grad()
        return (state.snapshot.fingerprint, flags, _native.isa()), arguments.key(state.storages)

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

    def _find(self, arguments: Arguments) -> tuple[_Entry, Layout | None] | None:
        """Take the entry that serves the call out of the list."""
        keys = self._keys(arguments)
        for at, entry in reversed(list(enumerate(self._entries))):
            if entry[:2] != keys:
                continue
            if entry.plan is None:
                return self._entries.pop(at), None
            if not entry.plan.numbers.are_current():
                del self._entries[at]
                warnings.warn(
                    "[optimize] is planning again, as a tensor that the model may read as a Python"
                    " number has changed. Register it as a buffer, or pass it as an argument.",
                    stacklevel=1,
                )
            elif (layout := entry.plan.layout_for(arguments)) is not None:
                return self._entries.pop(at), layout
        return None

    def _make(self, arguments: Arguments, all_vary: bool) -> tuple[_Entry, Layout | None]:
        call = self._keys(arguments)[1]
        earlier = [entry.sizes for entry in self._entries if entry.call == call]
        varying = axes_to_vary(arguments, self.settings.dynamic, earlier)
        sizes = Sizes.of(arguments, every_axis(arguments) if all_vary else varying)
        plan = self._new_plan(arguments, sizes.symbolic)
        alike = {each.layouts for each in earlier if each.symbolic == sizes.symbolic}
        if len(alike - {sizes.layouts}) == _MOST_PLANS_OF_SIZES and self._sizes_can_vary:
            warnings.warn(
                "[optimize] keeps planning for new sizes, which takes seconds. The model may turn a"
                " size into a plain number, as int(n), range(n) and math.sqrt(n) do.",
                stacklevel=1,
            )
        if len(self._entries) == _MOST_PLANS:
            del self._entries[0]
            warnings.warn(
                f"[optimize] has planned over {_MOST_PLANS} kinds of call, and each new one takes"
                " seconds. Keep the model's attributes fixed, and pass numbers that change as"
                " tensors.",
                stacklevel=1,
            )
        layout = plan.layout_for(arguments) if plan else None
        return _Entry(*self._keys(arguments), sizes, plan), layout

    def plan_for(
        self, arguments: Arguments, all_vary: bool = False
    ) -> tuple[Plan | None, Layout | None]:
        """With `all_vary`, a new plan lets every size vary, and need not wait to see which do."""
        with TRACING, torch.no_grad():
            found = self._find(arguments)
            self._count_changes(needs_a_plan=found is None)
            entry, layout = found or self._make(arguments, all_vary)
            self._entries.append(entry)
            self.latest = layout or self.latest
            return entry.plan, layout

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
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        original: Callable[[], Any],
        all_vary: bool = False,
    ) -> Any:
        """`original` makes the same call of the model as it is."""
        if torch.compiler.is_dynamo_compiling() or _is_traced():
            return original()  # A tracer has to see torch's operators.
        with TRACING:
            self.follow_changes()
            plan, layout, reason = None, None, self._obstacle(args, kwargs)
            if reason is None and not self._keeps_changing:
                arguments, state = Arguments(args, kwargs), self.state
                plan, layout = self.plan_for(arguments, all_vary)
                # A trace may have led to more tensors, which need gradients.
                reason = None if self.state is state else self._obstacle(args, kwargs)
        if plan is not None and layout is not None and reason is None:
            if not (plan.enables_gradients and self.state.needs_gradients(args, kwargs)):
                with torch.no_grad():
                    return layout.run(arguments)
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

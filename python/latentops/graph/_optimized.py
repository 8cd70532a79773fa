"""The optimised model, which keeps a plan for each kind of call."""

import inspect
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from latentops import _native
from latentops.graph._arguments import Arguments
from latentops.graph._plan import Plan, Settings, Shared
from latentops.graph._report import Report
from latentops.graph._stages import TRACING
from latentops.graph._state import State, as_module

_MOST_PLANS = 32
_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


class _Planner:
    """It is no module, so the model's parameters are not found through it."""

    def __init__(self, model: torch.nn.Module, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self.report: Report | None = None
        self.reset()

    def reset(self) -> None:
        with TRACING:
            self.plans: OrderedDict[Any, Plan] = OrderedDict()
            self.shared = Shared()
            self.state = State(self.model)

    def plan_for(self, arguments: Arguments) -> Plan:
        with TRACING:
            if not self.state.is_current():
                self.reset()
            key = arguments.key(self.state.storages), _native.isa()
            if key not in self.plans:
                self.plans[key] = Plan(self.model, arguments, self.settings, self.shared)
                if len(self.plans) > _MOST_PLANS:
                    self.plans.popitem(last=False)
            self.plans.move_to_end(key)
            self.report = self.plans[key].report
            return self.plans[key]


class Optimized(torch.nn.Module):
    """Called like the model, whose weights and other attributes it shares."""

    def __init__(self, model: Any, settings: Settings) -> None:
        super().__init__()
        self.original = model
        self._planner = _Planner(as_module(model), settings)
        self.training = False

    @property
    def report(self) -> Report:
        """The report for the shapes of the latest call."""
        if self._planner.report is None:
            raise RuntimeError("[optimize] has no report yet; call the model, or give an example")
        return self._planner.report

    def reset(self) -> None:
        """Forget every plan, after a change to the model that torch does not count."""
        self._planner.reset()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack() > 0:
            return self.original(*args, **kwargs)  # A tracer has to see torch's operators.
        planner = self._planner
        if planner.state.is_training():
            reason = "the model is in training mode"
        elif torch._C._is_any_autocast_enabled():
            reason = "autocast is on (pass precision= instead)"
        elif torch.is_grad_enabled() and planner.state.needs_gradients(args, kwargs):
            reason = "gradients are on (call it under torch.no_grad())"
        else:
            arguments = Arguments(args, kwargs)
            with torch.no_grad():
                return planner.plan_for(arguments)(arguments.tensors)
        warnings.warn(f"[optimize] running the original model, as {reason}", stacklevel=4)
        return self.original(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "original":
                raise
            return getattr(self.original, name)


def _refuse(error: type[Exception], argument: str, expected: str, got: object) -> NoReturn:
    raise error(f"[optimize] {argument}: expected {expected}, got {got}")


def _names(argument: str, given: Iterable[str]) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (0,)
    if not all(isinstance(name, str) for name in names):
        _refuse(TypeError, argument, "a list of names", repr(given))
    return tuple(map(str, names))


def settings_for(
    *,
    force: bool = False,
    precision: str | None = None,
    inductor: bool = False,
    passes: Iterable[str] = _native.PASSES,
) -> Settings:
    if precision is not None and precision not in list(_PRECISIONS):
        _refuse(ValueError, "precision", '"bf16", "fp16" or None', repr(precision))
    for name, flag in ("force", force), ("inductor", inductor):
        if not isinstance(flag, bool):
            _refuse(TypeError, name, "True or False", repr(flag))
    names = _names("passes", passes)
    _native.Graph(None).optimize(force, inductor, names, [])  # refuses an unknown name
    return Settings(force, _PRECISIONS.get(precision or ""), inductor, names)


def _constants(model: Any, names: Sequence[str], given: Mapping[str, Any]) -> frozenset[str | int]:
    """Return each name, and the position at which it may be passed too."""
    if not names:
        return frozenset()
    function = model.forward if isinstance(model, torch.nn.Module) else model
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    known = [*(p.name for p in named), *given]
    for name in names:
        if name not in known:
            _refuse(ValueError, "constant", f"one of the model's arguments {known}", repr(name))
    positions = [i for i, p in enumerate(named) if p.name in names and p.kind != p.KEYWORD_ONLY]
    return frozenset([*names, *positions])


def optimize(
    model: Callable[..., Any],
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    force: bool = False,
    constant: Iterable[str] = (),
    precision: str | None = None,
    inductor: bool = False,
    passes: Iterable[str] = _native.PASSES,
) -> Optimized:
    """Return a faster model, for inference. The original is neither changed nor run.

    Args:
        model: A module in `eval()` mode, or a function, that `torch.export` can follow.
        example_inputs: The positional arguments of a call: a tuple, or one tensor.
        example_kwargs: Its keyword arguments. Calls of other shapes are planned when they come,
            as is the first if there is no example.
        force: Use our operators wherever they match, even where torch's are faster.
        constant: The names of arguments that seldom change, such as a prompt's embedding. What
            depends on them and the weights alone is computed again only when they do.
        precision: "bf16" or "fp16" runs the products in that type, and the rest in fp32.
        inductor: Compile what is left to torch with Inductor.
        passes: The names of the passes to run, in order.
    """
    if not callable(model):
        _refuse(TypeError, "model", "a module or a function", type(model).__name__)
    has_example = example_inputs is not None or example_kwargs is not None
    if isinstance(example_inputs, torch.Tensor | None):
        example_inputs = () if example_inputs is None else (example_inputs,)
    if not isinstance(example_inputs, (tuple, list)):
        _refuse(TypeError, "example_inputs", "a tuple", type(example_inputs).__name__)
    if not isinstance(example_kwargs, Mapping | None):
        _refuse(TypeError, "example_kwargs", "a dict", type(example_kwargs).__name__)
    kwargs = dict(example_kwargs or {})
    settings = settings_for(force=force, precision=precision, inductor=inductor, passes=passes)
    fast = Optimized(
        model, settings._replace(constant=_constants(model, _names("constant", constant), kwargs))
    )
    if fast._planner.state.is_training():
        _refuse(ValueError, "model", "one in eval() mode", "one in training mode")
    if has_example:
        with torch.no_grad(), torch._C._DisableAutocast():
            fast._planner.plan_for(Arguments(tuple(example_inputs), kwargs))
    return fast

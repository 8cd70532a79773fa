"""The optimised model, and the checks of what is asked for."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from latentops import _native
from latentops.graph._arguments import Arguments
from latentops.graph._plan import Settings
from latentops.graph._planner import Planner
from latentops.graph._report import Report

_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
# With these a module stands in for another: in its parent's parameters, and in a checkpoint.
_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
_METHODS = ("state_dict", "load_state_dict", "_load_from_state_dict")


class Optimized(torch.nn.Module):
    """Called like the model, whose weights and other attributes it shares."""

    _planner: Planner
    original: Any

    def __init__(self, model: Any, settings: Settings) -> None:
        super().__init__()
        own = vars(self)
        own["_planner"] = Planner(model, settings)
        own["original"] = model
        own["training"] = False
        if isinstance(model, torch.nn.Module):
            own.update({name: getattr(model, name) for name in _TABLES + _METHODS})
            del own["training"]

    @property
    def report(self) -> Report:
        """The report for the shapes of the latest call."""
        if self._planner.report is None:
            raise RuntimeError(
                "[optimize] has no report yet; call the model itself, as its other methods are not"
                " optimised, or give an example"
            )
        return self._planner.report

    def reset(self) -> None:
        """Forget every plan, and free its memory."""
        self._planner.reset()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._planner.run(args, kwargs, lambda: self.original(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_planner" not in vars(self):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "original":
            raise AttributeError(
                "[optimize] original: expected no other; optimise that one instead"
            )
        if name in vars(self) or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.original, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy makes its own plans."""
        return Optimized, (self.original, self._planner.settings)


def refuse(error: type[Exception], argument: str, expected: str, got: object) -> NoReturn:
    raise error(f"[optimize] {argument}: expected {expected}, got {got}")


def _names(argument: str, given: Iterable[str]) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (0,)
    if not all(isinstance(name, str) for name in names):
        refuse(TypeError, argument, "a list of names", repr(given))
    return tuple(map(str, names))


def settings_for(
    *,
    force: bool = False,
    precision: str | None = None,
    inductor: bool = False,
    passes: Iterable[str] = _native.PASSES,
    exclude: Iterable[str] = (),
) -> Settings:
    if precision is not None and precision not in list(_PRECISIONS):
        refuse(ValueError, "precision", '"bf16", "fp16" or None', repr(precision))
    for name, flag in ("force", force), ("inductor", inductor):
        if not isinstance(flag, bool):
            refuse(TypeError, name, "True or False", repr(flag))
    names = _names("passes", passes)
    _native.Graph(None).optimize(force, inductor, names, [])  # refuses an unknown name
    excluded = frozenset(_names("exclude", exclude))
    for name in excluded - _native.backends().keys():
        refuse(ValueError, "exclude", "names of operators, as in lo.list_ops()", repr(name))
    return Settings(force, _PRECISIONS.get(precision or ""), inductor, names, exclude=excluded)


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
            refuse(ValueError, "constant", f"one of the model's arguments {known}", repr(name))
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
    exclude: Iterable[str] = (),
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
        exclude: The names of operators of ours, such as "conv2d_3x3", whose work stays torch's.
    """
    if not callable(model):
        refuse(TypeError, "model", "a module or a function", type(model).__name__)
    has_example = example_inputs is not None or example_kwargs is not None
    if isinstance(example_inputs, torch.Tensor | None):
        example_inputs = () if example_inputs is None else (example_inputs,)
    if not isinstance(example_inputs, (tuple, list)):
        refuse(TypeError, "example_inputs", "a tuple", type(example_inputs).__name__)
    if not isinstance(example_kwargs, Mapping | None):
        refuse(TypeError, "example_kwargs", "a dict", type(example_kwargs).__name__)
    kwargs = dict(example_kwargs or {})
    settings = settings_for(
        force=force, precision=precision, inductor=inductor, passes=passes, exclude=exclude
    )
    fast = Optimized(
        model, settings._replace(constant=_constants(model, _names("constant", constant), kwargs))
    )
    if fast._planner.state.is_training():
        refuse(ValueError, "model", "one in eval() mode", "one in training mode")
    if has_example:
        with torch._C._DisableAutocast():
            fast._planner.plan_for(Arguments(tuple(example_inputs), kwargs))
    return fast

"""The optimised model."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from latentops import _native
from latentops.graph._arguments import Arguments
from latentops.graph._generate import generate
from latentops.graph._planner import Planner
from latentops.graph._report import Report
from latentops.graph._settings import Settings, by_name_and_position, names_in, refuse, settings_for
from latentops.graph._varying import as_flags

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
        """The report for the sizes of the latest call."""
        if self._planner.latest is None:
            raise RuntimeError(
                "[optimize] has no report yet; call the model itself, as its other methods are not"
                " optimised, or give an example"
            )
        return self._planner.latest.report

    def reset(self) -> None:
        """Forget every plan, and free its memory."""
        self._planner.reset()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._planner.run(args, kwargs, lambda: self.original(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_planner" not in vars(self):
            raise AttributeError(name)
        value = getattr(self.original, name)
        if name == "generate" and isinstance(self.original, torch.nn.Module) and callable(value):
            return functools.update_wrapper(functools.partial(generate, self), value)
        return value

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


def example_of(inputs: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, torch.Tensor | None):
        inputs = () if inputs is None else (inputs,)
    if not isinstance(inputs, (tuple, list)):
        refuse(TypeError, "example_inputs", "a tuple", type(inputs).__name__)
    if not isinstance(kwargs, Mapping | None):
        refuse(TypeError, "example_kwargs", "a dict", type(kwargs).__name__)
    return tuple(inputs), dict(kwargs or {})


def _declared_sizes(declared: Any, positions: int, keywords: Iterable[str]) -> dict[Any, Any]:
    """As in torch.export, a tuple follows the example's positional arguments and its keywords."""
    if not isinstance(declared, (Mapping, tuple, list, type(None))):
        refuse(TypeError, "dynamic_shapes", "a dict or a tuple", type(declared).__name__)
    if isinstance(declared, (tuple, list)):
        names = dict(enumerate(keywords, positions))
        declared = {names.get(i, i): each for i, each in enumerate(declared)}
    return dict(as_flags(dict(declared or {})))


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
    weights: str | None = None,
    dynamic_shapes: Any = None,
) -> Optimized:
    """Return a faster model, for inference. The original is neither changed nor run.

    Args:
        model: A module in `eval()` mode, or a function, that `torch.export` can follow.
        example_inputs: The positional arguments of a call: a tuple, or one tensor.
        example_kwargs: Its keyword arguments. Without an example, the first call is planned when
            it comes.
        force: Use our operators wherever they match, even where torch's are faster.
        constant: The names of arguments that seldom change, such as a prompt's embedding. What
            depends on them and the weights alone is computed again only when they do.
        precision: "bf16" or "fp16" runs the products in that type, and the rest in fp32.
        inductor: Compile what is left to torch with Inductor.
        passes: The names of the passes to run, in order.
        exclude: The names of operators of ours, such as "conv2d_3x3", whose work stays torch's.
        weights: The format to pack matrices in: "q8_0", "q4_0", "bf16", "fp16" or "fp32". By
            default they are read where they lie.
        dynamic_shapes: The axes that vary, as `torch.export` takes them. Otherwise they are found
            when a call first has other sizes, which costs one more plan.
    """
    if not callable(model):
        refuse(TypeError, "model", "a module or a function", type(model).__name__)
    args, kwargs = example_of(example_inputs, example_kwargs)
    settings = settings_for(
        force=force,
        precision=precision,
        inductor=inductor,
        passes=passes,
        exclude=exclude,
        weights=weights,
    )
    constants = dict.fromkeys(names_in("constant", constant))
    declared = _declared_sizes(dynamic_shapes, len(args), kwargs)
    settings = settings._replace(
        constant=frozenset(by_name_and_position("constant", model, kwargs, constants)),
        dynamic=by_name_and_position("dynamic_shapes", model, kwargs, declared),
    )
    fast = Optimized(model, settings)
    if fast._planner.state.is_training():
        refuse(ValueError, "model", "one in eval() mode", "one in training mode")
    if example_inputs is not None or example_kwargs is not None:
        with torch._C._DisableAutocast():
            fast._planner.plan_for(Arguments(args, kwargs))
    return fast

"""What is asked of the optimiser, and the checks of that."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

import torch

from latentops import _native

_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
_WEIGHT_FORMATS = ("fp32", "bf16", "fp16", "q8_0", "q4_0")


class Settings(NamedTuple):
    force: bool
    precision: torch.dtype | None
    inductor: bool
    passes: tuple[str, ...]
    constant: frozenset[str | int] = frozenset()  # arguments, by name and by position
    exclude: frozenset[str] = frozenset()
    is_cut_short: bool = False  # Steps of the model that we cannot see will read the results.
    weights: str | None = None
    dynamic: Mapping[str | int, Any] = {}  # for each argument, what `_varying.as_flags` gives


def refuse(error: type[Exception], argument: str, expected: str, got: object) -> NoReturn:
    raise error(f"[optimize] {argument}: expected {expected}, got {got}")


def names_in(argument: str, given: Iterable[str]) -> tuple[str, ...]:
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
    weights: str | None = None,
) -> Settings:
    if precision is not None and precision not in list(_PRECISIONS):
        refuse(ValueError, "precision", '"bf16", "fp16" or None', repr(precision))
    for name, flag in ("force", force), ("inductor", inductor):
        if not isinstance(flag, bool):
            refuse(TypeError, name, "True or False", repr(flag))
    names = names_in("passes", passes)
    _native.Graph(None).optimized(force, inductor, [], names, [])  # refuses an unknown name
    excluded = frozenset(names_in("exclude", exclude))
    for name in excluded - _native.backends().keys():
        refuse(ValueError, "exclude", "names of operators, as in lo.list_ops()", repr(name))
    if weights is not None and weights not in _WEIGHT_FORMATS:
        refuse(ValueError, "weights", f"None or one of {list(_WEIGHT_FORMATS)}", repr(weights))
    if weights is not None and ("fold" not in names or "linear" in excluded):
        refuse(
            ValueError,
            "weights",
            'None, unless "fold" is among the passes and "linear" is not excluded',
            repr(weights),
        )
    low = _PRECISIONS.get(precision or "")
    return Settings(force, low, inductor, names, exclude=excluded, weights=weights)


def by_name_and_position(
    argument: str, model: Any, keywords: Iterable[str], given: Mapping[Any, Any]
) -> dict[str | int, Any]:
    """`given` says something of some of the model's arguments, which calls may pass either way.

    `keywords` are those of the example, which a model with `**kwargs` does not name.
    """
    if not given:
        return {}
    function = model.forward if isinstance(model, torch.nn.Module) else model
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    known = [*(p.name for p in named), *keywords]
    for name in given:
        if not isinstance(name, int) and name not in known:
            refuse(ValueError, argument, f"one of the model's arguments {known}", repr(name))
    both = dict(given)
    for position, each in enumerate(p for p in named if p.kind != p.KEYWORD_ONLY):
        for key in {each.name, position} & given.keys():
            both[each.name] = both[position] = given[key]
    return both

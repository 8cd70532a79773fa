"""A plain function for any operator, made from its schema."""

import inspect
from collections.abc import Callable
from typing import Any

from latentops import _dispatch, _native
from latentops._schema import Argument, Schema, unpack

_OPTION_TYPES = {"real": "float", "integer": "int", "flag": "bool"}


def _help(schema: Schema) -> str:
    """Return the operator's description, then a line for each argument and result."""

    def line(argument: Argument) -> str:
        if argument.role == "output":
            like = schema.arguments[argument.like]
            what = argument.dtype or f"the type {'of' if like.is_tensor else 'in'} {like.name}"
            if argument.only_if >= 0:
                what += f"; None unless {schema.arguments[argument.only_if].name}"
        elif argument.is_tensor:
            what = " or ".join(argument.types) + "; written in place" * (argument.role == "updated")
            what += "; optional" * argument.optional
        else:
            kind = " or ".join(map(repr, argument.choices)) or _OPTION_TYPES[argument.role]
            what = f"{kind}; by default {argument.default!r}"
        return f"    {argument.name}: {what}"

    results = ", ".join(output.name for output in schema.outputs) or "nothing"
    lines = [schema.description or f"Return {results}.", "", "Args:", *map(line, schema.inputs)]
    if schema.outputs:
        lines += ["", "Returns:", *map(line, schema.outputs)]
    return "\n".join(lines)


def function_of(schema: Schema) -> Callable[..., Any]:
    run, count = _dispatch.operator(schema.name), len(schema.outputs)
    names = tuple(argument.name for argument in schema.inputs)
    defaults = tuple(argument.default for argument in schema.inputs)
    needed = [i for i, each in enumerate(schema.inputs) if each.is_tensor and not each.optional]

    # Plain enough for Dynamo to trace. The native checks refuse a tensor that is missing.
    def call(*given: Any, out: Any = None, **named: Any) -> Any:
        if len(given) > len(names):
            raise TypeError(schema.error("arguments", f"at most {len(names)}", len(given)))
        values = list(given + defaults[len(given) :])
        for name, value in named.items():
            if name not in names:
                raise TypeError(schema.error("argument", f"one of {', '.join(names)}", repr(name)))
            if names.index(name) < len(given):
                raise TypeError(schema.error(name, "one value", "two"))
            values[names.index(name)] = value
        if out is None:
            return run(*values, *[None] * count)
        targets = unpack(out)
        if len(targets) != count:
            raise ValueError(schema.error("out", f"{count} tensors", len(targets)))
        return run(*values, *targets)

    kind = inspect.Parameter
    parameters = [
        kind(
            name, kind.POSITIONAL_OR_KEYWORD, default=defaults[i] if i > needed[-1] else kind.empty
        )
        for i, name in enumerate(names)
    ]
    parameters += [kind("out", kind.KEYWORD_ONLY, default=None)] * (count > 0)
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__name__ = call.__qualname__ = schema.name
    call.__doc__ = _help(schema)
    return call


def names() -> list[str]:
    return sorted(_native.backends())


def find(name: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    """Return an operator's function, and keep it in `namespace`."""
    if name not in _native.backends():
        raise AttributeError(f"latentops has no operator {name!r}. Is its plug-in loaded?")
    _dispatch.tell_torch_of_new_operators()  # It may have come through the C ABI.
    function = namespace[name] = function_of(Schema(name))
    return function

"""Makes a torch operator of a schema.

The default overload returns the outputs, with an empty tensor for each that was not asked for. The
`out` overload fills the caller's.
"""

import json
import math
import operator
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from latentops import _dispatch, _native
from latentops._results import long_name
from latentops._schema import Argument, Schema, pack, unpack
from latentops.torch import _autograd, _cache_key, _compat, _eager

_LIBRARY = torch.library.Library("latentops", "FRAGMENT")
_REGISTERING = threading.RLock()
# A fork waits, so that the child inherits neither a held lock nor half an operator.
os.register_at_fork(
    before=_REGISTERING.acquire,
    after_in_parent=_REGISTERING.release,
    after_in_child=_REGISTERING.release,
)
_OPTION_TYPES = {"real": "float", "integer": "int", "flag": "bool", "choice": "str"}
_DEVICE_KERNEL = "CompositeExplicitAutograd"  # every device, so that the errors are ours
_NEGATIVE = torch._C.DispatchKeySet(torch._C.DispatchKey.Negative)
# The bits of the keys that ordinary tensors have, when no mode or transform is active.
_PLAIN_KEYS = reduce(
    operator.or_,
    (
        torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr()
        for name in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA")
    ),
)
_AUTOCAST_KEYS = {
    "cpu": torch._C.DispatchKey.AutocastCPU,
    "cuda": torch._C.DispatchKey.AutocastCUDA,
}


def _needs_a_value(argument: Argument) -> bool:
    """torch's schemas have no way to write an infinite default."""
    if argument.is_tensor:
        return not argument.optional
    return isinstance(argument.default, float) and math.isinf(argument.default)


def _declare(argument: Argument, has_default: bool) -> str:
    kind = "Tensor" if argument.is_tensor else _OPTION_TYPES[argument.role]
    if argument.role in ("updated", "output"):
        kind += f"({argument.name}!)"
    if argument.optional or argument.only_if >= 0:
        kind += "?"
    default = json.dumps(argument.default) if argument.role == "choice" else argument.default
    return f"{kind} {argument.name}" + f"={default}" * has_default


def _empty_output(output: Argument, values: Sequence[Any], computed: Sequence[int] = ()) -> Any:
    shapes = [value.shape if isinstance(value, torch.Tensor) else None for value in values]
    like = values[0] if values[output.like] is None else values[output.like]
    name = output.dtype or (like.lower() if isinstance(like, str) else "")
    shape = output.shape(shapes, computed) if output.is_wanted(values) else [0]
    return values[0].new_empty(shape, dtype=getattr(torch, long_name(name)) if name else like.dtype)


def _with_fixed_sizes(value: Any, only_widths: bool) -> Any:
    """Describe an argument by all that a computed size may depend on, and tie the graph to that."""
    if not isinstance(value, torch.Tensor):
        return value
    if not only_widths:
        return _eager.type_name(value.dtype), [int(n) for n in value.shape]
    is_index = value.dtype in (torch.int32, torch.int64)
    return _eager.type_name(value.dtype), [] if is_index else [int(n) for n in value.shape[-1:]]


def _is_compiling_to_run() -> bool:
    """torch 2.8's `is_compiling` is false while it runs kernels on fake tensors."""
    return torch._guards.CompileContext.try_get() is not None and not torch.compiler.is_exporting()


class _Overload:
    """The kernels of one overload. torch passes `out`'s tensors by keyword, and omits defaults."""

    def __init__(self, schema: Schema, fills: bool) -> None:
        self.schema, self.fills = schema, fills
        self.arguments = schema.arguments
        self.defaults = tuple(argument.default for argument in self.arguments)
        self.direct, self.kernel = _native.direct(schema.name), _native.kernel(schema.name)
        name = schema.name + ".out" * fills
        _LIBRARY.define(name + self._signature(), tags=[torch.Tag.pt2_compliant_tag])
        self.op = getattr(getattr(torch.ops.latentops, schema.name), "out" if fills else "default")
        on_device: Callable[..., Any] = self.fill
        with_autograd: Callable[..., Any] = self.run_with_autograd
        if not fills:
            on_device = _native.device_kernel(schema.name, self.defaults)
            with_autograd = _native.autograd_kernel(
                schema.name, self.defaults, _PLAIN_KEYS, with_autograd
            )
        _LIBRARY.impl(name, on_device, _DEVICE_KERNEL)
        _LIBRARY.impl(name, with_autograd, "Autograd", with_keyset=True)
        for device, key in {} if fills else _AUTOCAST_KEYS.items():
            _LIBRARY.impl(name, partial(self.run_with_autocast, device), key.name)
        _LIBRARY.impl(name, self.run_with_negated_views, "Negative", with_keyset=True)
        torch.library.register_fake(f"latentops::{name}", self.run_fake, lib=_LIBRARY)

    def _signature(self) -> str:
        inputs, outputs = self.schema.inputs, self.schema.outputs
        required = max(i for i, each in enumerate(inputs) if _needs_a_value(each))
        declared = [_declare(each, i > required) for i, each in enumerate(inputs)]
        if self.fills:
            declared += ["*", *(_declare(each, each.only_if >= 0) for each in outputs)]
        returns = [] if self.fills else ["Tensor"] * len(outputs)
        return f"({', '.join(declared)}) -> ({', '.join(returns)})"

    def _values(self, given: tuple[Any, ...], out: dict[str, Any]) -> tuple[Any, ...]:
        values = given + self.defaults[len(given) :]
        if not self.fills:
            return values
        targets = tuple(out.get(output.name) for output in self.schema.outputs)
        return values[: len(self.schema.inputs)] + targets

    def _written(self, values: Sequence[Any]) -> dict[str, torch.Tensor]:
        named = zip(self.arguments, values, strict=True)
        return {a.name: v for a, v in named if a.role in ("updated", "output") and v is not None}

    def fill(self, *given: Any, **out: Any) -> None:
        self.kernel(*self._values(given, out))

    def run_with_negated_views(self, keys: torch.DispatchKeySet, *given: Any, **out: Any) -> Any:
        """Pass them on to be refused: torch's own handling fails halfway through a write.

        A fallthrough would do the same, but would hide the key from the step for autograd.
        """
        with torch._C._ExcludeDispatchKeyGuard(_NEGATIVE):
            return self.op.redispatch(keys - _NEGATIVE, *given, **out)

    def run_with_autocast(self, device: str, *given: Any) -> Any:
        types = [_eager.type_name(v.dtype) if isinstance(v, torch.Tensor) else "" for v in given]
        wanted = _native.autocast_types(self.schema.name, types, _eager.autocast_type(device))
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST_KEYS[device])):
            pairs = zip(given, wanted, strict=True)
            return self.op(*(v.to(getattr(torch, long_name(to))) if to else v for v, to in pairs))

    def run_with_autograd(self, keys: torch.DispatchKeySet, *given: Any, **out: Any) -> Any:
        values = self._values(given, out)
        if self.fills and self.direct(*values) is not NotImplemented:
            return None
        read = {a.name: v for a, v in zip(self.arguments, values, strict=True) if a.role == "input"}

        def below_autograd() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return self.op.redispatch(keys & torch._C._after_autograd_keyset, *given, **out)

        if not self.fills and _autograd.follows(self.schema, read):
            return _autograd.record(self.schema, below_autograd, values[: len(self.schema.inputs)])
        written = self._written(values)
        join_graph = _eager.prepare(self.schema.name, read, written)
        results = below_autograd()
        _eager.increment_versions(list(written.values()))
        made = zip(unpack(results), self.schema.outputs, strict=False)
        join_graph(*(result for result, output in made if output.is_wanted(values)))
        if _is_compiling_to_run() and any(t.requires_grad for t in written.values()):
            warnings.warn(
                f"[{self.schema.name}] with gradients on, compiled code copies the tensors that it"
                " writes. Call it under torch.no_grad().",
                stacklevel=1,
            )
        return results

    def run_fake(self, *given: Any, **out: Any) -> Any:
        values = self._values(given, out)
        self._check(values)
        _compat.check_writes(self.schema.name, self._written(values))
        if self.fills:
            return None
        return pack([self._fake_output(output, values) for output in self.schema.outputs])

    def _fake_output(self, output: Argument, values: Sequence[Any]) -> Any:
        if not output.is_computed:
            return _empty_output(output, values)
        described = [
            _with_fixed_sizes(value, all(axis[2] != "shapes" for axis in output.axes))
            for value in values
        ]
        return _empty_output(output, values, self.schema.computed_sizes(output, described))

    def _check(self, values: Sequence[Any]) -> None:
        """Check all that needs no data. Sizes that are not known yet wait for the real call."""
        described, sizes_known = [], True
        for argument, value in zip(self.arguments, values, strict=True):
            if not isinstance(value, torch.Tensor):
                described.append(value)
                continue
            if value.device != values[0].device:
                expected = f"device {values[0].device}, as {self.arguments[0].name}"
                raise TypeError(self.schema.error(argument.name, expected, value.device))
            shape = [_compat.size_hint(size) for size in value.shape]
            sizes_known &= None not in shape
            described.append((_eager.type_name(value.dtype), shape))
        if sizes_known:
            self.schema.check(described)


def _register(name: str) -> Callable[..., Any]:
    """Register the operator. Return a stand-in for its native function, which Dynamo can trace."""
    schema = Schema(name)
    inputs, outputs = schema.inputs, schema.outputs
    returning = _Overload(schema, fills=False).op
    filling = _Overload(schema, fills=True).op if outputs else None

    _autograd.learn(schema)
    if schema.plugin:
        has_code = any(output.is_computed for output in outputs)
        _cache_key.depend_on(name, schema.arguments, schema.build if has_code else None)

    def standard(argument: Argument, value: Any) -> Any:
        if argument.is_tensor and value is not None and not isinstance(value, torch.Tensor):
            expected = "a torch tensor, as torch has to follow this call"
            raise TypeError(schema.error(argument.name, expected, type(value).__name__))
        if argument.role == "flag" and value not in (False, True):
            raise ValueError(schema.error(argument.name, "true or false", value))
        if argument.numbered and isinstance(value, int) and not isinstance(value, bool):
            # Comparing makes a symbolic number constant. The operator refuses an unknown one.
            names = [name for number, name in argument.numbered.items() if number == value]
            return names[0] if names else f"{value}"
        return value

    def call(*values: Any) -> Any:
        given = [standard(argument, values[i]) for i, argument in enumerate(inputs)]
        targets = list(values[len(inputs) :])
        if filling is None or all(target is None for target in targets):
            results = unpack(returning(*given))
            return pack([results[i] if o.is_wanted(given) else None for i, o in enumerate(outputs)])
        missing = [i for i, o in enumerate(outputs) if targets[i] is None and o.is_wanted(given)]
        if any(outputs[i].is_computed for i in missing):  # Dynamo cannot trace its size.
            for i, result in enumerate(unpack(returning(*given))):
                if targets[i] is not None and targets[i].shape != result.shape:
                    raise ValueError(schema.error(outputs[i].name, "the result's shape", "another"))
                if targets[i] is not None and targets[i].dtype != result.dtype:
                    raise TypeError(schema.error(outputs[i].name, "the result's type", "another"))
                if i in missing or targets[i] is not None:
                    targets[i] = result if i in missing else targets[i].copy_(result)
            return pack(targets)
        for i in missing:
            targets[i] = _empty_output(outputs[i], given)
        filling(*given, **{output.name: targets[i] for i, output in enumerate(outputs)})
        return pack(targets)

    return call


def register_new_operators() -> None:
    with _REGISTERING:
        for name in _native.backends():
            if name not in _dispatch.through_torch:
                _dispatch.through_torch[name] = _register(name)

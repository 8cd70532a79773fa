"""Runs a function of NumPy arrays on MindSpore's tensors, eagerly or as a node of a graph.

The vendor's operators differ from ours in ways that depend on values: packed sequences, running
totals, masks to verify. MindSpore's own operators could not express that, or not without copying
a cache. So each is written once, in Python, on arrays that are views of the tensors' memory.
"""

import ctypes
import inspect
import json
import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from latentops.mindspore import _eager, _graph
from latentops.mindspore._call import Call, Spec
from latentops.mindspore._context import is_compiling
from latentops.mindspore._graph import Abstract
from latentops.mindspore._views import array_at, array_of, spec_of

# A result's type, or the name of the argument whose type it has; and its shape.
Result = tuple[str, tuple[int, ...]]

_ANY_RANK = [-2]  # the shape of a tensor whose rank the compiler does not know


@dataclass(frozen=True)
class _Operator:
    name: str
    defaults: Mapping[str, Any]  # of every argument; an option's is a number
    choices: Mapping[str, Collection[int]]
    check: Callable[[Call], None]
    run: Callable[..., None]

    def sort(self, outline: Sequence[Any]) -> tuple[dict[str, Any], list[str]]:
        """Return a call's options, checked, with None for each tensor; and the tensors given."""
        call = Call(self.name, dict(zip(self.defaults, outline, strict=True)))
        options, tensors = dict.fromkeys(self.defaults), []
        for name, default in self.defaults.items():
            if isinstance(default, numbers.Real):
                options[name] = self._option(call, name, type(default))
            elif _graph.is_tensor(call[name]):
                tensors.append(name)
            elif call[name] is not None:
                call.refuse(name, "a Tensor", type(call[name]).__name__, TypeError)
        return options, tensors

    def _option(self, call: Call, name: str, kind: type) -> Any:
        value = call[name]
        if not isinstance(value, numbers.Real if kind is float else (numbers.Integral, np.bool_)):
            is_variable = value is None or _graph.is_tensor(value)
            got = "a variable or None" if is_variable else repr(value)
            call.refuse(name, f"a constant {kind.__name__}", got, TypeError)
        value, allowed = kind(value), self.choices.get(name)
        if not math.isfinite(value):
            call.refuse(name, "a finite number", value)
        if isinstance(allowed, range) and value not in allowed:
            call.refuse(name, f"{allowed[0]} to {allowed[-1]}", value)
        if allowed is not None and value not in allowed:
            call.refuse(name, " or ".join(map(str, allowed)), value)
        return value


_operators: dict[str, _Operator] = {}


def register(
    public: Callable[..., Any],
    check: Callable[[Call], None],
    run: Callable[..., None],
    **choices: Collection[int],
) -> str:
    """Declare how `public` runs on the CPU, and return the key for `call` and `writing_node`.

    `check(call)` sees types and shapes, at compile time too. `run(call, *results)` then fills the
    results, which hold anything. `choices` are the values that we implement of each option.
    """
    parameters = inspect.signature(public).parameters.values()
    defaults = {each.name: each.default for each in parameters}
    _operators[run.__name__] = _Operator(public.__name__, defaults, choices, check, run)
    return run.__name__


def shape_of(value: Any) -> tuple[int, ...]:
    """For a result's shape, which is worked out before the arguments have been checked."""
    return value.shape if isinstance(value, ms.Tensor) else ()


def _type_of(result: str, dtypes: Mapping[str, Any]) -> Any:
    return dtypes[result] if result in dtypes else getattr(ms, result)


def _call_eagerly(key: str, values: Sequence[Any], results: Sequence[Result]) -> tuple[Any, ...]:
    op = _operators[key]
    _eager.check_not_recording(op.name)
    options, names = op.sort([_graph.outline_of(value) for value in values])
    tensors = {name: v for name, v in zip(op.defaults, values, strict=True) if name in names}
    op.check(Call(op.name, options | {name: spec_of(each) for name, each in tensors.items()}))
    dtypes = {name: each.dtype for name, each in tensors.items()}
    made = [ops.zeros(shape, _type_of(dtype, dtypes)) for dtype, shape in results]
    _eager.wait()
    arrays = {name: array_of(each) for name, each in tensors.items()}
    op.run(Call(op.name, options | arrays), *map(array_of, made))
    return tuple(made)


def _run_node(buffers: list[tuple[int, Spec]]) -> None:
    """The arguments of a `_HostNode`, followed by its results."""
    count = next(i for i, (_, spec) in enumerate(buffers) if spec.shape[0] > 0)
    key, options, names = json.loads(array_at(*buffers[count]).tobytes())
    op = _operators[key]
    tensors: dict[str, tuple[int, Spec]] = {}
    for name, buffer in zip(names, buffers[count + 1 :], strict=False):
        # MindSpore copies a view that is read, and would write to the start of the view's base.
        if tensors.setdefault(name, buffer) != buffer:
            Call(op.name, {}).refuse(name, "a whole tensor in compiled code", "a view")
    op.check(Call(op.name, options | {name: spec for name, (_, spec) in tensors.items()}))
    arrays = {name: array_at(*buffer) for name, buffer in tensors.items()}
    op.run(Call(op.name, options | arrays), *(array_at(*each) for each in buffers[-1 - count : -1]))


_Host = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_int,
    ctypes.POINTER(ctypes.c_void_p),
    ctypes.POINTER(ctypes.c_int),
    ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)),
    ctypes.POINTER(ctypes.c_char_p),
    ctypes.c_void_p,
    ctypes.c_size_t,
)


def _host(count: int, data: Any, ranks: Any, shapes: Any, types: Any, error: int, size: int) -> int:
    """What bindings/mindspore/host.cc calls, on one of MindSpore's threads."""
    try:
        specs = (Spec(shapes[i][: ranks[i]], types[i].decode()) for i in range(count))
        _run_node(list(zip(data[:count], specs, strict=True)))
    except Exception as failure:
        message = (str(failure) or repr(failure)).encode()[: size - 1] + b"\0"
        ctypes.memmove(error, message, len(message))
        return 0
    return 1


class _HostNode(_graph.Node):
    """It takes: an empty tensor [0, ...] for each result; the recipe; and the tensors, in
    `_graph.argument_order`. Its last result is unused."""

    def __init__(
        self, key: str, outline: Sequence[Any], results: Sequence[str], names: list[str], text: str
    ) -> None:
        super().__init__(_operators[key].name, "host", text)
        self.key, self.outline, self.results, self.names = key, outline, results, names

    def __infer__(self, *arguments: Abstract) -> Abstract:
        op, count = _operators[self.key], len(self.results)
        recipe = arguments[count]
        given = dict(zip(self.names, arguments[count + 1 :], strict=True))  # The later entry wins.
        dtypes = {name: each["dtype"].element_type() for name, each in given.items()}
        specs = {name: Spec(given[name]["shape"], _eager.type_name(dtypes[name])) for name in given}
        if all(list(spec.shape) != _ANY_RANK for spec in specs.values()):
            op.check(Call(op.name, op.sort(self.outline)[0] | specs))
        for name, outline in zip(op.defaults, self.outline, strict=True):
            if self.names.count(name) > 1:
                self.check_write(name, outline, given[name], recipe)
        types = (*(_type_of(each, dtypes) for each in self.results), ms.int8)
        return {
            "shape": (*(each["shape"][1:] for each in arguments[:count]), (1,)),
            "dtype": tuple(map(ms.TensorType, types)),
            "value": None,
        }


@ops.constexpr(reuse_result=False, check=False)  # type: ignore[untyped-decorator]
def _make_node(
    key: str, outline: Sequence[Any], results: Sequence[str], written: Sequence[str]
) -> tuple[Any, Any]:
    options, tensors = _operators[key].sort(outline)
    caches = [name for name in tensors if name in written]
    others = [name for name in tensors if name not in written]
    names, is_tensor_written = _graph.argument_order(caches, others)
    is_written = [False] * len(results) + [bool(caches), *is_tensor_written]
    recipe = json.dumps([key, options, names])
    node = _HostNode.writing(is_written)(key, outline, results, names, recipe)
    return node, _graph.as_tensor(recipe)


def writing_node(key: str, values: Sequence[Any], written: Sequence[str]) -> tuple[Any, Any]:
    """Return a `_HostNode` with no results, and its recipe. MindSpore compiles this function."""
    outline = [_graph.outline_of(value) for value in values]
    made: tuple[Any, Any] = _make_node(key, outline, (), written)
    return made


def call(key: str, values: Sequence[Any], *results: Result) -> Any:
    """Run an operator, and return a tuple of its results. In a graph it may write no argument."""
    if not is_compiling():
        return _call_eagerly(key, values, results)
    outline, places = _graph.outline_and_tensor_places(*values)
    node, recipe = _make_node(key, outline, [result[0] for result in results], ())
    shapes = [ops.zeros((0, *result[1]), ms.int8) for result in results]
    return node(*shapes, recipe, *[values[place] for place in places])[:-1]


_callback = _Host(_host)  # It must outlive every graph.
ctypes.CDLL(str(_graph.LIBRARY)).latentops_set_host(_callback)

"""An operator as a node of a MindSpore graph: ops.Custom, with its writes declared.

`side_effect_mem` keeps the node alive. The RW_WRITE signature makes MindSpore treat a plain Tensor
as it does a Parameter, and order the reads around the write. It follows a cache only through plain
arguments, and not through a tuple, so `write` takes each cache as an argument of its own.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import mindspore as ms
import numpy as np
from mindspore import ops
from mindspore.ops import signature

from latentops import _native
from latentops._schema import Schema
from latentops.mindspore._eager import type_name

LIBRARY = Path(_native.__file__).parent / "lib" / "liblatentops_mindspore.so"
_TENSOR, _PARAMETER = "<tensor>", "<parameter>"

T = TypeVar("T")
Abstract = dict[str, Any]  # what the compiler knows of a value: its shape, dtype and constant value


def _is_reference(abstract: Abstract) -> bool:
    return type(abstract["dtype"]).__name__ == "RefType"


def _is_compiling_a_branch() -> bool:
    """MindSpore compiles a data-dependent branch on a thread that Python did not start."""
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_name == "__infer__"


class Node(ops.Custom):  # type: ignore[misc]
    """A call of a function of `LIBRARY`, whose recipe is text that says what to do."""

    def __init__(self, op: str, function: str, recipe: str) -> None:
        super().__init__(f"{LIBRARY}:latentops_{function}", (1,), ms.int8, "aot")
        self.op = op
        self.add_prim_attr("side_effect_mem", True)
        self.add_prim_attr("recipe", recipe)  # Nodes with equal attributes count as one.
        self.add_prim_attr("multi_output", True)
        self.add_prim_attr("cpp_infer_shape", True)  # Dynamic shapes need this and the next.
        self.add_prim_attr("reg_op_name", "Custom")

    @classmethod
    def writing(cls, is_written: Sequence[bool]) -> Any:
        """Return this class with a signature that says which of its arguments are written."""
        read, write = signature.sig_rw.RW_READ, signature.sig_rw.RW_WRITE
        declared = tuple(
            signature.make_sig(f"input{i}", write if each else read)
            for i, each in enumerate(is_written)
        )
        return type("Custom", (cls,), {"__mindspore_signature__": declared})

    def get_bprop(self) -> NoReturn:
        raise RuntimeError(f"[{self.op}] has no backward pass")

    def check_write(self, name: str, outline: str, cache: Abstract, recipe: Abstract) -> None:
        """Refuse a write that MindSpore would lose, as it loses those of its own operators.

        A late pass makes a reference of each written tensor that it can trace to the caller. The
        recipe is declared as written only so that we can tell when that has happened.
        """
        # A constant may be a copy of the caller's tensor, and reads of it are folded away.
        if cache["value"] is not None or (_is_reference(recipe) and not _is_reference(cache)):
            expected = (
                "a Parameter, or a Tensor that is an argument of the compiled function (alone, or"
                " in ms.mutable of a tuple)"
            )
            got = "one that is captured, in another container, or made inside the function"
        elif outline != _PARAMETER and _is_compiling_a_branch():
            expected = "a Parameter in a branch or loop that depends on a tensor"
            got = "a plain Tensor (or call it unconditionally, with an index of -1 to skip)"
        else:
            return
        raise ValueError(f"[{self.op}] {name}: expected {expected}, got {got}")


# MindSpore drops a call of a function that returns None, unless it has seen a side effect there. It
# sees one only in a primitive that the source names, and a node is the result of a constexpr. So
# `write` also calls this, on the recipe.
_declare_write = ops.Identity().add_prim_attr("side_effect_mem", True)


def argument_order(caches: list[T], others: list[T]) -> tuple[list[T], list[bool]]:
    """Return the tensors that follow a node's recipe, and which of them are declared as written.

    Each cache comes twice: first declared as read, and then as written.
    """
    is_written = [False] * len(caches) + [True] * len(caches) + [False] * len(others)
    return caches + caches + others, is_written


def write(node: Any, recipe: Any, cache: Any, second_cache: Any, others: Sequence[Any]) -> Any:
    """Call a node in `argument_order`, leaving out each None. MindSpore compiles this function."""
    _declare_write(recipe)
    given = [tensor for tensor in others if tensor is not None]
    if second_cache is None:
        return node(recipe, cache, cache, *given)
    return node(recipe, cache, second_cache, cache, second_cache, *given)


def as_tensor(recipe: str) -> Any:
    return ms.Tensor(np.frombuffer(recipe.encode(), np.int8))


def outline_of(value: Any) -> Any:
    """Return what a constexpr can be told of a value: a constant, or the kind of a tensor."""
    if isinstance(value, ms.Parameter):
        return _PARAMETER
    return _TENSOR if isinstance(value, ms.Tensor) else value


def is_tensor(outline: Any) -> bool:
    return isinstance(outline, str) and outline in (_TENSOR, _PARAMETER)


class _Outliner(ops.PrimitiveWithInfer):  # type: ignore[misc]
    """Compiles far faster than `outline_of` for each value, but does not tell Parameters apart."""

    def __init__(self) -> None:
        super().__init__("LatentopsOutline")
        self.set_const_prim(True)
        self.add_prim_attr("forbid_reuse_result", True)

    def __infer__(self, *values: Abstract) -> Abstract:
        outline = [_TENSOR if isinstance(v["dtype"], ms.TensorType) else v["value"] for v in values]
        places = [place for place, each in enumerate(outline) if is_tensor(each)]
        return {"shape": None, "dtype": None, "value": (tuple(outline), tuple(places))}


outline_and_tensor_places = _Outliner()


class _SchemaNode(Node):
    """One of our operators. bindings/mindspore/aot.cc describes its arguments and results."""

    def __init__(self, schema: Schema, outline: list[Any], order: list[int], recipe: str) -> None:
        super().__init__(schema.name, schema.name, recipe)
        self.schema, self.outline, self.order = schema, outline, order

    def __infer__(self, recipe: Abstract, *tensors: Abstract) -> Abstract:
        given = dict(zip(self.order, tensors, strict=False))  # A cache's later entry wins.
        values, shapes = list(self.outline), [None] * len(self.outline)
        for position, tensor in given.items():
            shapes[position] = tensor["shape"]
            values[position] = type_name(tensor["dtype"].element_type()), tensor["shape"]
        if all(size >= 0 for tensor in given.values() for size in tensor["shape"]):
            self.schema.check(values)
        for position, tensor in given.items():
            if (argument := self.schema.inputs[position]).role == "updated":
                self.check_write(argument.name, self.outline[position], tensor, recipe)
        outputs = self.schema.outputs
        return {
            "shape": (*(output.shape(shapes) for output in outputs), (1,)),
            "dtype": (*(given[output.like]["dtype"] for output in outputs), recipe["dtype"]),
            "value": None,
        }


@ops.constexpr(reuse_result=False, check=False)  # type: ignore[untyped-decorator]
def _make_node(name: str, given: Sequence[Any]) -> tuple[Any, Any]:
    schema = Schema(name)
    outline, options = list(given), []
    caches: list[int] = []
    others: list[int] = []
    for position, (argument, value) in enumerate(zip(schema.inputs, given, strict=True)):
        if not argument.is_tensor:
            if is_tensor(value) or value is None:
                raise TypeError(schema.error(argument.name, "a constant", "a variable or None"))
            value = outline[position] = schema.option(argument.name, value)
            options.append(f"{argument.name}={int(value) if argument.role == 'flag' else value}")
        elif is_tensor(value):
            (caches if argument.role == "updated" else others).append(position)
        elif value is not None or not argument.optional:
            raise TypeError(schema.error(argument.name, "a Tensor", type(value).__name__))
    others.sort(key=lambda position: schema.inputs[position].optional)
    order, is_written = argument_order(caches, others)
    names = [schema.inputs[position].name for position in order]
    recipe = " ".join([*options, *names, *(output.name for output in schema.outputs)])
    node = _SchemaNode.writing([True, *is_written])(schema, outline, order, recipe)
    return node, as_tensor(recipe)


def node_for(name: str, values: Sequence[Any]) -> tuple[Any, Any]:
    """Return a node that fills every output, and its recipe. MindSpore compiles this function."""
    made: tuple[Any, Any] = _make_node(name, [outline_of(value) for value in values])
    return made

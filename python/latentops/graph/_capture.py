"""A model as an exported graph of tensors, and the way back to its own kind of result."""

import io
import operator
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from latentops.graph._arguments import PLAIN, Arguments
from latentops.graph._caches import Count, is_cache, put_together, take_apart
from latentops.graph._names import Names
from latentops.graph._numbers import Numbers
from latentops.graph._reach import EVERY_MODULES
from latentops.graph._snapshot import Snapshot
from latentops.graph._varying import Axes

# From the graph's results and the call's caches, which it fills, to the model's result.
Assemble = Callable[[Sequence[Any], Sequence[Any]], Any]
_TRACED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


class CaptureError(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return (
            "[optimize] model: expected one that torch.export can follow with these arguments, got"
            f" {self.reason}\nIf the model itself takes them, try"
            ' torch.compile(model, backend="latentops"), which optimises it in parts.'
        )


class SideEffectError(Exception):
    """A call changes an object other than a module, such as a hook's list. A plan would not."""


def _maker_of(leaf: Any, known: list[Any]) -> Callable[[Sequence[Any]], Any]:
    """Return what makes the leaf from the values that stand in the place of `known` at a call.

    That list starts with the call's caches, and gets the leaf's tensors and sizes. An object that
    holds some, such as a cache that the call has made, is pickled around them.
    """

    def position_of(value: Any) -> int | None:
        if isinstance(value, _TRACED):
            known.append(value)
            return len(known) - 1
        return (
            next((i for i, x in enumerate(known) if x is value), None) if is_cache(value) else None
        )

    if (position := position_of(leaf)) is not None:
        return operator.itemgetter(position)
    if leaf is None or isinstance(leaf, (int, float, str)):
        plain = int(leaf) if isinstance(leaf, Count) else leaf
        return lambda values: plain

    class Writer(pickle.Pickler):
        persistent_id = staticmethod(position_of)

    class Reader(pickle.Unpickler):
        def __init__(self, values: Sequence[Any]) -> None:
            super().__init__(io.BytesIO(skeleton.getvalue()))
            self.values = values

        def persistent_load(self, position: int) -> Any:
            return self.values[position]

    skeleton = io.BytesIO()
    Writer(skeleton).dump(leaf)
    return lambda values: Reader(values).load()


def _take_apart(result: Any, caches: Sequence[Any]) -> tuple[list[Any], Assemble]:
    """Return the tensors and sizes that a call leaves in its result and its caches."""
    known = list(caches)
    leaves, structure = pytree.tree_flatten(result, is_cache)
    makers = [_maker_of(leaf, known) for leaf in leaves]
    contents: list[Any] = []
    structures = [take_apart(cache, contents, lambda value: None) for cache in caches]
    content_makers = [_maker_of(leaf, known) for leaf in contents]

    def assemble(results: Sequence[Any], given: Sequence[Any]) -> Any:
        values = [*given, *results]
        left = (make(values) for make in content_makers)
        for cache, after in zip(given, structures, strict=True):
            put_together(after, left, cache)
        return pytree.tree_unflatten([make(values) for make in makers], structure)

    results, known[:] = known[len(caches) :], []  # The makers must not keep the trace alive.
    return results, assemble


def _fingerprint(value: Any) -> Any:
    leaves, structure = pytree.tree_flatten(
        list(value) if isinstance(value, set) else value, is_cache
    )
    return structure, [repr(each) if isinstance(each, PLAIN) else id(each) for each in leaves]


def _python_state(model: torch.nn.Module, arguments: Any) -> dict[str, Any]:
    """Return what a call could change, and a plan would not: attributes, and their contents."""
    state = {"a list or a dict among its arguments": _fingerprint(arguments)}
    for module in model.modules():
        for name, value in {**vars(module), **module._buffers, **module._parameters}.items():
            if name not in EVERY_MODULES:
                key = f"the attribute {name} of a {type(module).__name__} at {id(module):#x}"
                state[key] = _fingerprint(value)
    return state


class _Flat(torch.nn.Module):
    """The model, from tensors to tensors. `found` gets what puts its result together."""

    def __init__(
        self,
        model: torch.nn.Module,
        arguments: Arguments,
        numbers: Numbers,
        names: Names,
        found: Callable[..., None],
    ):
        super().__init__()
        self.model, self.with_tensors, self.found = model, arguments.with_tensors, found
        self.listening, self.names = numbers.listening, names
        # While torch traces, `self.model` may give a proxy.
        self.take_snapshot: Callable[[], Snapshot] = lambda: Snapshot(model)

    def forward(self, *given: torch.Tensor) -> tuple[Any, ...]:
        args, kwargs, caches = self.with_tensors(given)
        before = _python_state(self.model, (args, kwargs))
        snapshot = self.take_snapshot()
        self.names.are_complete &= not snapshot.has_getters
        with self.listening(), self.names.recording():
            result = self.model(*args, **kwargs)
        after = _python_state(self.model, (args, kwargs))
        for name in (name for name in before | after if after.get(name) != before.get(name)):
            raise RuntimeError(f"it changes {name}; if only its first call does, make that first")
        has_changed = snapshot.has_changed(self.names.may_write)
        if has_changed and snapshot.fingerprint != self.take_snapshot().fingerprint:
            raise SideEffectError
        results, assemble = _take_apart(result, caches)
        self.found(assemble)
        return tuple(results)


@dataclass
class Captured:
    module: GraphModule
    inputs: list[Node]  # one for each of the call's tensors
    state: dict[Node, Any]  # the model's own tensors
    assemble: Assemble


def _is_patched(model: torch.nn.Module) -> bool:
    return any(
        type(each).__module__.startswith("latentops.transformers") for each in model.modules()
    )


def capture(
    model: torch.nn.Module, arguments: Arguments, varying: Axes, numbers: Numbers, names: Names
) -> Captured:
    """It may leave fake tensors in the model, and copies of its lists: restore it afterwards."""
    found: list[Assemble] = []
    examples = tuple(tensor.detach() for tensor in arguments.tensors)
    # With AUTO, an axis that the model needs to be of one size simply keeps that size.
    axes = [{axis: Dim.AUTO for i, axis in varying if i == at} for at in range(len(examples))]
    try:
        program = torch.export.export(
            _Flat(model, arguments, numbers, names, found.append),
            examples,
            dynamic_shapes=(tuple(axes),) if varying else None,
            strict=False,
        )
    except SideEffectError:
        raise
    except Exception as error:
        if _is_patched(model):
            raise ValueError(
                "[optimize] model: expected one that is not patched, got one from"
                " latentops.transformers.patch, whose pages change with every call. It runs our"
                " kernels already: use it as it is, or unpatch it first."
            ) from error
        reason = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        raise CaptureError(reason) from error
    owned = {**program.state_dict, **program.constants}
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = list(zip(placeholders, program.graph_signature.input_specs, strict=True))
    return Captured(
        program.graph_module,
        [node for node, spec in specs if spec.kind == InputKind.USER_INPUT],
        {node: owned[spec.target] for node, spec in specs if spec.target is not None},
        found[-1],
    )

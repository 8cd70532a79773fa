"""A model as an exported graph of tensors, and the way back to its own kind of result."""

import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from latentops.graph._arguments import PLAIN, Arguments
from latentops.graph._names import Names
from latentops.graph._numbers import Numbers
from latentops.graph._reach import EVERY_MODULES
from latentops.graph._snapshot import Snapshot

Assemble = Callable[[Sequence[torch.Tensor]], Any]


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


def _take_apart(leaf: Any, tensors: list[torch.Tensor]) -> Assemble:
    """Add the leaf's tensors to the list. Objects such as transformers' caches are pickled."""
    if isinstance(leaf, torch.Tensor):
        tensors.append(leaf)
        position = len(tensors) - 1
        return lambda results: results[position]
    if leaf is None or isinstance(leaf, (int, float, str)):
        return lambda results: leaf

    class Writer(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, torch.Tensor):
                return None
            tensors.append(value)
            return len(tensors) - 1

    class Reader(pickle.Unpickler):
        def __init__(self, results: Sequence[torch.Tensor]) -> None:
            super().__init__(io.BytesIO(skeleton.getvalue()))
            self.results = results

        def persistent_load(self, position: int) -> torch.Tensor:
            return self.results[position]

    skeleton = io.BytesIO()
    Writer(skeleton).dump(leaf)
    return lambda results: Reader(results).load()


def _fingerprint(value: Any) -> Any:
    leaves, structure = pytree.tree_flatten(list(value) if isinstance(value, set) else value)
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

    def forward(self, *given: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = self.with_tensors(given)
        before = _python_state(self.model, (args, kwargs))
        snapshot = self.take_snapshot()
        self.names.are_complete &= not snapshot.has_getters
        with self.listening(), self.names.recording():
            leaves, structure = pytree.tree_flatten(self.model(*args, **kwargs))
        after = _python_state(self.model, (args, kwargs))
        for name in (name for name in before | after if after.get(name) != before.get(name)):
            raise RuntimeError(f"it changes {name}; if only its first call does, make that first")
        has_changed = snapshot.has_changed(self.names.may_write)
        if has_changed and snapshot.fingerprint != self.take_snapshot().fingerprint:
            raise SideEffectError
        tensors: list[torch.Tensor] = []
        parts = [_take_apart(leaf, tensors) for leaf in leaves]
        self.found(lambda results: pytree.tree_unflatten([p(results) for p in parts], structure))
        return tuple(tensors)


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
    model: torch.nn.Module, arguments: Arguments, numbers: Numbers, names: Names
) -> Captured:
    """It may leave fake tensors in the model, and copies of its lists: restore it afterwards."""
    found: list[Assemble] = []
    examples = tuple(tensor.detach() for tensor in arguments.tensors)
    try:
        program = torch.export.export(
            _Flat(model, arguments, numbers, names, found.append), examples, strict=False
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

"""What a model owns, and whether that is still what it was planned with."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from latentops.graph._arguments import has_plain_memory, storage_of
from latentops.graph._snapshot import Snapshot
from latentops.graph._walk import Counts


def _named_by(function: Any, seen: set[int]) -> list[Any]:
    """Return the modules and tensors that a function is bound to or names, or those it calls do."""
    if id(function) in seen:
        return []
    seen.add(id(function))
    if isinstance(function, (torch.nn.Module, torch.Tensor)):
        return [function]
    if isinstance(function, functools.partial):
        parts = [function.func, *function.args, *function.keywords.values()]
    elif inspect.ismethod(function):
        parts = [function.__self__]
    elif inspect.isfunction(function):
        names = inspect.getclosurevars(function)
        own = [
            value
            for value in names.globals.values()
            if not inspect.isfunction(value) or value.__globals__ is function.__globals__
        ]
        parts = [*names.nonlocals.values(), *own, *(function.__defaults__ or ())]
    elif isinstance(function, (list, tuple, dict)):
        parts = list(function.values() if isinstance(function, dict) else function)
    else:
        parts = []
    return [found for part in parts for found in _named_by(part, seen)]


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function
        for number, owned in enumerate(_named_by(function, set())):
            setattr(self, f"owned{number}", owned)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class State:
    """A model as it is now: its Python objects, and where each of its tensors lies.

    A plan suits any state with the same `tensor_layouts` and `snapshot.fingerprint`.
    """

    def __init__(self, model: Callable[..., Any], counts: Counts) -> None:
        self.module = model if isinstance(model, torch.nn.Module) else _Function(model)
        is_function = isinstance(self.module, _Function)
        self._roots = list(self.module.children()) if is_function else [self.module]
        self.snapshot = Snapshot(self.module, counts)
        self._tensors = self.snapshot.tensors
        self._plain = list(filter(has_plain_memory, self._tensors))
        # These show an assignment to `.data`, and keep the old address from being used again.
        self._aliases = [each.data for each in self._plain]
        self.tensor_layouts = {
            id(each): _layout(each) if has_plain_memory(each) else None for each in self._tensors
        }
        registered = set(map(id, (*self.module.parameters(), *self.module.buffers())))
        self.loose_tensors = [each for each in self._plain if id(each) not in registered]
        self.storages = frozenset(map(storage_of, self._plain))

    def is_current(self) -> bool:
        return self.snapshot.is_current() and all(
            map(torch.Tensor.is_set_to, self._plain, self._aliases)
        )

    def which_require_grad(self) -> tuple[bool, ...]:
        return tuple(each.requires_grad for each in self._tensors)

    def is_training(self) -> bool:
        return any(root.training for root in self._roots)

    def needs_gradients(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        values = (*self._tensors, *pytree.tree_leaves((args, kwargs)))
        return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)

"""What a model owns, and whether that is still what it was planned with."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from latentops.graph._arguments import storage_of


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


def as_module(model: Callable[..., Any]) -> torch.nn.Module:
    return model if isinstance(model, torch.nn.Module) else _Function(model)


class State:
    """The parameters, buffers, tensor attributes, submodules and modes that a model has now."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._roots = list(model.children()) if isinstance(model, _Function) else [model]
        modules = list(model.modules())
        self._tables: list[Mapping[str, Any]] = [
            table for each in modules for table in (each._parameters, each._buffers, each._modules)
        ]
        self._sizes = list(map(len, self._tables))
        self._slots = [(table, *entry) for table in self._tables for entry in table.items()]
        self._slots += [
            (vars(each), name, value)
            for each in modules
            for name, value in vars(each).items()
            if name == "training" or isinstance(value, torch.Tensor)
        ]
        self._tensors = [value for _, _, value in self._slots if isinstance(value, torch.Tensor)]
        self._strided = [each for each in self._tensors if each.layout == torch.strided]
        self._addresses = list(map(torch.Tensor.data_ptr, self._strided))
        self.storages = frozenset(map(storage_of, self._tensors))

    def is_current(self) -> bool:
        return (
            self._sizes == list(map(len, self._tables))
            and all(table.get(name) is value for table, name, value in self._slots)
            and self._addresses == list(map(torch.Tensor.data_ptr, self._strided))
        )

    def is_training(self) -> bool:
        return any(root.training for root in self._roots)

    def needs_gradients(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        values = (*self._tensors, *pytree.tree_leaves((args, kwargs)))
        return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)

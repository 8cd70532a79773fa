"""Notices when a model's tensors are swapped for others."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from latentops.graph._arguments import storage_of


class State:
    """The parameters, buffers, tensor attributes and submodules that a model has now."""

    def __init__(self, model: torch.nn.Module) -> None:
        tables: list[Mapping[str, Any]] = [
            table
            for module in model.modules()
            for table in (module._parameters, module._buffers, module._modules, vars(module))
        ]
        self._slots = [
            (table, name, value)
            for table in tables
            for name, value in table.items()
            if isinstance(value, (torch.Tensor, torch.nn.Module))
        ]
        self._tensors = [value for _, _, value in self._slots if isinstance(value, torch.Tensor)]
        self._addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        self.storages = frozenset(map(storage_of, self._tensors))

    def is_current(self) -> bool:
        return all(table.get(name) is value for table, name, value in self._slots) and (
            self._addresses == list(map(torch.Tensor.data_ptr, self._tensors))
        )

    def needs_gradients(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        values = (*self._tensors, *pytree.tree_leaves((args, kwargs)))
        return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)

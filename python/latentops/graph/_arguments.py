"""A call's arguments: its tensors, and all that a plan for it depends on."""

import enum
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from latentops._cache import Fields, LatentCache

PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, enum.Enum)


def _cache_of(fields: Any, context: None) -> LatentCache:
    cache = LatentCache.__new__(LatentCache)
    cache.fields = Fields(*fields)
    return cache


pytree.register_pytree_node(LatentCache, lambda cache: (list(cache.fields), None), _cache_of)


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def has_plain_memory(value: object) -> bool:
    """Whether it is a tensor whose values lie in memory as its strides say."""
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_encoded = value.is_nested or value.is_quantized or value.is_conj() or value.is_neg()
    return value.layout == torch.strided and (value.is_cpu or value.is_cuda) and not is_encoded


class Arguments:
    """`names` holds the position or the keyword of each tensor's argument."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.names: list[int | str] = []
        self._parts: dict[int | str, tuple[list[Any], Any]] = {}
        given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        for name, value in given:
            is_leaf = isinstance(value, (torch.Tensor, *PLAIN))
            leaves, _ = self._parts[name] = (
                ([value], None) if is_leaf else pytree.tree_flatten(value)
            )
            for leaf in leaves:
                if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
                    self.tensors.append(leaf)
                    self.names.append(name)
                elif not isinstance(leaf, PLAIN):
                    got = getattr(leaf, "layout", type(leaf).__name__)
                    raise TypeError(
                        f"[optimize] argument {name}: expected strided tensors and plain values,"
                        f" or lists, tuples or dicts of them, got {got}"
                    )

    def key(self, weight_storages: Container[int]) -> Hashable:
        """It covers layouts, plain values, and which tensors share memory."""
        storages = [storage_of(tensor) for tensor in self.tensors]
        sharing = tuple(
            -each if each in weight_storages else storages.index(each) for each in storages
        )
        return sharing, *(
            (name, structure, *map(_describe, leaves))
            for name, (leaves, structure) in self._parts.items()
        )

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> tuple[list[Any], dict[str, Any]]:
        left = iter(tensors)
        values = {}
        for name, (leaves, structure) in self._parts.items():
            new = [next(left) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
            values[name] = new[0] if structure is None else pytree.tree_unflatten(new, structure)
        args = [value for name, value in values.items() if isinstance(name, int)]
        return args, {name: value for name, value in values.items() if isinstance(name, str)}


def _describe(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.device, leaf.shape, leaf.stride()
    return type(leaf), repr(leaf)  # 1 is not 1.0, nor 0.0 -0.0, and NaN is NaN

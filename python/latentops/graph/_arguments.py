"""A call's arguments: its tensors, and all that a plan for it depends on."""

import enum
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from latentops._cache import Fields, LatentCache
from latentops.graph._caches import Count, is_cache, put_together, take_apart
from latentops.graph._sizes import measures_of

PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, enum.Enum)


def _cache_of(fields: Any, context: None) -> LatentCache:
    cache = LatentCache.__new__(LatentCache)
    cache.fields = Fields(*fields)
    return cache


pytree.register_pytree_node(LatentCache, lambda cache: (list(cache.fields), None), _cache_of)


def storage_of(tensor: torch.Tensor) -> int:
    has_storage = tensor.layout == torch.strided and not is_traceable_wrapper_subclass(tensor)
    return tensor.untyped_storage().data_ptr() if has_storage else id(tensor)


def has_plain_memory(value: object) -> bool:
    """Whether it is a tensor whose values lie in memory as its strides say."""
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_encoded = value.is_nested or value.is_quantized or value.is_conj() or value.is_neg()
    return value.layout == torch.strided and (value.is_cpu or value.is_cuda) and not is_encoded


class _Tensor(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    rank: int


@dataclass
class _Plain:
    """It is compared by its text: 1 is not 1.0, nor 0.0 -0.0, and NaN is NaN."""

    kind: type
    text: str
    value: Any = field(compare=False)


class _Cache(NamedTuple):
    structure: Any
    tensors: tuple[_Tensor, ...]


class ArgumentError(TypeError):
    """A call has an argument that no plan can take."""


class Arguments:
    """`names` holds the position or the keyword of each tensor's argument.

    A `Count` of n is a tensor of shape [n, 0] here, so that it can vary as any size does.
    """

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        self.tensors: list[torch.Tensor] = []
        self.names: list[int | str] = []
        self.counts: list[int] = []  # positions in `tensors`
        self.caches: list[Any] = []
        self._parts: dict[int | str, tuple[tuple[Any, ...], Any]] = {}
        for name, value in self.given.items():
            is_leaf = isinstance(value, (torch.Tensor, *PLAIN)) or is_cache(value)
            leaves, structure = ([value], None) if is_leaf else pytree.tree_flatten(value, is_cache)
            self._parts[name] = tuple(self._add(name, leaf) for leaf in leaves), structure
        self.measures = measures_of(self.tensors)

    def _add(self, name: int | str, leaf: Any) -> Any:
        """Return what stands for the leaf in `_parts`."""

        def check(value: Any) -> None:
            if not isinstance(value, PLAIN):
                got = getattr(value, "layout", type(value).__name__)
                raise ArgumentError(
                    f"[optimize] argument {name}: expected strided tensors, plain values and"
                    f" caches, or lists, tuples or dicts of them, got {got}"
                )

        if is_cache(leaf):
            if any(leaf is each for each in self.caches):
                raise ArgumentError(f"[optimize] argument {name}: expected a cache once, got twice")
            self.caches.append(leaf)
            inside: list[Any] = []
            structure = take_apart(leaf, inside, check)
            return _Cache(structure, tuple(self._add(name, each) for each in inside))
        if isinstance(leaf, Count):
            self.counts.append(len(self.tensors))
            leaf = torch.empty((leaf, 0), device="cpu")
        elif not (isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided):
            check(leaf)
            return _Plain(type(leaf), repr(leaf), leaf)
        self.tensors.append(leaf)
        self.names.append(name)
        return _Tensor(leaf.dtype, leaf.device, leaf.ndim)

    def key(self, weight_storages: Container[int]) -> Any:
        """It covers all but `measures`: types, plain values, and which tensors share memory."""
        storages = [storage_of(tensor) for tensor in self.tensors]
        sharing = [-each if each in weight_storages else storages.index(each) for each in storages]
        return sharing, self.counts, list(self._parts.items())

    def with_tensors(
        self, tensors: Sequence[torch.Tensor]
    ) -> tuple[list[Any], dict[str, Any], list[Any]]:
        """Return the same call with other tensors: its arguments, its keywords and its caches."""
        left = (each.shape[0] if i in self.counts else each for i, each in enumerate(tensors))
        values, caches = {}, []

        def made(part: Any) -> Any:
            if isinstance(part, _Cache):
                caches.append(put_together(part.structure, left))
                return caches[-1]
            return part.value if isinstance(part, _Plain) else next(left)

        for name, (parts, structure) in self._parts.items():
            new = list(map(made, parts))
            values[name] = new[0] if structure is None else pytree.tree_unflatten(new, structure)
        args = [value for name, value in values.items() if isinstance(name, int)]
        return args, {name: each for name, each in values.items() if isinstance(name, str)}, caches

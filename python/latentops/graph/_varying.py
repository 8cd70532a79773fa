"""The sizes that a plan lets vary: those that are declared, and those that have changed."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from latentops.graph._arguments import Arguments
from latentops.graph._settings import refuse

Axes = frozenset[tuple[int, int]]  # the position of one of a call's tensors, and an axis of it


class Sizes(NamedTuple):
    """Those of the call that a plan was made for."""

    layouts: tuple[tuple[torch.Size, tuple[int, ...]], ...]  # each tensor's shape and strides
    varying: Axes

    @classmethod
    def of(cls, arguments: Arguments, varying: Axes) -> "Sizes":
        return cls(tuple((each.shape, each.stride()) for each in arguments.tensors), varying)

    @property
    def symbolic(self) -> Axes:
        """torch treats the sizes 0 and 1 as constants, as they broadcast and need no stride."""
        return frozenset((i, axis) for i, axis in self.varying if self.layouts[i][0][axis] > 1)

    def shows_to_vary(self, i: int, axis: int, tensor: torch.Tensor) -> bool:
        """Strides vary only with their sizes, so if they alone have changed, every axis varies."""
        shape, strides = self.layouts[i]
        has_new_strides = shape == tensor.shape and strides != tensor.stride()
        return (i, axis) in self.varying or shape[axis] != tensor.shape[axis] or has_new_strides


def as_flags(declared: Any) -> Any:
    """Return torch.export's `dynamic_shapes` with True for each axis that varies, and else None."""

    def flag(leaf: Any) -> bool | None:
        if leaf is None or type(leaf) is int or leaf == Dim.STATIC:
            return None
        if not isinstance(leaf, (Dim, type(Dim.AUTO))):
            refuse(
                ValueError, "dynamic_shapes", "a torch.export.Dim or None for each axis", repr(leaf)
            )
        return True

    return pytree.tree_map(flag, declared)


def _flagged(name: int | str, value: Any, flags: Any) -> Iterator[tuple[torch.Tensor, int]]:
    if flags is None or not isinstance(value, (torch.Tensor, Mapping, list, tuple)):
        return
    if flags is True:
        refuse(
            ValueError,
            "dynamic_shapes",
            f"a dict or a tuple of axes for argument {name}",
            "one Dim",
        )
    for key, flag in flags.items() if isinstance(flags, Mapping) else enumerate(flags):
        if not isinstance(value, torch.Tensor):
            parts = value if isinstance(value, Mapping) else dict(enumerate(value))
            yield from _flagged(name, parts.get(key), flag)
        elif not (isinstance(key, int) and -value.ndim <= key < value.ndim):
            refuse(
                ValueError,
                "dynamic_shapes",
                f"one of the {value.ndim} axes of argument {name}",
                repr(key),
            )
        elif flag:
            yield value, key % value.ndim


def every_axis(arguments: Arguments) -> Axes:
    return frozenset((i, axis) for i, x in enumerate(arguments.tensors) for axis in range(x.ndim))


def axes_to_vary(
    arguments: Arguments, declared: Mapping[int | str, Any], earlier: Iterable[Sizes]
) -> Axes:
    """`earlier` has the calls that differed from this one only in their sizes or strides."""
    flagged = {
        (id(tensor), axis)
        for name, value in arguments.given.items()
        for tensor, axis in _flagged(name, value, declared.get(name))
    }
    earlier, tensors = list(earlier), arguments.tensors
    return frozenset(
        (i, axis)
        for i, axis in every_axis(arguments)
        if (id(tensors[i]), axis) in flagged
        or i in arguments.counts
        or any(each.shows_to_vary(i, axis, tensors[i]) for each in earlier)
    )

"""transformers' caches as arguments.

A call changes its cache by giving the layers new tensors. So a cache is taken apart into a
structure and its tensors, before the call and after it. The plan maps the first tensors to the
second, and the caller's own objects are then filled with those.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

_LEAF = ("leaf",)


class Count(int):
    """An int that varies as a size does, such as the number of tokens that a cache has seen."""


def can_be_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 40


def is_cache(value: object) -> bool:
    """Whether it is a cache, or a layer of one."""
    module = sys.modules.get("transformers.cache_utils")
    return module is not None and isinstance(value, (module.Cache, module.CacheLayerMixin))


def take_apart(value: Any, leaves: list[Any], check: Callable[[Any], None], name: Any = "") -> Any:
    """Return a hashable structure, and add its tensors and counts to `leaves`.

    `check` sees each other value in it, and `name` is that of the attribute that holds this one.
    """
    is_count = can_be_count(value) and str(name).startswith(("cumulative_length", "max_cache_len"))
    if is_count or isinstance(value, (torch.Tensor, torch.SymInt)):
        leaves.append(Count(value) if is_count else value)
        return _LEAF
    if type(value) in (list, tuple):
        return "items", type(value), tuple(take_apart(each, leaves, check) for each in value)
    if type(value) is dict or is_cache(value):
        entries = (value if type(value) is dict else vars(value)).items()
        parts = tuple((key, take_apart(each, leaves, check, key)) for key, each in entries)
        return "entries", type(value), parts
    if not isinstance(value, type):
        check(value)
    return "plain", type(value), value


def put_together(structure: Any, leaves: Iterator[Any], old: Any = None) -> Any:
    """The reverse. Where `old` has a cache or a layer of the same class, that object is filled."""
    if structure == _LEAF:
        return next(leaves)
    form, kind, parts = structure
    if form == "plain":
        return parts
    if form == "items":
        before = dict(enumerate(old)) if type(old) is kind else {}
        return kind(put_together(each, leaves, before.get(i)) for i, each in enumerate(parts))
    made = old if type(old) is kind else kind.__new__(kind)
    table = made if kind is dict else vars(made)
    entries = {key: put_together(each, leaves, table.get(key)) for key, each in parts}
    table.clear()
    table.update(entries)
    return made

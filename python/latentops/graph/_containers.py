"""Reads, compares and refills Python's containers, a class's attributes among them."""

import gc
from collections import OrderedDict
from collections.abc import Collection, Iterable
from itertools import chain, filterfalse
from operator import is_
from typing import Any

from latentops.torch import _compat

ABSENT = object()


def _mapping_base(table: Any) -> Any:
    """A subclass may be frozen, or load its values on demand, so its own methods are avoided."""
    return OrderedDict if isinstance(table, OrderedDict) else dict


def views(container: Any) -> tuple[Collection[Any], ...]:
    """Return live views that, between them, show all that a container holds."""
    if isinstance(container, dict):
        base = _mapping_base(container)
        return base.keys(container), base.values(container)
    if isinstance(container, type):
        return vars(container).keys(), vars(container).values()
    return (container,)


def are_same(now: Collection[Any], then: Collection[Any]) -> bool:
    return len(now) == len(then) and all(map(is_, now, then))


def changed_entries(table: Any, contents: list[list[Any]]) -> dict[str, Any]:
    """Return the former values of those attributes that have been set, added or deleted."""
    before = dict(zip(*contents, strict=True))
    now = dict(vars(table) if isinstance(table, type) else table)
    former = {name: before.get(name, ABSENT) for name in before | now}
    return {name: value for name, value in former.items() if now.get(name, ABSENT) is not value}


def set_entry(table: Any, name: str, value: Any) -> None:
    if isinstance(table, type):
        delattr(table, name) if value is ABSENT else setattr(table, name, value)
    elif value is ABSENT:
        del table[name]
    else:
        table[name] = value


def refill(container: Any, contents: list[list[Any]]) -> None:
    if isinstance(container, dict):
        base = _mapping_base(container)
        base.clear(container)
        for key, value in zip(*contents, strict=True):
            base.__setitem__(container, key, value)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents[0])


def has_tag(container: Any) -> bool:
    """An OrderedDict keeps its order outside the dict, where the tag does not see it change."""
    is_ordered = isinstance(container, OrderedDict) and len(container) > 1
    return isinstance(container, (dict, type)) and not is_ordered


def table_of(container: Any) -> Any:
    """A class shows its dict only through a proxy."""
    return gc.get_referents(vars(container))[0] if isinstance(container, type) else container


class Contents:
    """What some containers hold now."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self._views = [view for container in containers for view in views(container)]
        self._sizes = list(map(len, self._views))
        self._filled = list(filter(len, self._views))
        self._items = list(chain.from_iterable(self._filled))

    def are_same(self) -> bool:
        return list(map(len, self._views)) == self._sizes and all(
            map(is_, chain.from_iterable(self._filled), self._items)
        )


class Watch:
    """As Contents, but a dict is read only if its tag has changed."""

    def __init__(self, containers: Collection[Any]) -> None:
        self._tables = [table_of(each) for each in containers if has_tag(each)]
        self._tags = self._read_tags()
        self._tagged = Contents(filter(has_tag, containers))
        self._untagged = Contents(filterfalse(has_tag, containers))

    def _read_tags(self) -> list[int] | None:
        tagger = _compat.dict_tagger()
        return None if tagger is None else list(map(tagger, self._tables))

    def are_same(self) -> bool:
        if (tags := self._read_tags()) is None or tags != self._tags:
            if not self._tagged.are_same():
                return False
            self._tags = tags
        return self._untagged.are_same()

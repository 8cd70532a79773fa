"""A record of the Python objects that a model can reach, to notice a change or to undo one.

A plan holds whatever the model's Python code decided as it was traced. So before each call, every
container that the code could have read is compared with this record. That is done by identity, or
by a dict's tag, in loops that run in C. It costs a few microseconds for each module.
"""

import contextlib
import gc
import hashlib
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, filterfalse
from operator import attrgetter, is_, methodcaller
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from latentops.graph import _reach
from latentops.graph._arguments import PLAIN
from latentops.torch import _compat

# Whether an attribute counts, by its owner's class and its name.
Counts = Callable[[type, str], bool]

_ABSENT = object()
_MOST_ARRAY_BYTES = 1 << 18  # of a NumPy array that is compared at each call
# The other tables that every module has are for checkpoints and the backward pass.
_IDLE_TABLES = _reach.EVERY_MODULES - {
    "training",
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
}


@dataclass(frozen=True)
class Fingerprint:
    """Equal for two states of a model whose values are equal, even if they are other objects."""

    digest: bytes
    # The digest has the addresses of these, which must not be given to other objects.
    held: list[Any] = field(compare=False, repr=False)


class _Field(NamedTuple):
    """A variable outside any container: a slot, a closure's cell or a global."""

    key: tuple[int, str]  # the id of its owner, and its name
    read: Callable[[], Any]
    write: Callable[[Any], None]
    value: Any


def _mapping_base(table: Any) -> Any:
    """A subclass may be frozen, or load its values on demand, so its own methods are avoided."""
    return OrderedDict if isinstance(table, OrderedDict) else dict


def _views(container: Any) -> tuple[Collection[Any], ...]:
    """Return live views that, between them, show all that a container holds."""
    if isinstance(container, dict):
        base = _mapping_base(container)
        return base.keys(container), base.values(container)
    if isinstance(container, type):
        return vars(container).keys(), vars(container).values()
    return (container,)


def _are_same(now: Collection[Any], then: Collection[Any]) -> bool:
    return len(now) == len(then) and all(map(is_, now, then))


def _changed_entries(table: Any, contents: list[list[Any]]) -> dict[str, Any]:
    """Return the former values of those attributes that have been set, added or deleted."""
    before = dict(zip(*contents, strict=True))
    now = dict(vars(table) if isinstance(table, type) else table)
    former = {name: before.get(name, _ABSENT) for name in before | now}
    return {name: value for name, value in former.items() if now.get(name, _ABSENT) is not value}


def _set_entry(table: Any, name: str, value: Any) -> None:
    if isinstance(table, type):
        delattr(table, name) if value is _ABSENT else setattr(table, name, value)
    elif value is _ABSENT:
        del table[name]
    else:
        table[name] = value


def _leave(value: Any) -> None:
    """The `write` of a field that is not put back."""


def _refill(container: Any, contents: list[list[Any]]) -> None:
    if isinstance(container, dict):
        base = _mapping_base(container)
        base.clear(container)
        for key, value in zip(*contents, strict=True):
            base.__setitem__(container, key, value)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents[0])


def _has_tag(container: Any) -> bool:
    """An OrderedDict keeps its order outside the dict, where the tag does not see it change."""
    is_ordered = isinstance(container, OrderedDict) and len(container) > 1
    return isinstance(container, (dict, type)) and not is_ordered


def _table_of(container: Any) -> Any:
    """A class shows its dict only through a proxy."""
    return gc.get_referents(vars(container))[0] if isinstance(container, type) else container


class _Contents:
    """What some containers hold now."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self._views = [view for container in containers for view in _views(container)]
        self._sizes = list(map(len, self._views))
        self._filled = list(filter(len, self._views))
        self._items = list(chain.from_iterable(self._filled))

    def are_same(self) -> bool:
        return list(map(len, self._views)) == self._sizes and all(
            map(is_, chain.from_iterable(self._filled), self._items)
        )


def every_attribute(owner: type, name: str) -> bool:
    return True


class Snapshot:
    """It goes from `root` through the attributes that count, which by default is all of them.

    `tensors` are all that it reached; what they hold is not recorded. `has_getters` says whether it
    met an `attrgetter` or its like, which reads an attribute that no code spells.
    """

    def __init__(self, root: object, counts: Counts = every_attribute) -> None:
        self.tensors: list[torch.Tensor] = []
        self.has_getters = False
        self._root, self._counts = root, counts
        self._owners: dict[int, type] = {}  # by the id of each table of attributes
        self._containers: list[tuple[Any, list[list[Any]]]] = []
        self._fields: list[_Field] = []
        self._objects: list[Any] = []
        self._arrays: list[np.ndarray[Any, Any]] = []
        self._held: list[Any] = []
        self.fingerprint = Fingerprint(self._walk(root), self._held)

        containers = [container for container, _ in self._containers]
        self._tables = [_table_of(each) for each in containers if _has_tag(each)]
        self._tags = self._read_tags()
        self._tagged = _Contents(filter(_has_tag, containers))
        self._untagged = _Contents(filterfalse(_has_tag, containers))
        self._types = list(map(type, self._objects))
        self._bytes = [array.tobytes() for array in self._arrays]

    def _read_tags(self) -> list[int] | None:
        tagger = _compat.dict_tagger()
        return None if tagger is None else list(map(tagger, self._tables))

    def is_current(self) -> bool:
        """Whether every variable still holds the very object that it held."""
        if (tags := self._read_tags()) is None or tags != self._tags:
            if not self._tagged.are_same():
                return False
            self._tags = tags
        return (
            self._untagged.are_same()
            and list(map(type, self._objects)) == self._types
            and all(read() is value for _, read, _, value in self._fields)
            and [array.tobytes() for array in self._arrays] == self._bytes
        )

    def changed_attributes(self) -> list[str]:
        return [
            f"{owner.__name__}.{name}"
            for table, contents in self._containers
            if (owner := self._owners.get(id(table)))
            for name in _changed_entries(table, contents)
            if self._counts(owner, name)
        ]

    def has_changed(self, counts: Counts) -> bool:
        """Whether a change can be reached through the attributes that count."""
        return not self.is_current() and any(self._undoing(counts, self._reached(counts)))

    def restore(self, counts: Counts) -> None:
        """Undo those changes, in the same containers. An old value may lead to further ones."""
        done: set[object] = set()
        while not self.is_current() and (reached := (self._reached(counts) & self._keys()) - done):
            done |= reached
            for undo in list(self._undoing(counts, reached)):
                undo()

    def _keys(self) -> set[object]:
        watched = (*(container for container, _ in self._containers), *self._arrays)
        return {*map(id, watched), *(each.key for each in self._fields)}

    def _reached(self, counts: Counts) -> set[object]:
        return Snapshot(self._root, counts)._keys()

    def _undoing(self, counts: Counts, keys: set[object]) -> Iterator[Callable[[], None]]:
        for container, contents in self._containers:
            if id(container) not in keys or all(map(_are_same, _views(container), contents)):
                continue
            if (owner := self._owners.get(id(container))) is None:
                yield partial(_refill, container, contents)
                continue
            for name, value in _changed_entries(container, contents).items():
                if counts(owner, name):
                    yield partial(_set_entry, container, name, value)
        for key, read, write, value in self._fields:
            if key in keys and read() is not value:
                yield partial(write, value)
        for array, data in zip(self._arrays, self._bytes, strict=True):
            if id(array) in keys and array.tobytes() != data:
                yield partial(
                    np.copyto, array, np.frombuffer(data, array.dtype).reshape(array.shape)
                )

    def _walk(self, root: object) -> bytes:
        """Record all that can be reached, and return a digest of its structure and values."""
        words: list[object] = []
        seen: dict[int, tuple[int, Any]] = {}  # which keeps each object alive, and so its id unique
        left = [root]
        while left:
            value = left.pop()
            if isinstance(value, (*PLAIN, np.generic)):
                words.append((id(type(value)), repr(value)))
            elif id(value) in seen:
                words.append(seen[id(value)][0])
            else:
                seen[id(value)] = len(seen), value
                parts = self._open(value)
                if parts is None:
                    self._held.append(value)
                    words.append([id(value)])
                else:
                    self._held.append(type(value))
                    words.append([id(type(value)), len(parts)])
                    left += parts
        return hashlib.sha256(repr(words).encode()).digest()

    def _open(self, value: Any) -> list[Any] | None:
        """Watch an object, and return its parts; or None, if only its identity counts."""
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return None
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject or value.nbytes > _MOST_ARRAY_BYTES:
                return None
            self._arrays.append(value)
            return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).digest()]
        if isinstance(value, type):
            return self._open_class(value)
        if isinstance(value, FunctionType):
            return self._open_function(value)
        if _reach.is_users_module(value):
            variables = self._watch_attributes(ModuleType, vars(value))
            return [part for pair in variables if not pair[0].startswith("__") for part in pair]
        if isinstance(value, ContextVar):
            return [self._watch_field((id(value), ""), partial(value.get, _ABSENT), _leave)]
        if isinstance(value, threading.local):  # Each thread sees a dict of its own.
            own = self._watch_field((id(value), ""), partial(vars, value), _leave)
            return [*chain.from_iterable(self._watch_attributes(type(value), own))]
        self.has_getters |= isinstance(value, (attrgetter, methodcaller))
        if isinstance(value, weakref.ref):
            return [value()]
        parts = list(_reach.fixed_parts(value))
        is_container = isinstance(value, (dict, list, set, deque))
        if is_container:
            parts += chain.from_iterable(self._watch(value))
        if _reach.has_settings(value):
            parts += self._open_attributes(value)
        return parts if parts or is_container or isinstance(value, tuple) else None

    def _open_attributes(self, value: Any) -> list[Any]:
        parts: list[Any] = []
        if type(value).__dictoffset__:
            is_module = isinstance(value, torch.nn.Module)
            for name, part in self._watch_attributes(type(value), vars(value)):
                if not (is_module and name in _IDLE_TABLES):
                    parts += name, part
        for kind in type(value).__mro__:
            for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
                if isinstance(slot, MemberDescriptorType) and self._counts(type(value), name):
                    parts.append(self._watch_attribute(value, name))
        if not (parts or type(value).__dictoffset__):
            return []  # It is written in C, and its state is hidden.
        self._objects.append(value)
        return [type(value), *parts]

    def _open_class(self, kind: type) -> list[Any] | None:
        classes = _reach.classes_of(kind)
        if kind not in classes:
            return None
        self._held.append(kind)
        parts: list[Any] = [id(kind), *classes[1:]]
        for name, part in self._watch_attributes(kind, kind):
            # Python adds some special names by itself, as when an object is first copied.
            if not name.startswith("__") or name in ("__call__", "__getattr__", "__getitem__"):
                if isinstance(part, FunctionType) and _reach.is_installed(part):
                    self._held.append(part)
                    parts += name, id(part), *_reach.decorated_by(part)
                else:
                    parts += name, part
        return parts

    def _open_function(self, function: FunctionType) -> list[Any]:
        parts: list[Any] = [function.__code__, function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                parts.append(self._watch_attribute(cell, "cell_contents"))
        if not _reach.is_installed(function):
            parts += (self._watch_attribute(function, n) for n in ("__code__", "__defaults__"))
            parts.append(vars(function))
            named = {(id(each.table), *each[1:]): each for each in _reach.named_globals(function)}
            for table, name, is_prefix in named.values():
                value = self._watch_global(table, name)
                parts += [] if is_prefix else [value]
        return parts

    def _watch(self, container: Any) -> list[list[Any]]:
        contents = [list(view) for view in _views(container)]
        self._containers.append((container, contents))
        return contents

    def _watch_attributes(self, owner: type, table: Any) -> list[tuple[str, Any]]:
        """Return those that count. Python looks up special methods without spelling their names."""
        self._owners[id(table)] = owner
        pairs = zip(*self._watch(table), strict=True)
        return [each for each in pairs if each[0].startswith("__") or self._counts(owner, each[0])]

    def _watch_attribute(self, owner: Any, name: str) -> Any:
        def write(value: Any) -> None:
            if value is _ABSENT:
                object.__delattr__(owner, name)
            else:
                object.__setattr__(owner, name, value)

        return self._watch_field((id(owner), name), partial(getattr, owner, name, _ABSENT), write)

    def _watch_global(self, table: dict[str, Any], name: str) -> Any:
        read, write = partial(table.get, name, _ABSENT), partial(_set_entry, table, name)
        return self._watch_field((id(table), name), read, write)

    def _watch_field(
        self, key: tuple[int, str], read: Callable[[], Any], write: Callable[[Any], None]
    ) -> Any:
        self._fields.append(_Field(key, read, write, value := read()))
        return value

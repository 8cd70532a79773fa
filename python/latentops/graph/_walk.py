"""A walk over the Python objects that a model can reach, which lists the places that may change."""

import contextlib
import hashlib
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from operator import attrgetter, methodcaller
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from latentops.graph import _reach
from latentops.graph._arguments import PLAIN
from latentops.graph._containers import ABSENT, set_entry, views

# Whether an attribute counts, by its owner's class and its name.
Counts = Callable[[type, str], bool]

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


class Field(NamedTuple):
    """A variable outside any container: a slot, a closure's cell or a global."""

    key: tuple[int, str]  # the id of its owner, and its name
    read: Callable[[], Any]
    write: Callable[[Any], None]
    value: Any


def _leave(value: Any) -> None:
    """The `write` of a field that is not put back."""


def every_attribute(owner: type, name: str) -> bool:
    return True


class Walk:
    """It goes from `root` through the attributes that count.

    `tensors` are all that it reached; what they hold is not recorded. `has_getters` says whether it
    met an `attrgetter` or its like, which reads an attribute that no code spells.
    """

    def __init__(self, root: object, counts: Counts) -> None:
        self.tensors: list[torch.Tensor] = []
        self.has_getters = False
        self.containers: list[tuple[Any, list[list[Any]]]] = []  # each with what it held
        self.owners: dict[int, type] = {}  # by the id of each container that holds attributes
        self.fields: list[Field] = []
        self.objects: list[Any] = []  # whose class may be swapped
        self.arrays: list[np.ndarray[Any, Any]] = []
        self._counts = counts
        self._held: list[Any] = []
        self.fingerprint = Fingerprint(self._walk(root), self._held)

    def places(self) -> set[object]:
        """Name each container, array and field in a way that another walk would too."""
        watched = (*(container for container, _ in self.containers), *self.arrays)
        return {*map(id, watched), *(each.key for each in self.fields)}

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
            self.arrays.append(value)
            return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).digest()]
        if isinstance(value, type):
            return self._open_class(value)
        if isinstance(value, FunctionType):
            return self._open_function(value)
        if _reach.is_users_module(value):
            variables = self._watch_attributes(ModuleType, vars(value))
            return [part for pair in variables if not pair[0].startswith("__") for part in pair]
        if isinstance(value, ContextVar):
            return [self._watch_field((id(value), ""), partial(value.get, ABSENT), _leave)]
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
        self.objects.append(value)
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
        contents = [list(view) for view in views(container)]
        self.containers.append((container, contents))
        return contents

    def _watch_attributes(self, owner: type, table: Any) -> list[tuple[str, Any]]:
        """Return those that count. Python looks up special methods without spelling their names."""
        self.owners[id(table)] = owner
        pairs = zip(*self._watch(table), strict=True)
        return [each for each in pairs if each[0].startswith("__") or self._counts(owner, each[0])]

    def _watch_attribute(self, owner: Any, name: str) -> Any:
        def write(value: Any) -> None:
            if value is ABSENT:
                object.__delattr__(owner, name)
            else:
                object.__setattr__(owner, name, value)

        return self._watch_field((id(owner), name), partial(getattr, owner, name, ABSENT), write)

    def _watch_global(self, table: dict[str, Any], name: str) -> Any:
        read, write = partial(table.get, name, ABSENT), partial(set_entry, table, name)
        return self._watch_field((id(table), name), read, write)

    def _watch_field(
        self, key: tuple[int, str], read: Callable[[], Any], write: Callable[[Any], None]
    ) -> Any:
        self.fields.append(Field(key, read, write, value := read()))
        return value

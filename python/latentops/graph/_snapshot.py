"""A record of the Python objects that a model can reach, to notice a change or to undo one.

A plan holds whatever the model's Python code decided as it was traced. So before each call, every
container that the code could have read is compared with this record. That is done by identity, or
by a dict's tag, in loops that run in C. It costs a few microseconds for each module.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from latentops.graph._containers import (
    Watch,
    are_same,
    changed_entries,
    refill,
    set_entry,
    views,
)
from latentops.graph._walk import Counts, Walk, every_attribute


class Snapshot:
    def __init__(self, root: object, counts: Counts = every_attribute) -> None:
        self._root, self._counts, self._walk = root, counts, Walk(root, counts)
        self.tensors, self.fingerprint = self._walk.tensors, self._walk.fingerprint
        self.has_getters = self._walk.has_getters

        self._contents = Watch([container for container, _ in self._walk.containers])
        self._types = list(map(type, self._walk.objects))
        self._bytes = [array.tobytes() for array in self._walk.arrays]

    def is_current(self) -> bool:
        """Whether every variable still holds the very object that it held."""
        return (
            self._contents.are_same()
            and list(map(type, self._walk.objects)) == self._types
            and all(read() is value for _, read, _, value in self._walk.fields)
            and [array.tobytes() for array in self._walk.arrays] == self._bytes
        )

    def changed_attributes(self) -> list[str]:
        return [
            f"{owner.__name__}.{name}"
            for table, contents in self._walk.containers
            if (owner := self._walk.owners.get(id(table)))
            for name in changed_entries(table, contents)
            if self._counts(owner, name)
        ]

    def has_changed(self, counts: Counts) -> bool:
        """Whether a change can be reached through the attributes that count."""
        return not self.is_current() and any(self._undoing(counts, self._reached(counts)))

    def restore(self, counts: Counts) -> None:
        """Undo those changes, in the same containers. An old value may lead to further ones."""
        done: set[object] = set()
        while not self.is_current() and (
            reached := (self._reached(counts) & self._walk.places()) - done
        ):
            done |= reached
            for undo in list(self._undoing(counts, reached)):
                undo()

    def _reached(self, counts: Counts) -> set[object]:
        return Walk(self._root, counts).places()

    def _undoing(self, counts: Counts, places: set[object]) -> Iterator[Callable[[], None]]:
        for container, contents in self._walk.containers:
            if id(container) not in places or all(map(are_same, views(container), contents)):
                continue
            if (owner := self._walk.owners.get(id(container))) is None:
                yield partial(refill, container, contents)
                continue
            for name, value in changed_entries(container, contents).items():
                if counts(owner, name):
                    yield partial(set_entry, container, name, value)
        for key, read, write, value in self._walk.fields:
            if key in places and read() is not value:
                yield partial(write, value)
        for array, data in zip(self._walk.arrays, self._bytes, strict=True):
            if id(array) in places and array.tobytes() != data:
                yield partial(
                    np.copyto, array, np.frombuffer(data, array.dtype).reshape(array.shape)
                )

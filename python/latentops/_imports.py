"""Loads a framework's binding once that framework is imported, whichever of us comes first."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Follower:
    """A finder that lets the others find `leader`, and acts when that has been executed."""

    def __init__(self, leader: str, follower: str) -> None:
        self.leader, self.follower = leader, follower
        self.is_searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another library's hook may ask us in turn.
        if name != self.leader or self.is_searching:
            return None
        self.is_searching = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self.is_searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            self._watch(spec.loader)
        return spec

    def _watch(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self.leader:
                self.follow()

        loader.exec_module = exec_module

    def follow(self) -> None:
        try:
            importlib.import_module(self.follower)
        except Exception as error:  # The user's import must not fail for our sake.
            warnings.warn(f"{self.follower} could not be loaded: {error!r}", stacklevel=1)


def import_after(leader: str, follower: str) -> None:
    """Import `follower` now if `leader` is loaded, or else right after it. Never load `leader`."""
    hook = _Follower(leader, follower)
    if sys.modules.get(leader) is not None:
        hook.follow()
    else:
        sys.meta_path.insert(0, hook)

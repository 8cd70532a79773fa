"""The names in the code that a model's traces have run.

An object that a model can reach often serves others too: a server has its inbox beside its network.
Code can use an attribute only if it spells its name, or makes one at run time. So the attributes
that no trace has named need neither be watched, nor be put back after a trace, which would undo
other threads' work.
"""

import contextlib
import dis
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from latentops.graph import _reach

# With these, code reads attributes that it does not spell.
_REFLECTION = {"getattr", "hasattr", "vars", "dir", "__dict__", "__getattribute__", "getmembers"}
_REFLECTION |= {"attrgetter", "methodcaller", "asdict", "astuple", "dumps", "format", "eval"}
_TYPE_TESTS = {"isinstance", "type"}
_NUMBERS = {"int", "float", "bool", "Integral", "Real", "Number"}
_TO_TEXT = {id(kind.__repr__.__code__) for kind in (torch.SymInt, torch.SymFloat, torch.SymBool)}


def _strings(constants: Iterable[Any]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, (tuple, frozenset)):
            yield from _strings(constant)


def _may_test_for_number(code: CodeType) -> bool:
    """Whether it tests a type, and names one of numbers without calling it (`dis` shows a NULL)."""
    return not _TYPE_TESTS.isdisjoint(code.co_names) and any(
        step.opcode in dis.hasname and step.argval in _NUMBERS and "NULL" not in step.argrepr
        for step in dis.get_instructions(code)
    )


class Names:
    def __init__(self) -> None:
        self._spelt = set(_reach.EVERY_MODULES)
        self.are_complete = True  # False once the user's code may have read other attributes
        self.has_requires_grad = False  # in code other than torch's own
        # What a function of the user's does that could tell a traced size from a real int.
        self.use_of_real_size: str | None = None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Note the functions that this thread calls. A debugger does not see them meanwhile."""
        called: dict[int, tuple[CodeType, str]] = {}

        def note(frame: FrameType, event: str, argument: Any) -> None:
            if id(frame.f_code) not in called:
                called[id(frame.f_code)] = frame.f_code, str(frame.f_globals.get("__name__"))
            caller = frame.f_back if id(frame.f_code) in _TO_TEXT else None
            if caller is not None and not _reach.is_in_a_library(caller.f_code):
                self.use_of_real_size = f"{caller.f_code.co_name} turns a size into text"

        previous = sys.gettrace()
        sys.settrace(note)
        try:
            yield
        finally:
            self.are_complete &= sys.gettrace() is note
            sys.settrace(previous)
            for code, module in called.values():
                self._add(code, module)

    def _add(self, code: CodeType, module: str) -> None:
        # Dynamo reads functions without calling them, as it does the branches of `torch.cond`.
        self.are_complete &= module != "torch._dynamo.symbolic_convert"
        if _reach.is_machinery(module):
            return
        self._spelt.update(code.co_names, _strings(code.co_consts))
        if not _reach.is_in_a_library(code):
            self.are_complete &= _REFLECTION.isdisjoint(code.co_names)
            if _may_test_for_number(code):
                self.use_of_real_size = f"{code.co_name} may test whether a size is a number"
        if module.partition(".")[0] not in ("torch", "latentops"):
            self.has_requires_grad |= "requires_grad" in code.co_names

    def may_read(self, owner: type, name: str) -> bool:
        """When in doubt it says yes, or a result could be stale. Libraries make names freely."""
        return name in self._spelt or not (self.are_complete and _reach.is_users_class(owner))

    def may_write(self, owner: type, name: str) -> bool:
        """When in doubt it says no, or data could be lost. torch rewrites every module's."""
        return name in self._spelt or issubclass(owner, torch.nn.Module)

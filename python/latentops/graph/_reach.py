"""Which Python objects can decide what a model computes."""

import dis
import functools
import site
import sys
import sysconfig
from collections import OrderedDict
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

# Loggers, locks, queues and torch's own tables change all the time, and change no result. Of the
# standard library, only these modules have classes in which a model may keep its settings.
_MACHINERY = sys.stdlib_module_names - {"argparse", "collections", "functools", "types"}
_INTERNALS = ("torch._", "torch.fx.", "latentops.graph.")
_INSTALLED = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    "<frozen",
)


@functools.lru_cache(maxsize=1024)
def _is_machinery(module: str) -> bool:
    return module.partition(".")[0] in _MACHINERY or module.startswith(_INTERNALS)


def has_settings(value: object) -> bool:
    """Whether the attributes of this object are worth watching."""
    if type(value) is OrderedDict:  # Each module has several, and none has attributes.
        return False
    if isinstance(value, ModuleType):  # Only the globals that a function names are watched.
        return False
    return isinstance(value, torch.nn.Module) or not _is_machinery(str(type(value).__module__))


def classes_of(kind: type) -> list[type]:
    """Return the class and those of its bases on which a user may set an attribute or a method."""
    return [
        each
        for each in kind.__mro__
        if each is not torch.nn.Module and not _is_machinery(str(each.__module__))
    ]


def is_installed(function: FunctionType) -> bool:
    """A library's functions name much of that library, so their globals are not followed."""
    is_ours = _is_machinery(str(function.__globals__.get("__name__")))
    return is_ours or function.__code__.co_filename.startswith(_INSTALLED)


def fixed_parts(value: object) -> tuple[Any, ...]:
    """Return what an immutable object is made of."""
    if isinstance(value, (tuple, frozenset)):
        return tuple(value)
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, (staticmethod, classmethod)):
        return (value.__func__,)
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    return ()


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def named_globals(function: FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the table and name of each global that it reads, as `SCALE` or as `settings.SCALE`."""
    for code in _with_inner_code(function.__code__):
        table: dict[str, Any] | None = None
        for step in dis.get_instructions(code):
            if step.opname == "LOAD_GLOBAL":
                table = function.__globals__
            elif step.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                table = None
            if table is not None:
                yield table, step.argval
                value = table.get(step.argval)
                is_own = isinstance(value, ModuleType) and not str(
                    vars(value).get("__file__") or _INSTALLED[0]
                ).startswith(_INSTALLED)
                table = vars(value) if is_own else None

"""Which Python objects can decide what a model computes."""

import contextlib
import dis
import functools
import itertools
import site
import sys
import sysconfig
from collections import OrderedDict
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

# Loggers, locks, queues and torch's own tables change all the time, and change no result. Of the
# standard library, only these modules have classes in which a model may keep its settings.
_MACHINERY = sys.stdlib_module_names - {"argparse", "collections", "functools", "types"}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_INTERNALS = ("torch._", "torch.fx.", "latentops.graph.")
_INSTALLED = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    "<frozen",
)
# The attributes that torch gives to every module.
EVERY_MODULES = frozenset(vars(torch.nn.Module()))


@functools.lru_cache(maxsize=1024)
def is_machinery(module: str) -> bool:
    return module.partition(".")[0] in _MACHINERY or module.startswith(_INTERNALS)


def has_settings(value: object) -> bool:
    """Whether the attributes of this object are worth watching."""
    if type(value) is OrderedDict:  # Each module has several, and none has attributes.
        return False
    if isinstance(value, ModuleType):  # See `is_users_module`.
        return False
    return isinstance(value, torch.nn.Module) or not is_machinery(str(type(value).__module__))


def classes_of(kind: type) -> list[type]:
    """Return the class and those of its bases on which a user may set an attribute or a method."""
    return [
        each
        for each in kind.__mro__
        if each is not torch.nn.Module and not is_machinery(str(each.__module__))
    ]


def is_in_a_library(code: CodeType) -> bool:
    return code.co_filename.startswith(_INSTALLED)


def is_installed(function: FunctionType) -> bool:
    """A library's functions name much of that library, so their globals are not followed."""
    is_ours = is_machinery(str(function.__globals__.get("__name__")))
    return is_ours or is_in_a_library(function.__code__)


def is_users_module(value: object) -> bool:
    """Whether it is a Python module outside the installed libraries, such as one of settings."""
    if not isinstance(value, ModuleType):
        return False
    file = vars(value).get("__file__")  # A notebook has none, and nor has a built-in module.
    return not str(file).startswith(_INSTALLED) if file else value.__name__ == "__main__"


@functools.lru_cache(maxsize=1024)
def _is_users(module: str) -> bool:
    return module in ("argparse", "types") or is_users_module(sys.modules.get(module))


def is_users_class(kind: type) -> bool:
    """Whether no library's method can run on it, other than those of `torch.nn.Module`."""
    classes = classes_of(kind)
    return bool(classes) and all(_is_users(str(each.__module__)) for each in classes)


def decorated_by(wrapper: FunctionType) -> list[FunctionType]:
    """Return the user's functions inside a library's decorators, such as `torch.no_grad()`."""
    found, left = [wrapper], [wrapper]
    while left:
        for cell in left.pop().__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                inner = cell.cell_contents
                if isinstance(inner, FunctionType) and inner not in found:
                    found.append(inner)
                    left += [inner] if is_installed(inner) else []
    return [each for each in found if not is_installed(each)]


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


class Global(NamedTuple):
    table: dict[str, Any]
    name: str
    is_prefix: bool  # as `settings` is in `settings.SCALE`, whose other variables are not read


def _imported(function: FunctionType, name: str) -> Iterator[Global]:
    relative = f"{function.__globals__.get('__package__')}.{name}".rstrip(".")
    for module in name, relative:
        if is_users_module(sys.modules.get(module)):
            yield Global(sys.modules, module, is_prefix=False)


def named_globals(function: FunctionType) -> Iterator[Global]:
    """Yield each global that it reads, as `SCALE` or as `settings.SCALE`, or that it imports."""
    for code in _with_inner_code(function.__code__):
        table: dict[str, Any] | None = None
        for step, after in itertools.pairwise(dis.get_instructions(code)):
            if step.opname == "IMPORT_NAME":
                yield from _imported(function, step.argval)
            if step.opname == "LOAD_GLOBAL":
                table = function.__globals__
            elif step.opname not in _ATTRIBUTE_LOADS:
                table = None
            if table is not None:
                value = table.get(step.argval)
                is_prefix = is_users_module(value) and after.opname in _ATTRIBUTE_LOADS
                yield Global(table, step.argval, is_prefix)
                table = vars(value) if is_prefix else None

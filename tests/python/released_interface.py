"""Describes the installed package's public interface as plain data, and compares two of those."""

import argparse
import contextlib
import importlib
import inspect
import pkgutil
import sys
from unittest import mock

import torch

import latentops as lo
from latentops.cli import main
from support import BUILT_INS, run

LIBRARY = lo.cmake_dir().parents[1] / "liblatentops.so.0"
INCLUDE = LIBRARY.parents[1] / "include"

_PROTOCOLS = ("__call__", "__enter__", "__exit__")


class _MockMindSpore:
    """An import hook. MindSpore needs an environment of its own, but our signatures do not."""

    def find_spec(self, name, path, target=None):
        is_mocked = name.partition(".")[0] == "mindspore"
        return importlib.machinery.ModuleSpec(name, self) if is_mocked else None

    def create_module(self, spec):
        return mock.MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def _import(name):
    if name != "latentops.mindspore":
        return importlib.import_module(name)
    before = set(sys.modules)
    try:
        with mock.patch.object(sys, "meta_path", [_MockMindSpore(), *sys.meta_path]):
            return importlib.import_module(name)
    finally:
        for each in set(sys.modules) - before:
            if each.startswith(("mindspore", name)):
                del sys.modules[each]
        vars(lo).pop("mindspore", None)


def signature(function):
    """Return each parameter as [name, kind], followed by its default if it has one."""
    return [
        [p.name, p.kind.name.lower(), *([] if p.default is p.empty else [repr(p.default)])]
        for p in inspect.signature(function).parameters.values()
    ]


def _members(kind):
    """The public names that our own code gives a class, fields included."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("latentops")]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    return sorted(name for name in names if not name.startswith("_") or name in _PROTOCOLS)


def python_names():
    """Map each public name to its signature, or to None if it is not called."""
    found = {}
    submodules = [each.name for each in pkgutil.iter_modules(lo.__path__) if each.name[0] != "_"]
    for path in ["latentops", *(f"latentops.{name}" for name in submodules)]:
        module = _import(path)
        listed = {"latentops.cli": ["main"], "latentops.ops": sorted(BUILT_INS)}
        for name in listed.get(path) or getattr(module, "__all__", ()):
            value = getattr(module, name)
            is_class = inspect.isclass(value) and value.__module__.startswith("latentops")
            is_called = (is_class and not vars(value).get("_is_protocol")) or inspect.isroutine(
                value
            )
            found[f"{path}.{name}"] = signature(value) if is_called else None
            for member in _members(value) if is_class else ():
                held = getattr(value, member, None)
                is_method = inspect.isfunction(held) or inspect.ismethod(held)
                found[f"{path}.{name}.{member}"] = signature(held) if is_method else None
    return found


def broken_calls(old, new):
    """Say why a call that fits the signature `old` may fail, or mean something else, with `new`."""
    places = {name: place for place, (name, *_) in enumerate(new)}
    for place, (name, kind, *default) in enumerate(old):
        if kind.startswith("var_"):
            if kind not in [each[1] for each in new]:
                yield f"*{name} is gone"
        elif kind == "positional_only":
            if place >= len(new) or not new[place][1].startswith("positional"):
                yield f"{name} cannot be given by position"
            elif default and new[place][2:] != default:
                yield f"{name} has another default"
        elif name not in places:
            yield f"{name} is gone"
        else:
            _, new_kind, *new_default = new[places[name]]
            if new_kind not in (kind, "positional_or_keyword"):
                yield f"{name} is {new_kind}"
            if kind != "keyword_only" and places[name] != place:
                yield f"{name} has moved"
            if default and new_default != default:
                yield f"{name} has another default"
    known = {name for name, *_ in old}
    unnamed = [kind for _, kind, *_ in old].count("positional_only")
    for name, kind, *default in new[unnamed:]:
        if name not in known and not default and not kind.startswith("var_"):
            yield f"{name} is new, and has no default"


def _arguments(command, parser):
    positions = 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _arguments(f"{command} {name}", subparser)
            continue
        positions += not action.option_strings
        facts = {
            "values": action.nargs,
            "default": repr(action.default),
            "choices": action.choices and list(action.choices),
            "required": action.required,
        }
        for name in action.option_strings or [f"<{positions}>"]:
            yield f"{command} {name}", facts


def command_line():
    """Map each command's flags, and its positional arguments by number, to what they take."""
    parse = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    with parse as parse_args, contextlib.suppress(SystemExit):
        main([])
    return dict(_arguments("latentops", parse_args.call_args.args[0]))


def torch_schemas():
    """Map each overload of a built-in operator to its schema."""
    packets = [getattr(torch.ops.latentops, name) for name in sorted(BUILT_INS)]
    overloads = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    return {overload.name(): overload._schema for overload in overloads}


def exported_symbols():
    """Our functions, mangled, and the type of our exception, by which programs catch it.

    Inline functions and variables are left out: a compiler may export them or not.
    """
    lines = run("nm", "--dynamic", "--defined-only", LIBRARY).splitlines()
    return sorted(
        name
        for _, kind, name in map(str.split, lines)
        if (kind == "T" and "latentops" in name) or name == "_ZTIN9latentops5ErrorE"
    )

"""Every registered operator as a function of its schema's arguments, plug-ins' too."""

# An operator may have any name but one with a leading underscore, so nothing else is kept here.
import typing as _typing

from latentops import _generic

_NAMESPACE = globals()
__dir__ = _generic.names


def __getattr__(name: str) -> _typing.Callable[..., _typing.Any]:
    return _generic.find(name, _NAMESPACE)

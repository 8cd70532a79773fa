"""Dynamo's tag of a dict, which changes with each write. It saves comparing the dict's items."""

from torch._C._dynamo.guards import dict_version


class _Probe:
    value = 0


def _sees_attributes() -> bool:
    """Python stores an attribute by another path once a loop is hot, so the probe repeats."""
    probe, tags = _Probe(), set()
    for probe.value in range(100):
        tags.add(dict_version(vars(probe)))
    return len(tags) == 100


if not _sees_attributes():
    raise ImportError("the tags of dicts miss writes under this Python")

__all__ = ["dict_version"]

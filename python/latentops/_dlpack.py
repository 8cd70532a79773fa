"""Exports the tensors of libraries that we know only through DLPack."""

from typing import Any

from latentops import _streams

# Their arrays share memory on the promise that it never changes, but their capsules may not say so.
_IMMUTABLE_LIBRARIES = frozenset({"jax", "jaxlib", "tensorflow", "pyarrow"})


def export(tensor: Any, first: Any, *version: int) -> tuple[object, bool]:
    """Return a capsule that is ready on the stream of `first`, and whether it is immutable."""
    options = _streams.export_options(tensor, first)
    try:
        capsule = tensor.__dlpack__(max_version=version, **options)
    except TypeError:  # A producer from before DLPack 1.0.
        capsule = tensor.__dlpack__(**options)
    libraries = (base.__module__.partition(".")[0] for base in type(tensor).__mro__)
    return capsule, not _IMMUTABLE_LIBRARIES.isdisjoint(libraries)

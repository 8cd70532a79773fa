"""Settings of the whole process, and facts about this build."""

import operator
from pathlib import Path
from typing import Any, Literal

from latentops import _native, _streams


def set_num_threads(threads: int) -> None:
    """Set the most threads that a call uses. Calls with torch tensors follow torch instead."""
    expected = f"[set_num_threads] threads: expected an integer from 1 to {_native.MAX_THREADS}"
    if isinstance(threads, bool) or not hasattr(threads, "__index__"):
        raise TypeError(f"{expected}, got {type(threads).__name__}")
    if not 1 <= threads <= _native.MAX_THREADS:
        raise ValueError(f"{expected}, got {threads}")
    _native.set_num_threads(operator.index(threads))


def get_num_threads() -> int:
    """Return the count from `set_num_threads`, LATENTOPS_NUM_THREADS or the usable CPUs."""
    return _native.num_threads()


def set_max_isa(name: str) -> None:
    """Use the best instruction set that this CPU has, up to `name`, as LATENTOPS_ISA does."""
    _native.set_max_isa(name)


def set_streaming(policy: Literal["auto", "always", "never"]) -> None:
    """Say when stores bypass the CPU's caches, as LATENTOPS_STREAMING does."""
    _native.set_streaming(policy)


def check_device_errors() -> None:
    """Wait for the GPUs, and raise an IndexError if a kernel has skipped a bad index.

    It names the first since the last check. If no GPU has been given indices, this does nothing.
    """
    _native.check_device_errors()
    _streams.release_finished()


def list_ops() -> dict[str, list[str]]:
    """Map each operator's name to the back ends that are compiled in."""
    return _native.backends()


def cmake_dir() -> Path:
    """Return the value for CMake's `latentops_DIR`, to build C or C++ against this package."""
    return Path(_native.__file__).parent / "lib" / "cmake" / "latentops"


def pkg_config_dir() -> Path:
    """Return the value for `PKG_CONFIG_PATH`, to build C or C++ against this package."""
    return cmake_dir().parents[1] / "pkgconfig"


def info() -> dict[str, Any]:
    """Describe this build, and how it runs on this machine."""
    return {
        "version": _native.version(),
        "isa": _native.isa(),
        "available_isas": _native.available_isas(),
        "threads": _native.num_threads(),
        "streaming": _native.streaming(),
        "backends": sorted({backend for backends in list_ops().values() for backend in backends}),
    }

"""Which CUDA stream a call runs on: the current one of its first tensor's library."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

from latentops import _native, _results

_DLPACK_CUDA = (2, 13)  # device memory, and managed memory
_DLPACK_DEFAULT_STREAM = 1

# For each call that may still be running: whether it has ended, and what it uses.
_held: collections.deque[tuple[Callable[[], bool], object]] = collections.deque()


def cuda_index(tensor: Any) -> int | None:
    """Return the number of the GPU that holds a DLPack producer's memory, if one does."""
    kind, index = tensor.__dlpack_device__() if hasattr(tensor, "__dlpack_device__") else (0, 0)
    return int(index) if kind in _DLPACK_CUDA else None


def current(first: Any, device: int) -> int:
    """Return the stream's handle. A library that we do not know gets the default stream, 0."""
    if _held:
        release_finished()
    if torch := _results.torch_for(first):
        # The public way builds a Stream object, which takes longer than our launch.
        return int(torch._C._cuda_getCurrentRawStream(device))
    if cupy := _results.cupy_for(first):
        with first.device:
            return int(cupy.cuda.get_current_stream().ptr)
    return 0


def export_options(tensor: Any, first: Any) -> dict[str, int]:
    """Return the keywords for `__dlpack__` that make the call's stream wait for the producer."""
    device = cuda_index(tensor)
    if device is None or (_results.torch_for(first) and not first.is_cuda):
        return {}
    return {"stream": current(first, device) or _DLPACK_DEFAULT_STREAM}


def hold_while_queued(device: int, tensors: list[Any], capsules: list[object]) -> None:
    """Keep a call's tensors alive until its stream has run it.

    A library reuses freed memory in the order of its own stream. That is safe only for the library
    whose stream the call is on.
    """
    if all(map(_results.cupy_for, tensors)):
        return
    if has_ended := _native.mark_stream(device, current(tensors[0], device)):
        _held.append((has_ended, (tensors, capsules)))


def release_finished() -> None:
    """Let go of what finished calls used. Each step is atomic, so threads need no lock."""
    with contextlib.suppress(IndexError):  # Another thread has taken the rest.
        for _ in range(len(_held)):
            call = _held.popleft()
            if not call[0]():
                _held.append(call)

"""Which CUDA stream a call runs on: the current one of its first tensor's library."""

from typing import Any

from latentops import _results

_DLPACK_CUDA = 2
_DLPACK_DEFAULT_STREAM = 1


def cuda_index(tensor: Any) -> int | None:
    """Return the number of the GPU that holds a DLPack producer's memory, if one does."""
    kind, index = tensor.__dlpack_device__() if hasattr(tensor, "__dlpack_device__") else (0, 0)
    return int(index) if kind == _DLPACK_CUDA else None


def current(first: Any, device: int) -> int:
    """Return the stream's handle. A library that we do not know gets the default stream, 0."""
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

"""Whether tensors can be written, which an operator asks of all of them before its first write."""

from collections.abc import Mapping
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from latentops.torch._eager import prepare
from latentops.torch_npu._checks import refuse


def _overlaps_itself(x: Tensor) -> bool:
    """Whether some axis steps by less than the axes with smaller strides span, as in `expand`."""
    span = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < span:
            return x.numel() > 0
        span += stride * (size - 1)
    return False


def _addresses(x: Tensor) -> np.ndarray:
    """Return an array at the tensor's addresses. It is never read, so any device will do."""
    interface = {
        "data": (x.data_ptr(), True),
        "shape": tuple(x.shape),
        "strides": tuple(each * x.itemsize for each in x.stride()),
        "typestr": f"V{x.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def check_writable(written: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    """Refuse what torch would refuse only at that write, or would get wrong in silence."""
    first, device = next((name, x.device) for name, x in sources.items())
    for name, x in {**sources, **written}.items():
        if x.is_meta:
            refuse(name, "a tensor that has values", "one on meta", TypeError)
        if x.device != device:
            refuse(name, f"device {device}, as {first}", x.device, TypeError)
    for name, x in written.items():
        if x.is_inference() and not torch.is_inference_mode_enabled():
            expected = "a tensor that torch lets us write (or a call under torch.inference_mode())"
            refuse(name, expected, "an inference tensor")
        if _overlaps_itself(x):
            refuse(name, "a place in memory for each element", f"strides {list(x.stride())}")
    for (earlier, a), (name, b) in combinations(written.items(), 2):
        if a.numel() and b.numel() and np.shares_memory(_addresses(a), _addresses(b)):
            refuse(name, "memory of its own", f"some of {earlier}'s")
    # Only its refusals are needed: the writes that follow join the autograd graph themselves.
    prepare("torch_npu", sources, {name: x for name, x in written.items() if x.is_floating_point()})

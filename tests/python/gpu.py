"""CUDA tensors for the tests: real ones, or torch's CPU tensors under the emulator."""

import ctypes
import os

import numpy as np
import torch

import latentops as lo
from latentops import _dispatch, _native
from latentops._devices import Cuda
from latentops.torch import _eager
from torch_support import to_numpy, to_torch

IS_EMULATED = "LATENTOPS_TEST_EMULATED_CUDA" in os.environ
DEVICE = "cpu" if IS_EMULATED else "cuda"


def is_available():
    return "cuda" in lo.info()["backends"] and (IS_EMULATED or torch.cuda.is_available())


def labelled_as_cuda(capsule, kind=2):
    """Change the device in a "dltensor" capsule, where it follows the data's address."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int32.from_address(address + 8).value = kind
    return capsule


class Foreign:
    """A producer of CUDA tensors that we know only through DLPack."""

    def __init__(self, tensor, kind=2):
        self.tensor, self.kind, self.streams = tensor, kind, []

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return labelled_as_cuda(torch._C._to_dlpack(self.tensor), self.kind)

    def __dlpack_device__(self):
        return self.kind, 0


def _emulate():
    """Make torch's CPU tensors look like CUDA tensors to the native module."""
    export = _eager.export

    def export_as_cuda(tensor):
        capsule, real_type = export(tensor)
        return labelled_as_cuda(capsule), real_type

    _eager.export = export_as_cuda
    torch.Tensor.__dlpack_c_exchange_api__ = None
    torch.Tensor.is_cuda = True
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    Cuda.place = DEVICE


if IS_EMULATED:
    _emulate()


def _on_device(value):
    if not isinstance(value, np.ndarray | torch.Tensor):
        return value
    tensor = to_torch(value)
    strides = value.stride() if tensor is value else [n // value.itemsize for n in value.strides]
    if min(strides, default=1) <= 0:
        strides = tensor.contiguous().stride()
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=DEVICE)
    return copy.copy_(tensor)


def _mirrored(name):
    run, arguments = _native.direct(name), _native.schema(name)["arguments"]

    def call(*values):
        def on_host(tensor, like=values[0]):
            if tensor is None:
                return None
            return tensor.cpu() if isinstance(like, torch.Tensor) else to_numpy(tensor.cpu())

        copies = [_on_device(value) for value in values]
        results = run(*copies)
        for argument, value, copy in zip(arguments, values, copies, strict=True):
            if value is not None and argument["role"] in ("updated", "output"):
                value[...] = on_host(copy, value)
        return tuple(map(on_host, results)) if isinstance(results, tuple) else on_host(results)

    return call


def mirror_calls(monkeypatch):
    """Send every call to the GPU, by the route that a traced one takes."""
    monkeypatch.setattr(_dispatch, "is_dynamo_tracing", lambda: True)
    monkeypatch.setattr(
        _dispatch, "through_torch", {name: _mirrored(name) for name in lo.list_ops()}
    )

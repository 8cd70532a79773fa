"""The devices that `latentops selftest` and `latentops.testing` run on, and how data gets there."""

import importlib
from typing import Any, Protocol

import numpy as np

import latentops as lo
from latentops._reference import Array


class UnavailableError(Exception):
    """A device, or a type on it, needs something that is not installed."""


class Device(Protocol):
    @property
    def name(self) -> str: ...
    def put(self, array: Array, dtype: str) -> Any: ...
    def get(self, tensor: Any) -> Array: ...
    def write(self, *tensors: Any, **options: Any) -> Any: ...
    def rope(self, x: Any, cos: Any, sin: Any) -> Any: ...


class Case(Protocol):
    def error(self, device: Device) -> float:
        """Return the worst error, as a share of what is allowed."""


def _need(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnavailableError(f"{purpose} needs {module}: {error}") from error


class Cpu:
    """Our kernels on NumPy arrays, so that no framework is needed."""

    def __init__(self) -> None:
        self.name = f"cpu, instruction set {lo.info()['isa']}"

    def put(self, array: Array, dtype: str) -> Array:
        return array.astype(_need("ml_dtypes", dtype).bfloat16 if dtype == "bfloat16" else dtype)

    def get(self, tensor: Array) -> Array:
        return tensor.astype(np.float64)

    def write(self, *tensors: Any, **options: Any) -> Any:
        return lo.kv_rmsnorm_rope_cache(*tensors, **options)

    def rope(self, x: Array, cos: Array, sin: Array) -> Array:
        return lo.rope(x, cos, sin)


class Cuda:
    """Our CUDA kernels, on torch's current device."""

    place = "cuda"  # of torch's tensors. Under the CUDA emulator they lie on the CPU.

    def __init__(self) -> None:
        if "cuda" not in lo.info()["backends"]:
            raise UnavailableError("this build has no CUDA; install it with LATENTOPS_CUDA=ON")
        self.torch = _need("torch", "cuda")
        if self.place == "cuda" and not self.torch.cuda.is_available():
            raise UnavailableError("torch finds no GPU")

    @property
    def name(self) -> str:
        return f"cuda, {self.torch.cuda.get_device_name()}"

    def put(self, array: Array, dtype: str) -> Any:
        return self.torch.tensor(array).to(self.place, getattr(self.torch, dtype))

    def get(self, tensor: Any) -> Array:
        lo.check_device_errors()
        return np.asarray(tensor.cpu().double())

    def write(self, *tensors: Any, **options: Any) -> Any:
        return lo.kv_rmsnorm_rope_cache(*tensors, **options)

    def rope(self, x: Any, cos: Any, sin: Any) -> Any:
        return lo.rope(x, cos, sin)


class TorchNpu:
    """latentops.torch_npu on CPU tensors."""

    def __init__(self) -> None:
        self.torch = _need("torch", "latentops.torch_npu")
        self.ops = importlib.import_module("latentops.torch_npu")
        self.name = "cpu, through latentops.torch_npu"

    def put(self, array: Array, dtype: str) -> Any:
        return self.torch.tensor(array).to(getattr(self.torch, dtype))

    def get(self, tensor: Any) -> Array:
        return np.asarray(tensor.cpu().double())

    def write(self, *tensors: Any, **options: Any) -> Any:
        return self.ops.npu_kv_rmsnorm_rope_cache(*tensors, **options)[2:]

    def rope(self, x: Any, cos: Any, sin: Any) -> Any:
        return self.ops.npu_interleave_rope(x, cos, sin)


class Npu(TorchNpu):
    """The vendor's kernels, through latentops.torch_npu."""

    def __init__(self) -> None:
        _need("torch", "an NPU")
        vendor = _need("torch_npu", "an NPU")
        if not vendor.npu.is_available():
            raise UnavailableError("torch_npu finds no NPU")
        super().__init__()
        self.name = f"npu, {vendor.npu.get_device_name()}"

    def put(self, array: Array, dtype: str) -> Any:
        return super().put(array, dtype).npu()

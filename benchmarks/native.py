"""Loads native.cc and ceilings.cc, and describes a workload to them."""

import ctypes
from pathlib import Path
from typing import Any

import torch

import latentops as lo
from write_workload import PAGES, Workload

FLOOR_STRATEGIES = (
    "plain",
    "prefetching",
    "streaming",
    "streaming, read to L1",
    "streaming, read to L2",
)

_TYPE_NUMBERS = {
    torch.float32: 1,
    torch.float16: 2,
    torch.bfloat16: 3,
    torch.float8_e4m3fn: 4,
    torch.float8_e5m2: 5,
    torch.int8: 6,
    torch.int64: 8,
    torch.uint8: 9,
}
_POINTERS = ("kv", "gamma", "cos", "sin", "scale", "slots", "k_cache", "c_kv_cache")


class Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in (*_POINTERS, "parallel_for")),
        *((name, ctypes.c_int64) for name in ("tokens", "pages")),
        *((name, ctypes.c_int32) for name in ("kv_type", "cache_type", "nz", "threads")),
    )


class _Tensor(ctypes.Structure):
    """latentops_tensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("rest", ctypes.c_int64 * 3),
    )


class _Value(ctypes.Union):
    _fields_ = (
        ("tensor", ctypes.POINTER(_Tensor)),
        ("real", ctypes.c_double),
        ("text", ctypes.c_char_p),
    )


class _Arg(ctypes.Structure):
    """latentops_arg."""

    _fields_ = (("name", ctypes.c_char_p), ("kind", ctypes.c_int32), ("value", _Value))


def _arg(name: str, value: Any) -> _Arg:
    if isinstance(value, str):
        return _Arg(name.encode(), 3, _Value(text=value.encode()))
    if isinstance(value, float):
        return _Arg(name.encode(), 1, _Value(real=value))
    shape = (ctypes.c_int64 * value.dim())(*value.shape)
    tensor = _Tensor(None, _TYPE_NUMBERS[value.dtype], value.dim(), shape)
    return _Arg(name.encode(), 0, _Value(tensor=ctypes.pointer(tensor)))


class Native:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path.resolve()))
        job, small, large = ctypes.POINTER(Job), ctypes.c_int, ctypes.c_int64
        self._library.run_floor.argtypes = (job, small, small, large, large)
        self._library.run_latentops.argtypes = (job, small, large, large)
        self._library.run_peak.argtypes = (ctypes.c_char_p, large, ctypes.c_void_p)
        self._library.run_read.argtypes = (ctypes.c_void_p, *[large] * 4, ctypes.c_void_p)
        self._library.run_peak.restype = ctypes.c_double
        torch_cpu = ctypes.CDLL("libtorch_cpu.so")
        self._parallel_for = ctypes.cast(torch_cpu.torch_parallel_for, ctypes.c_void_p)

    def _job(self, work: Workload) -> Job:
        tensors = (getattr(work, name) for name in _POINTERS)
        return Job(
            *(None if tensor is None else tensor.data_ptr() for tensor in tensors),
            self._parallel_for,
            work.tokens,
            PAGES,
            _TYPE_NUMBERS[work.kv.dtype],
            _TYPE_NUMBERS[work.k_cache.dtype],
            work.nz,
            torch.get_num_threads(),
        )

    def floor(self, strategy: int, threads: int, work: Workload, first: int, calls: int) -> None:
        self._library.run_floor(self._job(work), strategy, threads, first, calls)

    def latentops(self, work: Workload, first: int, calls: int, read_back: bool = False) -> None:
        self._library.run_latentops(self._job(work), read_back, first, calls)

    def peak(self, isa: str) -> float:
        """Return floating-point operations a second, on all of torch's threads."""
        threads = torch.get_num_threads()
        rate: float = self._library.run_peak(isa.encode(), threads, self._parallel_for)
        return rate

    def read(self, memory: torch.Tensor, streams: int, level: int) -> None:
        """Read it all, on all of torch's threads, prefetching to that cache level unless 0."""
        threads = torch.get_num_threads()
        self._library.run_read(
            memory.data_ptr(), memory.nbytes, streams, level, threads, self._parallel_for
        )

    def workspace_size(self, op: str, arguments: dict[str, Any]) -> int:
        """Return what the C ABI says that a call needs, on as many threads as torch has."""
        named = dict(arguments)
        if (cache := named.pop("cache", None)) is not None:
            named |= {"cache_latent": cache.tensors[0], "cache_format": cache.format}
        args = (_Arg * len(named))(*(_arg(name, value) for name, value in named.items()))
        size = ctypes.c_size_t()
        lo.set_num_threads(torch.get_num_threads())
        ask = self._library.latentops_workspace_size
        if ask(op.encode(), args, ctypes.c_size_t(len(args)), None, ctypes.byref(size)) != 0:
            raise ValueError(f"{op} refused its arguments")
        return size.value

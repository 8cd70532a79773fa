"""Loads native.cc, and describes a workload to it."""

import ctypes
from pathlib import Path

import torch

from workload import PAGES, Workload

FLOOR_STRATEGIES = (
    "plain",
    "prefetching",
    "streaming",
    "streaming, read to L1",
    "streaming, read to L2",
)

_TYPE_NUMBERS = {
    torch.float16: 2,
    torch.bfloat16: 3,
    torch.float8_e4m3fn: 4,
    torch.float8_e5m2: 5,
    torch.int8: 6,
}
_POINTERS = ("kv", "gamma", "cos", "sin", "scale", "slots", "k_cache", "c_kv_cache")


class Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in (*_POINTERS, "parallel_for")),
        *((name, ctypes.c_int64) for name in ("tokens", "pages")),
        *((name, ctypes.c_int32) for name in ("kv_type", "cache_type", "nz", "threads")),
    )


class Native:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path.resolve()))
        job, small, large = ctypes.POINTER(Job), ctypes.c_int, ctypes.c_int64
        self._library.run_floor.argtypes = (job, small, small, large, large)
        self._library.run_latentops.argtypes = (job, small, large, large)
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

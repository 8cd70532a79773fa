"""Runs products in a build of ik_llama.cpp's libggml.so, which the user supplies."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

_TYPES = {"fp32": "F32", "fp16": "F16", "int32": "I32"}
_SILU = 10  # in ggml_unary_op
_FUNCTIONS_OF_POINTERS = (
    "init",
    "new_tensor",
    "get_data",
    "mul_mat",
    "mul_mat_id",
    "moe_up_gate",
    "mul_multi_add",
    "new_graph",
)


class _Memory(ctypes.Structure):
    """ggml_init_params."""

    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class _Plan(ctypes.Structure):
    """ggml_cplan."""

    _fields_ = (
        ("work_size", ctypes.c_size_t),
        ("work_data", ctypes.c_void_p),
        ("rest", ctypes.c_int64 * 8),
    )


class _Pointer(ctypes.c_void_p):
    """ctypes would turn a plain c_void_p into an int, and pass that on in 32 bits."""


class Ggml:
    """One context, in huge pages as ours are. Weights are repacked, as by its --run-time-repack."""

    def __init__(self, library: Path, room: int) -> None:
        self._ggml = ctypes.CDLL(str(library.resolve()))
        for name in _FUNCTIONS_OF_POINTERS:
            getattr(self._ggml, f"ggml_{name}").restype = _Pointer
        self._ggml.ggml_graph_plan.restype = _Plan
        self._memory = np.empty(room + 2**28, np.uint8)
        start = self._memory.ctypes.data + -self._memory.ctypes.data % 64
        self._context = self._ggml.ggml_init(_Memory(self._memory.size - 64, start, False))
        weakref.finalize(self, self._ggml.ggml_free, self._context)
        self._work = np.empty(2**27, np.uint8)

    def _view(self, tensor: _Pointer, size: int) -> NDArray[np.uint8]:
        return self._memory[self._ggml.ggml_get_data(tensor).value - self._memory.ctypes.data :][
            :size
        ]

    def _tensor(self, format: str, shape: Sequence[int], data: NDArray[Any]) -> _Pointer:
        kind = gguf.GGMLQuantizationType[_TYPES.get(format, format.upper())]
        sizes = (ctypes.c_int64 * len(shape))(*reversed(shape))
        tensor: _Pointer = self._ggml.ggml_new_tensor(self._context, int(kind), len(shape), sizes)
        self._view(tensor, data.nbytes)[:] = data.reshape(-1).view(np.uint8)
        return tensor

    def _weight(self, format: str, shape: Sequence[int], data: NDArray[Any]) -> _Pointer:
        tensor = self._tensor(format, shape, data)
        self._ggml.iqk_repack_tensor(tensor)
        return tensor

    def _graph(self, results: Sequence[_Pointer], shape: Sequence[int]) -> Callable[[], Any]:
        """Return a function that computes all the results, and returns the first."""
        graph = self._ggml.ggml_new_graph(self._context)
        for result in results:
            self._ggml.ggml_build_forward_expand(graph, result)
        plan = self._ggml.ggml_graph_plan(graph, torch.get_num_threads())
        if plan.work_size > self._work.size:
            raise MemoryError(f"ggml wants {plan.work_size} bytes of workspace")
        plan.work_data = self._work.ctypes.data
        first = self._view(results[0], 4 * int(np.prod(shape))).view(np.float32).reshape(shape)

        def run() -> torch.Tensor:
            self._ggml.ggml_graph_compute(graph, ctypes.byref(plan))
            return torch.from_numpy(first)

        return run

    def linear(
        self, x: torch.Tensor, format: str, source: NDArray[Any], copies: int
    ) -> Callable[[], Any]:
        """One graph multiplies by all the copies, so that its threads start only once."""
        given = self._tensor("fp32", x.shape, x.float().numpy())
        shape = len(source), x.shape[1]
        weights = [self._weight(format, shape, source) for _ in range(copies)]
        products = [self._ggml.ggml_mul_mat(self._context, weight, given) for weight in weights]
        return self._graph(products, (len(x), len(source)))

    def moe(
        self,
        x: torch.Tensor,
        format: str,
        sources: Sequence[NDArray[Any]],
        routes: Sequence[tuple[torch.Tensor, torch.Tensor]],
    ) -> Callable[[], Any]:
        """One graph runs the experts once for each pair of ids and weights."""
        (tokens, width), experts = x.shape, len(sources[0])
        hidden = sources[0].shape[1] // 2
        gate, up = (
            self._weight(format, (experts, hidden, width), half.copy())
            for half in np.split(sources[0], 2, 1)
        )
        down = self._weight(format, (experts, width, hidden), sources[1])
        given = self._tensor("fp32", (tokens, 1, width), x.float().numpy())
        results = []
        for expert_ids, weights in routes:
            ids = self._tensor("int32", expert_ids.shape, expert_ids.int().numpy())
            gated = self._ggml.ggml_moe_up_gate(self._context, up, gate, given, ids, _SILU)
            each = self._ggml.ggml_mul_mat_id(self._context, down, gated, ids)
            shares = self._tensor("fp32", (*weights.shape, 1), weights.numpy())
            results.append(self._ggml.ggml_mul_multi_add(self._context, each, shares))
        return self._graph(results, x.shape)

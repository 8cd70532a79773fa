"""Fused operators for the attention cache of DeepSeek-style (MLA) models."""

from latentops import _native
from latentops._imports import import_after
from latentops._ops import Tensor, kv_rmsnorm_rope_cache, norm_rope_reshape, rms_norm, rope
from latentops._runtime import (
    cmake_dir,
    get_num_threads,
    info,
    list_ops,
    set_max_isa,
    set_num_threads,
    set_streaming,
)

__version__ = _native.version()

import_after("torch", "latentops.torch")

__all__ = [
    "Tensor",
    "cmake_dir",
    "get_num_threads",
    "info",
    "kv_rmsnorm_rope_cache",
    "list_ops",
    "norm_rope_reshape",
    "rms_norm",
    "rope",
    "set_max_isa",
    "set_num_threads",
    "set_streaming",
]

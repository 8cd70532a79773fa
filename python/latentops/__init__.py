"""Fused operators for the attention cache of DeepSeek-style (MLA) models."""

from latentops import _native
from latentops._attention import (
    attention,
    indexer_cache_write,
    lightning_indexer,
    merge_attention,
    mla_attention,
    sparse_mla_attention,
)
from latentops._cache import LatentCache, cache_copy, cache_read, cache_write
from latentops._imports import import_after
from latentops._ops import Tensor, kv_rmsnorm_rope_cache, norm_rope_reshape, rms_norm, rope
from latentops._runtime import (
    check_device_errors,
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
    "LatentCache",
    "Tensor",
    "attention",
    "cache_copy",
    "cache_read",
    "cache_write",
    "check_device_errors",
    "cmake_dir",
    "get_num_threads",
    "indexer_cache_write",
    "info",
    "kv_rmsnorm_rope_cache",
    "lightning_indexer",
    "list_ops",
    "merge_attention",
    "mla_attention",
    "norm_rope_reshape",
    "rms_norm",
    "rope",
    "set_max_isa",
    "set_num_threads",
    "set_streaming",
    "sparse_mla_attention",
]

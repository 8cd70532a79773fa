"""Fused operators for the attention cache of DeepSeek-style (MLA) models."""

import importlib
from typing import Any

from latentops import _native, _plugins, _tiling, ops
from latentops._allocator import OutOfPagesError, PageAllocator, PagedStep
from latentops._attention import (
    attention,
    compress,
    indexer_cache_write,
    lightning_indexer,
    merge_attention,
    mla_attention,
    sparse_mla_attention,
)
from latentops._cache import LatentCache, cache_copy, cache_read, cache_write
from latentops._diffusion import (
    add_rms_norm,
    conv2d_3x3,
    gelu,
    group_norm,
    group_norm_silu,
    layer_norm,
    layer_norm_gelu,
    pack_conv2d_3x3,
    silu,
)
from latentops._imports import import_after
from latentops._layer import mla_epilog, mla_prolog
from latentops._ops import (
    Tensor,
    kv_rmsnorm_rope_cache,
    norm_rope_reshape,
    rms_norm,
    rope,
    sigmoid,
    sigmoid_backward,
)
from latentops._packed import PackedWeight
from latentops._plugins import load_plugin
from latentops._profile import Profile, ProfiledCall, profile
from latentops._rotary import Rotary
from latentops._runtime import (
    check_device_errors,
    cmake_dir,
    get_num_threads,
    info,
    list_ops,
    pkg_config_dir,
    set_max_isa,
    set_num_threads,
    set_streaming,
)
from latentops._tiling import Tile, set_tiling, tiling, tune, tuning_path
from latentops._weights import embedding, gated_mlp, head_linear, linear, moe, route

__version__ = _native.version()

import_after("torch", "latentops.torch")

__all__ = [
    "LatentCache",
    "OutOfPagesError",
    "PackedWeight",
    "PageAllocator",
    "PagedStep",
    "Profile",
    "ProfiledCall",
    "Rotary",
    "Tensor",
    "Tile",
    "add_rms_norm",
    "attention",
    "cache_copy",
    "cache_read",
    "cache_write",
    "check_device_errors",
    "cmake_dir",
    "compress",
    "conv2d_3x3",
    "embedding",
    "gated_mlp",
    "gelu",
    "get_num_threads",
    "group_norm",
    "group_norm_silu",
    "head_linear",
    "indexer_cache_write",
    "info",
    "kv_rmsnorm_rope_cache",
    "layer_norm",
    "layer_norm_gelu",
    "lightning_indexer",
    "linear",
    "list_ops",
    "load_plugin",
    "merge_attention",
    "mla_attention",
    "mla_epilog",
    "mla_prolog",
    "moe",
    "norm_rope_reshape",
    "ops",
    "pack_conv2d_3x3",
    "pkg_config_dir",
    "profile",
    "rms_norm",
    "rope",
    "route",
    "set_max_isa",
    "set_num_threads",
    "set_streaming",
    "set_tiling",
    "sigmoid",
    "sigmoid_backward",
    "silu",
    "sparse_mla_attention",
    "tiling",
    "tune",
    "tuning_path",
]


def __getattr__(name: str) -> Any:
    if name not in ("distributed", "graph", "testing", "transformers"):
        raise AttributeError(f"module 'latentops' has no attribute {name!r}")
    return importlib.import_module(f"latentops.{name}")


_plugins.load_entry_points()
_tiling.load_tuning()

"""ms_custom_ops' operators, on the CPU too: `import latentops.mindspore as ms_custom_ops`."""

from typing import Any

from latentops import _ascend
from latentops.mindspore._copies import paged_cache_load, reshape_and_cache
from latentops.mindspore._fused_write import kv_rmsnorm_rope_cache, norm_rope_reshape
from latentops.mindspore._mla import mla
from latentops.mindspore._ring import fa_update, ring_mla
from latentops.mindspore._sparse import lightning_indexer, sparse_flash_attention

__all__ = [
    "fa_update",
    "kv_rmsnorm_rope_cache",
    "lightning_indexer",
    "mla",
    "norm_rope_reshape",
    "paged_cache_load",
    "reshape_and_cache",
    "ring_mla",
    "sparse_flash_attention",
]


def __getattr__(name: str) -> Any:
    return _ascend.vendors_own("ms_custom_ops", name, __all__)

"""torch_npu's MLA operators, on CPU tensors too: `import latentops.torch_npu as torch_npu`.

Tensors on an NPU go to the vendor's own operator. That has never been run on an NPU.
docs/from-ascend.md lists the layouts and modes.
"""

import contextlib
from typing import Any

from latentops import _ascend
from latentops.torch_npu import _operator
from latentops.torch_npu._copies import (
    npu_gather_pa_kv_cache,
    npu_scatter_nd_update_,
    npu_scatter_pa_kv_cache,
)
from latentops.torch_npu._fused_attention import (
    npu_attention_update,
    npu_fused_infer_attention_score,
    npu_fused_infer_attention_score_v2,
)
from latentops.torch_npu._fused_write import npu_kv_rmsnorm_rope_cache, npu_kv_rmsnorm_rope_cache_v2
from latentops.torch_npu._matmul import (
    npu_dynamic_quant,
    npu_format_cast,
    npu_transpose_batchmatmul,
)
from latentops.torch_npu._prolog import (
    npu_mla_prolog,
    npu_mla_prolog_v2,
    npu_mla_prolog_v3,
    npu_mla_prolog_v3_functional,
)
from latentops.torch_npu._rows import (
    npu_add_rms_norm,
    npu_interleave_rope,
    npu_rms_norm,
    npu_rotary_mul,
)
from latentops.torch_npu._sparse import npu_lightning_indexer, npu_sparse_flash_attention

__all__ = [
    "npu_add_rms_norm",
    "npu_attention_update",
    "npu_dynamic_quant",
    "npu_format_cast",
    "npu_fused_infer_attention_score",
    "npu_fused_infer_attention_score_v2",
    "npu_gather_pa_kv_cache",
    "npu_interleave_rope",
    "npu_kv_rmsnorm_rope_cache",
    "npu_kv_rmsnorm_rope_cache_v2",
    "npu_lightning_indexer",
    "npu_mla_prolog",
    "npu_mla_prolog_v2",
    "npu_mla_prolog_v3",
    "npu_mla_prolog_v3_functional",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_scatter_nd_update_",
    "npu_scatter_pa_kv_cache",
    "npu_sparse_flash_attention",
    "npu_transpose_batchmatmul",
]


def __getattr__(name: str) -> Any:
    if name.startswith("_npu_"):  # Operators that serving engines call, though they look private.
        with contextlib.suppress(ImportError):
            return getattr(_operator.vendor(), name)
    return _ascend.vendors_own("torch_npu", name, __all__)

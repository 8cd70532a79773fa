"""`mla`: attention straight from the paged latent cache."""

import numpy as np
from mindspore import Tensor

from latentops._attention import mla_attention
from latentops._sequences import spans
from latentops.mindspore import _host, _paging
from latentops.mindspore._call import FLOATS, INDICES, Array, Call
from latentops.mindspore._context import is_on_ascend, vendor

# The vendor's manual numbers the two masks 1 and 2, and its source and tests 3 and 4.
_NO_MASK, _MASK_OF_TOKENS, _FIXED_MASK = (0,), (1, 3), (2, 4)
# With so many heads the vendor's kernel shortens each query's context, whatever the mask's type.
_ALWAYS_CAUSAL_HEADS = 128


def mla(
    q_nope: Tensor,
    q_rope: Tensor,
    ctkv: Tensor,
    k_rope: Tensor,
    block_tables: Tensor,
    attn_mask: Tensor | None = None,
    deq_scale_qk: Tensor | None = None,
    deq_scale_pv: Tensor | None = None,
    q_seq_lens: Tensor | None = None,
    context_lens: Tensor | None = None,
    head_num: int = 32,
    scale_value: float = 0.0,
    kv_head_num: int = 1,
    mask_type: int = 0,
    input_format: int = 0,
    is_ring: int = 0,
) -> tuple[Tensor, Tensor]:
    """Return (out [T, H, Dv], lse [T, H, 1]) of `latentops.mla_attention`, in `q_rope`'s type.

    `q_seq_lens` and `context_lens` are lengths, and both are required. On Ascend `lse` is invalid.
    """
    tensors = (q_nope, q_rope, ctkv, k_rope, block_tables, attn_mask, deq_scale_qk, deq_scale_pv)
    options = (head_num, scale_value, kv_head_num, mask_type, input_format, is_ring)
    values = (*tensors, q_seq_lens, context_lens, *options)
    if is_on_ascend("mla"):
        out, lse = vendor("mla").module.mla(*values)
    else:
        shape = _host.shape_of(q_nope)
        out, lse = _host.call(_MLA, values, ("q_rope", shape), ("q_rope", (*shape[:2], 1)))
    return out, lse


def _check_mla(call: Call) -> None:
    call.expect("q_rope", "T H Dk", FLOATS)
    call.expect("q_nope", "T H Dv", (call.q_rope.dtype, "int8"))
    call.expect_size("head_num", "H", "the heads of q_nope")
    _paging.expect_cache(call, "ctkv", "Dv", [call.q_nope.dtype], call.input_format)
    _paging.expect_cache(call, "k_rope", "Dk", [call.q_rope.dtype], call.input_format)
    call.expect("block_tables", "sequences entries", INDICES)
    call.expect("q_seq_lens", "B", INDICES)
    call.expect("context_lens", "B", INDICES)
    if call.q_nope.dtype == "int8":
        call.expect("deq_scale_qk", "H", ["float32"])
        call.expect("deq_scale_pv", "H", ["float32"])
    else:
        call.expect_none("q_nope is not int8", "deq_scale_qk", "deq_scale_pv")
    if call.mask_type in _NO_MASK:
        call.expect_none("mask_type is 0", "attn_mask")
    else:
        call.expect(
            "attn_mask", "T keys" if call.mask_type in _MASK_OF_TOKENS else "rows 128", FLOATS
        )
    if call.scale_value <= 0:
        call.refuse("scale_value", "a positive number", call.scale_value)


def _check_causal(call: Call, query_lens: Array, seq_lens: Array) -> None:
    mask = call.attn_mask
    if call.mask_type in _FIXED_MASK:
        # It has 125 + 2 q rows for q queries, and its diagonal starts at row q - 1.
        queries = (len(mask) - 125) // 2
        call.check_mask("attn_mask", mask, np.tri(len(mask), 128, 1 - queries, dtype=bool))
        return
    if mask.shape[1] < (longest := seq_lens.max(initial=0)):
        call.refuse("attn_mask", f"a column for each of {longest} keys", mask.shape[1])
    for rows, queries, keys in zip(spans(query_lens), query_lens, seq_lens, strict=True):
        is_visible = np.tri(queries, keys, keys - queries, dtype=bool)
        call.check_mask("attn_mask", mask[rows, :keys], is_visible)


def _run_mla(call: Call, out: Array, lse: Array) -> None:
    query_lens = call.lengths("q_seq_lens", tokens=len(out))
    seq_lens = np.where(query_lens > 0, call.lengths("context_lens"), 0)
    cache = _paging.cache_of(call, "ctkv", "k_rope", call.input_format)
    table = _paging.table_of(call, "block_tables", "context_lens", cache, seq_lens)
    if call.mask_type not in _NO_MASK:
        _check_causal(call, query_lens, seq_lens)
    q_latent, q_rope, is_int8 = call.q_nope, call.q_rope, call.q_nope.dtype == np.int8
    if is_int8:  # A head's scales factor out of its two products.
        q_latent, q_rope = q_latent * call.deq_scale_qk[:, None], q_rope.astype(np.float32)
    attended, lse[..., 0] = mla_attention(
        q_latent,
        q_rope,
        cache,
        table.table,
        seq_lens,
        scale=call.scale_value,
        query_lens=query_lens,
        causal=call.mask_type not in _NO_MASK or call.head_num == _ALWAYS_CAUSAL_HEADS,
        out=None if is_int8 else out,
    )
    if is_int8:
        out[:] = attended * call.deq_scale_pv[:, None]


_MLA = _host.register(
    mla, _check_mla, _run_mla, kv_head_num=[1], mask_type=range(5), input_format=[0, 1], is_ring=[0]
)

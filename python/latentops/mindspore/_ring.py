"""`ring_mla` and `fa_update`: attention over expanded heads, a part of the context at a time."""

import numpy as np
from mindspore import Tensor

from latentops._attention import attention, merge_attention
from latentops._sequences import spans
from latentops.mindspore import _host
from latentops.mindspore._call import FLOATS, INDICES, Array, Call
from latentops.mindspore._context import is_on_ascend, vendor

_MERGING = 0  # the calc_type that takes o_prev and lse_prev
_UNSUPPORTED = (
    "alibi_coeff",
    "deq_scale_qk",
    "deq_offset_qk",
    "deq_scale_pv",
    "deq_offset_pv",
    "quant_p",
    "log_n",
)


def ring_mla(
    query: Tensor,
    query_rope: Tensor,
    key: Tensor,
    key_rope: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    alibi_coeff: Tensor | None = None,
    deq_scale_qk: Tensor | None = None,
    deq_offset_qk: Tensor | None = None,
    deq_scale_pv: Tensor | None = None,
    deq_offset_pv: Tensor | None = None,
    quant_p: Tensor | None = None,
    log_n: Tensor | None = None,
    o_prev: Tensor | None = None,
    lse_prev: Tensor | None = None,
    q_seq_lens: Tensor | None = None,
    context_lens: Tensor | None = None,
    head_num: int = 0,
    scale_value: float = 1.0,
    kv_head_num: int = 0,
    mask_type: int = 0,
    calc_type: int = 0,
) -> tuple[Tensor, Tensor]:
    """Return (out [T, H, Dv], lse [H, T]) of `latentops.attention` over packed sequences.

    `calc_type` 0 merges them with `o_prev` and `lse_prev`, and 1 does not. `mask_type` 1 is causal
    and aligned to the start: query i of a sequence sees its keys 0 to i.
    """
    unsupported = (alibi_coeff, deq_scale_qk, deq_offset_qk, deq_scale_pv, deq_offset_pv, quant_p)
    tensors = (query, query_rope, key, key_rope, value, mask, *unsupported, log_n, o_prev, lse_prev)
    options = (head_num, scale_value, kv_head_num, mask_type, calc_type)
    values = (*tensors, q_seq_lens, context_lens, *options)
    if is_on_ascend("ring_mla"):
        out, lse = vendor("ring_mla").module.ring_mla(*values)
    else:
        shape, width = _host.shape_of(query), _host.shape_of(value)[2:]
        results = (("query", shape[:2] + width), ("float32", shape[1:2] + shape[:1]))
        out, lse = _host.call(_RING_MLA, values, *results)
    return out, lse


def _check_ring_mla(call: Call) -> None:
    call.expect_none("the vendor reserves it", *_UNSUPPORTED)
    call.expect("query", "T H D", FLOATS)
    same = [call.query.dtype]
    call.expect("query_rope", "T H Dk", same)
    call.expect("key", "keys Hk D", same)
    call.expect("key_rope", "keys Hk Dk", same)
    call.expect("value", "keys Hk Dv", same)
    call.expect("q_seq_lens", "B", INDICES)
    call.expect("context_lens", "B", INDICES)
    call.expect_size("head_num", "H", "the heads of query")
    if call.kv_head_num or call.sizes.get("Hk") != call.head_num:  # 0 stands for head_num.
        call.expect_size("kv_head_num", "Hk", "the heads of key")
    if call.kv_head_num and call.head_num % call.kv_head_num:
        call.refuse("kv_head_num", f"a divisor of {call.head_num}", call.kv_head_num)
    if call.mask_type:
        call.expect_type("mask", FLOATS)
        call.expect_shape("mask", "S S", call.mask.shape[-2:])
    else:
        call.expect_none("mask_type is 0", "mask")
    if call.calc_type == _MERGING:
        call.expect("o_prev", "T H Dv", same)
        call.expect("lse_prev", "H T", ["float32"])


def _run_ring_mla(call: Call, out: Array, lse: Array) -> None:
    queries = spans(call.lengths("q_seq_lens", tokens=len(call.query)))
    contexts = spans(call.lengths("context_lens", tokens=len(call.key)))
    if call.mask_type:
        call.check_mask("mask", call.mask, np.tri(call.mask.shape[-1], dtype=bool))
    is_merging = call.calc_type == _MERGING
    outs = np.empty((2, *out.shape), out.dtype) if is_merging else out[None]
    lses = np.empty(outs.shape[:3], np.float32)

    def attend(rows: slice, keys: slice, causal: bool) -> None:
        q = np.concatenate([call.query[None, rows], call.query_rope[None, rows]], -1)
        k = np.concatenate([call.key[None, keys], call.key_rope[None, keys]], -1)
        v, results = call.value[None, keys], (outs[:1, rows], lses[:1, rows])
        attention(q, k, v, scale=call.scale_value, causal=causal, return_lse=True, out=results)

    for rows, keys in zip(queries, contexts, strict=True):
        # Our mask is aligned to the end, and so agrees on a square. Later queries see every key.
        side = min(rows.stop - rows.start, keys.stop - keys.start) if call.mask_type else 0
        if side:
            attend(slice(rows.start, rows.start + side), slice(keys.start, keys.start + side), True)
        if rows.start + side < rows.stop:
            attend(slice(rows.start + side, rows.stop), keys, False)
    if is_merging:
        outs[1], lses[1] = call.o_prev, call.lse_prev.T
        lse[:] = merge_attention(outs, lses, out=out)[1].T
    else:
        lse[:] = lses[0].T


_RING_MLA = _host.register(
    ring_mla, _check_ring_mla, _run_ring_mla, mask_type=[0, 1], calc_type=[0, 1]
)


def fa_update(lse: Tensor, local_out: Tensor, fa_update_type: int = 0, sp: int = 1) -> Tensor:
    """Return `latentops.merge_attention`'s out [N, D], from `lse` [sp, N] and [sp, N, D]."""
    values = (lse, local_out, fa_update_type, sp)
    if is_on_ascend("fa_update"):
        return vendor("fa_update").module.fa_update(*values)
    return _host.call(_FA_UPDATE, values, ("local_out", _host.shape_of(local_out)[1:]))[0]


def _check_fa_update(call: Call) -> None:
    call.expect("lse", "sp N", ["float32"])
    call.expect("local_out", "sp N D", FLOATS)
    call.expect_size("sp", "sp", "the parts in lse")


def _run_fa_update(call: Call, out: Array) -> None:
    merge_attention(call.local_out[:, :, None], call.lse[:, :, None], out=out[:, None])


_FA_UPDATE = _host.register(
    fa_update, _check_fa_update, _run_fa_update, fa_update_type=[0], sp=range(1, 2**16 + 1)
)

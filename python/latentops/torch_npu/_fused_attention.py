"""The fused attention operator in both its spellings, and the merge of partial results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import latentops as lo
from latentops.torch_npu._attend import Int8Scales, attend
from latentops.torch_npu._batch import Lengths
from latentops.torch_npu._checks import FLOATS, absent, one_of, refuse, tensor
from latentops.torch_npu._operator import on_npu, operator, respelled, vendor
from latentops.torch_npu._writes import check_writable

_NO_LIMIT = 2**31 - 1
_PER_TOKEN_AND_HEAD = 3  # a query_quant_mode


@operator(
    names={"query_lens": "actual_seq_lengths", "seq_lens": "actual_seq_lengths_kv"},
    unsupported=(
        *("pse_shift", "query_padding_size", "kv_padding_size"),
        *("key_shared_prefix", "value_shared_prefix", "actual_shared_prefix_len"),
        *("dequant_scale1", "quant_scale1", "dequant_scale2", "quant_scale2", "quant_offset2"),
        *("antiquant_scale", "antiquant_offset", "antiquant_mode", "key_rope_antiquant_scale"),
        *("key_antiquant_scale", "key_antiquant_offset", "key_antiquant_mode"),
        *("value_antiquant_scale", "value_antiquant_offset", "value_antiquant_mode"),
    ),
)
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Lengths = None,
    actual_seq_lengths_kv: Lengths = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    query_padding_size: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    key_shared_prefix: Tensor | None = None,
    value_shared_prefix: Tensor | None = None,
    actual_shared_prefix_len: Lengths = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_rope_antiquant_scale: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = _NO_LIMIT,
    next_tokens: int = _NO_LIMIT,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return (out, lse) of softmax(scale * (query . key + query_rope . key_rope)) . value.

    The lengths of packed (TND) tensors are running totals, and all others plain. lse is
    [T, N, 1] or [B, N, S, 1], and empty without `softmax_lse_flag`.
    """
    return attend(
        query,
        key,
        value,
        query_rope=query_rope,
        key_rope=key_rope,
        atten_mask=atten_mask,
        query_lens=actual_seq_lengths,
        seq_lens=actual_seq_lengths_kv,
        block_table=block_table,
        num_heads=num_heads,
        num_key_value_heads=num_key_value_heads,
        scale=scale,
        pre_tokens=pre_tokens,
        next_tokens=next_tokens,
        input_layout=input_layout,
        sparse_mode=sparse_mode,
        inner_precise=inner_precise,
        block_size=block_size,
        return_lse=softmax_lse_flag,
    )


@operator(
    names={
        "query_lens": "actual_seq_qlen",
        "seq_lens": "actual_seq_kvlen",
        "num_heads": "num_query_heads",
        "scale": "softmax_scale",
        "sinks": "learnable_sink",
    },
    unsupported=(
        *("pse_shift", "quant_scale_out", "quant_offset_out", "quant_scale_p", "out_dtype"),
        *("key_quant_mode", "value_quant_mode", "dequant_offset_key", "dequant_offset_value"),
        *("query_dtype", "key_dtype", "value_dtype", "query_rope_dtype", "key_rope_dtype"),
        *("key_shared_prefix_dtype", "value_shared_prefix_dtype", "dequant_scale_key_rope"),
        *("dequant_scale_query_dtype", "dequant_scale_key_dtype"),
        *("dequant_scale_value_dtype", "dequant_scale_key_rope_dtype"),
    ),
)
def npu_fused_infer_attention_score_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    block_table: Tensor | None = None,
    dequant_scale_query: Tensor | None = None,
    dequant_scale_key: Tensor | None = None,
    dequant_offset_key: Tensor | None = None,
    dequant_scale_value: Tensor | None = None,
    dequant_offset_value: Tensor | None = None,
    dequant_scale_key_rope: Tensor | None = None,
    quant_scale_out: Tensor | None = None,
    quant_offset_out: Tensor | None = None,
    quant_scale_p: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    pre_tokens: int = _NO_LIMIT,
    next_tokens: int = _NO_LIMIT,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    block_size: int = 0,
    query_quant_mode: int = 0,
    key_quant_mode: int = 0,
    value_quant_mode: int = 0,
    inner_precise: int = 0,
    return_softmax_lse: bool = False,
    query_dtype: int | None = None,
    key_dtype: int | None = None,
    value_dtype: int | None = None,
    query_rope_dtype: int | None = None,
    key_rope_dtype: int | None = None,
    key_shared_prefix_dtype: int | None = None,
    value_shared_prefix_dtype: int | None = None,
    dequant_scale_query_dtype: int | None = None,
    dequant_scale_key_dtype: int | None = None,
    dequant_scale_value_dtype: int | None = None,
    dequant_scale_key_rope_dtype: int | None = None,
    out_dtype: int | None = None,
) -> tuple[Tensor, Tensor]:
    """As `npu_fused_infer_attention_score`, with sinks, and the int8 of `npu_mla_prolog_v2`."""
    int8 = None
    if tensor("query", query).dtype == torch.int8:
        one_of("query_quant_mode", query_quant_mode, [_PER_TOKEN_AND_HEAD], "for an int8 query")
        int8 = Int8Scales(dequant_scale_query, dequant_scale_key, dequant_scale_value)
    else:
        one_of("query_quant_mode", query_quant_mode, [0], "unless the query is int8")
        absent(
            "unless the query is int8",
            dequant_scale_query=dequant_scale_query,
            dequant_scale_key=dequant_scale_key,
            dequant_scale_value=dequant_scale_value,
        )
    return attend(
        query,
        key,
        value,
        query_rope=query_rope,
        key_rope=key_rope,
        atten_mask=atten_mask,
        query_lens=actual_seq_qlen,
        seq_lens=actual_seq_kvlen,
        block_table=block_table,
        num_heads=num_query_heads,
        num_key_value_heads=num_key_value_heads,
        scale=softmax_scale,
        pre_tokens=pre_tokens,
        next_tokens=next_tokens,
        input_layout=input_layout,
        sparse_mode=sparse_mode,
        inner_precise=inner_precise,
        block_size=block_size,
        return_lse=return_softmax_lse,
        sinks=learnable_sink,
        int8=int8,
    )


def _check_out(out: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    if len(out) != 2:
        refuse("out", "two tensors", len(out))
    targets = {
        f"out[{i}]": tensor(f"out[{i}]", out[i], result.shape, [result.dtype])
        for i, result in enumerate(results)
    }
    check_writable(targets, {"query": results[0]})


def _add_out_overload(function: Callable[..., tuple[Tensor, Tensor]]) -> None:
    """Add `function.out(..., out=[out, lse])`, which code that captures NPU graphs calls."""
    op = function.__name__

    def overload(*args: Any, out: Sequence[Tensor], **kwargs: Any) -> Any:
        if on_npu(op, {"query": args, **kwargs, "out": out}):
            return getattr(vendor(), op).out(*args, **kwargs, out=out)
        kwargs.pop("workspace", None)  # Our kernels have their own.
        attended, lse = function(*args, **kwargs)
        results = [attended, lse] if lse.ndim > 1 else [attended]  # An unwanted lse is left alone.
        try:
            _check_out(out, results)
        except (TypeError, ValueError) as error:
            raise respelled(op, error, {}) from None
        for target, result in zip(out, results, strict=False):
            target.copy_(result)
        return tuple(out)

    vars(function)["out"] = overload


_add_out_overload(npu_fused_infer_attention_score)
_add_out_overload(npu_fused_infer_attention_score_v2)


@operator(is_traced=True)
def npu_attention_update(
    lse: Sequence[Tensor], local_out: Sequence[Tensor], update_type: int
) -> tuple[Tensor, Tensor | None]:
    """Merge attention over parts of the keys, each with an lse [rows] and a result [rows, D].

    Return (out, lse), where lse is None unless `update_type` is 1.
    """
    one_of("update_type", update_type, (0, 1))
    if len(local_out) == 0:
        refuse("local_out", "one part or more", 0)
    if len(lse) != len(local_out):
        refuse("lse", f"{len(local_out)} parts, as local_out has", len(lse))
    first = tensor("local_out", local_out[0], ("rows", "D"), FLOATS)
    outs = torch.stack([tensor("local_out", x, first.shape, [first.dtype]) for x in local_out])
    lses = torch.stack([tensor("lse", x, first.shape[:1], [torch.float32]) for x in lse])
    out, merged = lo.merge_attention(outs[:, :, None], lses[:, :, None])
    return out[:, 0], merged[:, 0] if update_type else None

"""`lightning_indexer` and `sparse_flash_attention`: DeepSeek V3.2's sparse attention."""

import math

import numpy as np
from mindspore import Tensor

from latentops import _attention
from latentops._block_table import BlockTable
from latentops._cache import LatentCache
from latentops._sequences import SPARSE_BLOCK_SIZES, check_value_is_key, selected_slots, spans
from latentops.mindspore import _host, _paging
from latentops.mindspore._call import FLOATS, INDICES, Array, Call
from latentops.mindspore._context import is_on_ascend, vendor

_TND, _PAGED, _CAUSAL = 1, 1, 3  # values of layout_query, layout_kv and sparse_mode
_COUNTS = range(1, 2**28 + 1)


def _expect_queries(call: Call, width: str) -> str:
    """Check `query` and its lengths, and return the axes that its layout gives to tokens."""
    tokens = "T" if call.layout_query == _TND else "B S"
    call.expect("query", f"{tokens} H {width}", FLOATS)
    if call.layout_query == _TND or call.actual_seq_lengths_query is not None:
        call.expect("actual_seq_lengths_query", "B", INDICES)
    return tokens


def _query_lens(call: Call) -> Array:
    name = "actual_seq_lengths_query"
    if call.layout_query == _TND:
        return call.lengths(name, are_totals=True, tokens=len(call.query), may_pad=True)
    batch, most = call.query.shape[:2]
    lengths = np.full(batch, most) if call[name] is None else call.lengths(name)
    if (lengths > most).any():
        call.refuse(name, f"lengths of at most {most}", call[name])
    return lengths


def _query_rows(call: Call, query_lens: Array) -> list[slice]:
    """Return each sequence's rows among those of `_by_token`. Other rows are padding."""
    return spans(query_lens, None if call.layout_query == _TND else call.query.shape[1])


def _by_token(call: Call, tensor: Array) -> Array:
    """Join the batch and sequence axes of BSND."""
    if call.layout_query == _TND:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:2]), *tensor.shape[2:])


def lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: int = 0,
    layout_key: int = 0,
    sparse_count: int = 2048,
    sparse_mode: int = 3,
) -> Tensor:
    """Return `latentops.lightning_indexer`'s positions, as int32 [B, S or T, 1, sparse_count].

    `layout_query` 0 is [B, S, H, D] with lengths, and 1 is [T, H, D] with running totals. `key` is
    paged, and its lengths are never totals. `sparse_mode` is 3 for causal and 0 for no mask.
    """
    lengths = (actual_seq_lengths_query, actual_seq_lengths_key)
    options = (layout_query, layout_key, sparse_count, sparse_mode)
    values = (query, key, weights, *lengths, block_table, *options)
    if is_on_ascend("lightning_indexer"):
        return vendor("lightning_indexer").module.lightning_indexer(*values)
    shape = (*_host.shape_of(query)[:-2], 1, sparse_count)
    return _host.call(_LIGHTNING_INDEXER, values, ("int32", shape))[0]


def _check_lightning_indexer(call: Call) -> None:
    tokens = _expect_queries(call, "D")
    _paging.expect_cache(call, "key", "D", FLOATS)
    call.expect_type("weights", FLOATS)
    is_column = len(call.weights.shape) == len(call.query.shape)
    call.expect("weights", f"{tokens} H 1" if is_column else f"{tokens} H", FLOATS)
    call.expect("actual_seq_lengths_key", "B", INDICES)
    call.expect("block_table", "B entries", INDICES)


def _run_lightning_indexer(call: Call, out: Array) -> None:
    query_lens = _query_lens(call)
    rows = [t for span in _query_rows(call, query_lens) for t in range(span.start, span.stop)]
    seq_lens = np.where(query_lens > 0, call.lengths("actual_seq_lengths_key"), 0)
    cache = _paging.cache_of(call, "key")
    table = _paging.table_of(call, "block_table", "actual_seq_lengths_key", cache, seq_lens)
    out[:] = -1
    _by_token(call, out)[rows, 0] = _attention.lightning_indexer(
        _by_token(call, call.query)[rows],
        _by_token(call, call.weights.reshape(call.query.shape[:-1]))[rows],
        cache.tensors[0],
        table.table,
        seq_lens,
        top_k=call.sparse_count,
        query_lens=query_lens,
        causal=call.sparse_mode == _CAUSAL,
    )


_LIGHTNING_INDEXER = _host.register(
    lightning_indexer,
    _check_lightning_indexer,
    _run_lightning_indexer,
    layout_query=[0, _TND],
    layout_key=[0],
    sparse_count=_COUNTS,
    sparse_mode=[0, _CAUSAL],
)


def sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    scale_value: float = 1.0,
    sparse_block_size: int = 1,
    layout_query: int = 0,
    layout_kv: int = 0,
    sparse_mode: int = 3,
) -> Tensor:
    """Return `latentops.sparse_mla_attention`'s out, in `query`'s shape.

    `sparse_indices` counts blocks of `sparse_block_size` tokens within a sequence, and ends at its
    first -1. `layout_kv` is 0 for [B, S, 1, D] and 1 for pages. `value` must equal `key`, as in
    MLA. The rest is as in `lightning_indexer`.
    """
    lengths = (actual_seq_lengths_query, actual_seq_lengths_kv)
    tensors = (query, key, value, sparse_indices, block_table, *lengths, query_rope, key_rope)
    values = (*tensors, scale_value, sparse_block_size, layout_query, layout_kv, sparse_mode)
    if is_on_ascend("sparse_flash_attention"):
        return vendor("sparse_flash_attention").module.sparse_flash_attention(*values)
    return _host.call(_SPARSE_FLASH_ATTENTION, values, ("query", _host.shape_of(query)))[0]


def _check_sparse_flash_attention(call: Call) -> None:
    tokens = _expect_queries(call, "Dv")
    same, widths = [call.query.dtype], {"key": "Dv", "value": "Dv"}
    if call.query_rope is not None or call.key_rope is not None:
        call.expect("query_rope", f"{tokens} H Dk", same)
        widths["key_rope"] = "Dk"
    call.expect("sparse_indices", f"{tokens} 1 K", INDICES)
    if call.layout_kv == _PAGED:
        call.expect("block_table", "B entries", INDICES)
    else:
        call.expect_none("layout_kv is 0, which has no pages", "block_table")
        call.expect("key", "B keys 1 Dv", same)
    for name, width in widths.items():
        _paging.expect_cache(call, name, width, same)
    if call.layout_kv == _PAGED or call.actual_seq_lengths_kv is not None:
        call.expect("actual_seq_lengths_kv", "B", INDICES)


def _key_pages(call: Call, cache: LatentCache, query_lens: Array) -> tuple[BlockTable, Array]:
    """Return the block table and the lengths. Without pages, each sequence is one page."""
    name, (pages, page_size) = "actual_seq_lengths_kv", call.key.shape[:2]
    lengths = np.where(query_lens > 0, page_size if call[name] is None else call.lengths(name), 0)
    if call.layout_kv == _PAGED:
        return _paging.table_of(call, "block_table", name, cache, lengths), lengths
    if (lengths > page_size).any():
        call.refuse(name, f"at most the {page_size} tokens of key", lengths.max(), IndexError)
    return BlockTable(np.arange(pages)[:, None], page_size), lengths


def _run_sparse_flash_attention(call: Call, out: Array) -> None:
    query_lens = _query_lens(call)
    cache = _paging.cache_of(call, "key", None if call.key_rope is None else "key_rope")
    table, seq_lens = _key_pages(call, cache, query_lens)
    queries, causal = _query_rows(call, query_lens), call.sparse_mode == _CAUSAL
    q, blocks = _by_token(call, call.query), _by_token(call, call.sparse_indices)[:, 0]
    q_rope = None if call.query_rope is None else _by_token(call, call.query_rope)
    pieces = selected_slots(blocks, call.sparse_block_size, queries, seq_lens, table, causal)
    for rows, slots in pieces:
        check_value_is_key(call.refuse, call.key, call.value, slots)
        rope, result = None if q_rope is None else q_rope[rows], _by_token(call, out)[rows]
        _attention.sparse_mla_attention(
            q[rows], rope, cache, slots, scale=call.scale_value, out=result
        )


_SPARSE_FLASH_ATTENTION = _host.register(
    sparse_flash_attention,
    _check_sparse_flash_attention,
    _run_sparse_flash_attention,
    sparse_block_size=SPARSE_BLOCK_SIZES,
    layout_query=[0, _TND],
    layout_kv=[0, _PAGED],
    sparse_mode=[0, _CAUSAL],
)

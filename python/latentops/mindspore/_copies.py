"""`reshape_and_cache` and `paged_cache_load`: rows into and out of pages, bit for bit."""

import math
import re
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from latentops._cache import cache_copy
from latentops._sequences import Names, gathered_slots
from latentops.mindspore import _graph, _host, _paging
from latentops.mindspore._call import FLOATS, INDICES, UNKNOWN, Array, Call
from latentops.mindspore._context import is_compiling, is_on_ascend, vendor

_TYPES = (*FLOATS, "int8")
_CACHES = ("key_cache", "value_cache")


def reshape_and_cache(
    key: Tensor,
    value: Tensor | None = None,
    key_cache: Tensor | None = None,
    value_cache: Tensor | None = None,
    slot_mapping: Tensor | None = None,
    cache_mode: int = 0,
    head_num: int = 0,
) -> Tensor:
    """Store each token's `key`, and `value` if given, at its slot. A negative slot skips it.

    `cache_mode` is 0 for ND and 1 for NZ. The result means nothing, but `ops.depend` can take it.
    """
    values = (key, value, key_cache, value_cache, slot_mapping, cache_mode, head_num)
    if is_on_ascend("reshape_and_cache"):
        write = vendor("reshape_and_cache").module.reshape_and_cache
        return write(key, value, key_cache, value_cache, slot_mapping, cache_mode, head_num)
    if not is_compiling() or key_cache is None:  # The latter is only refused.
        _host.call(_RESHAPE_AND_CACHE, values)
        return ops.zeros((1,), ms.int8)
    node, recipe = _host.writing_node(_RESHAPE_AND_CACHE, values, _CACHES)
    return _graph.write(node, recipe, key_cache, value_cache, (key, value, slot_mapping))[0]


def _written(call: Call) -> list[str]:
    return ["key"] if call.value is None and call.value_cache is None else ["key", "value"]


def _check_reshape_and_cache(call: Call) -> None:
    call.expect("slot_mapping", "T", INDICES)
    for name in _written(call):
        call.expect_type(name, _TYPES)
        shape, types = call[name].shape, [call[name].dtype]
        _paging.expect_cache(call, f"{name}_cache", name, types, call.cache_mode, any_heads=True)
        tokens, width = call.sizes.get("T"), call.sizes.get(name)
        if UNKNOWN in shape or tokens is None or width is None:
            continue
        cuts = range(1, len(shape))
        if (tokens, width) not in [(math.prod(shape[:i]), math.prod(shape[i:])) for i in cuts]:
            expected = f"{tokens} tokens, as slot_mapping has, of {width} values, as the cache has"
            call.refuse(name, expected, f"shape {list(shape)}")
        if call.head_num < 0 or (call.head_num and width % call.head_num):
            call.refuse(
                "head_num", f"0 or a divisor of the {width} values of {name}", call.head_num
            )


def _run_reshape_and_cache(call: Call) -> None:
    slots, names = call.slot_mapping, _written(call)
    caches = [_paging.cache_of(call, f"{name}_cache", is_nz=call.cache_mode) for name in names]
    if (slots >= (count := caches[0].pages * caches[0].page_size)).any():
        call.refuse("slot_mapping", f"values below {count}", slots.max(), IndexError)
    if len(names) == 2 and np.shares_memory(call.key_cache, call.value_cache):
        call.refuse("value_cache", "memory of its own", "some of key_cache's")
    # Copies, as the tokens may have any strides, or lie in a cache themselves.
    sources = [
        _paging.as_cache(call[name].copy().reshape(len(slots), 1, cache.latent_dim))
        for name, cache in zip(names, caches, strict=True)
    ]
    # A copy of no rows makes every check of its target, such as that of its strides.
    for name, source, cache in zip(names, sources, caches, strict=True):
        try:
            cache_copy(source, slots[:0], cache, slots[:0])
        except ValueError as error:
            message = re.sub(r"^\[\w+\] \w+", f"[{call.op}] {name}_cache", str(error))
            raise ValueError(message) from None
    for source, cache in zip(sources, caches, strict=True):
        cache_copy(source, np.arange(len(slots)), cache, slots)


_RESHAPE_AND_CACHE = _host.register(
    reshape_and_cache, _check_reshape_and_cache, _run_reshape_and_cache, cache_mode=[0, 1]
)


def paged_cache_load(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    seq_starts: Tensor | None = None,
    kv_cache_cfg: int = 0,
    is_seq_lens_cumsum_type: bool = False,
    has_seq_starts: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the rows of both caches for each sequence's tokens, packed.

    `kv_cache_cfg` is 0 for ND and 1 for NZ. `seq_lens` holds B lengths, or B + 1 running totals
    from 0. `seq_starts` is the first token to load of each sequence, and starts a page.
    """
    options = (kv_cache_cfg, is_seq_lens_cumsum_type, has_seq_starts)
    values = (key_cache, value_cache, block_tables, seq_lens, seq_starts, *options)
    if is_on_ascend("paged_cache_load"):
        key_out, value_out = vendor("paged_cache_load").module.paged_cache_load(*values)
    else:
        # The results' length depends on values, so a first call checks and counts those.
        tokens = int(_host.call(_COUNT_TOKENS, values, ("int64", (1,)))[0])
        key_out, value_out = _host.call(
            _PAGED_CACHE_LOAD,
            values,
            ("key_cache", (tokens, *_row_shape(key_cache, kv_cache_cfg))),
            ("value_cache", (tokens, *_row_shape(value_cache, kv_cache_cfg))),
        )
    return key_out, value_out


def _row_shape(cache: Tensor, is_nz: int) -> Any:
    shape = cache.shape
    if _paging.is_in_columns(shape, cache.itemsize, is_nz):
        return (shape[1] * shape[3],)
    return shape[2:]


def _check_paged_cache_load(call: Call) -> None:
    _paging.expect_cache(call, "key_cache", "key", _TYPES, call.kv_cache_cfg, any_heads=True)
    _paging.expect_cache(call, "value_cache", "value", _TYPES, call.kv_cache_cfg, any_heads=True)
    call.expect("block_tables", "B entries", INDICES)
    if "B" in call.sizes:
        call.sizes["B+1"] = call.sizes["B"] + 1
    call.expect("seq_lens", "B+1" if call.is_seq_lens_cumsum_type else "B", INDICES)
    if call.has_seq_starts:
        call.expect("seq_starts", "B", INDICES)
    else:
        call.expect_none("has_seq_starts is False", "seq_starts")


def _slots_to_load(call: Call) -> Array:
    return gathered_slots(
        call.refuse,
        Names("block_tables", "seq_lens", "seq_starts"),
        call.block_tables,
        _paging.rows_of(call, "key_cache", call.kv_cache_cfg).shape,
        call.seq_lens,
        call.seq_starts,
        call.is_seq_lens_cumsum_type,
    )


def _count_tokens(call: Call, count: Array) -> None:
    count[0] = len(_slots_to_load(call))


def _run_paged_cache_load(call: Call, *results: Array) -> None:
    slots = _slots_to_load(call)
    caches = [_paging.cache_of(call, name, is_nz=call.kv_cache_cfg) for name in _CACHES]
    for cache, result in zip(caches, results, strict=True):
        target = _paging.as_cache(result.reshape(len(slots), 1, cache.latent_dim))
        cache_copy(cache, slots, target, np.arange(len(slots)))


_COUNT_TOKENS, _PAGED_CACHE_LOAD = (
    _host.register(paged_cache_load, _check_paged_cache_load, run, kv_cache_cfg=[0, 1])
    for run in (_count_tokens, _run_paged_cache_load)
)

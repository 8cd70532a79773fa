"""Copies of rows into and out of caches. They convert nothing, so any type will do."""

import torch
from torch import Tensor

from latentops.torch_npu._batch import check_pages, from_totals, integers
from latentops.torch_npu._checks import INDICES, below, one_of, refuse, tensor
from latentops.torch_npu._operator import operator
from latentops.torch_npu._pages import NZ_BYTES, Pages, last_writes


def _pages(name: str, cache: Tensor, rows: Tensor, is_nz: bool) -> Pages:
    """View a cache that is to hold `rows` [T, N, D]."""
    if not is_nz:
        return Pages.nd(tensor(name, cache, ("pages", "P", *rows.shape[1:]), [rows.dtype]))
    width, chunk = rows.shape[1:].numel(), NZ_BYTES // rows.itemsize
    if width % chunk:
        refuse(name.removesuffix("_cache"), f"rows that {chunk} divides, for NZ", width)
    shape = ("pages", width // chunk, "P", chunk)
    return Pages.nz(name, tensor(name, cache, shape, [rows.dtype])[:, None])


def _both(
    key_cache: Tensor, value_cache: Tensor, key: Tensor, value: Tensor, is_nz: bool
) -> tuple[Pages, Pages]:
    keys = _pages("key_cache", key_cache, key, is_nz)
    tensor("value", value, (len(key), "N", "D"))
    values = _pages("value_cache", value_cache, value, is_nz)
    if (values.count, values.page_size) != (keys.count, keys.page_size):
        refuse("value_cache", f"{keys.count} pages of {keys.page_size}, as key_cache", value_cache)
    return keys, values


@operator(unsupported=("compress_lens", "compress_seq_offsets", "seq_lens"))
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    compress_lens: Tensor | None = None,
    compress_seq_offsets: Tensor | None = None,
    seq_lens: Tensor | None = None,
    cache_mode: str | None = "PA_NZ",
) -> None:
    """Store `key` and `value` [T, N, D] at `slot_mapping` [T]. A negative slot is skipped.

    A cache is [pages, N * D / C, P, C] in "PA_NZ", where C values fill 32 bytes, and
    [pages, P, N, D] in "Norm" or None.
    """
    one_of("cache_mode", cache_mode, ("PA_NZ", "Norm", None))
    keys, values = _both(
        key_cache, value_cache, tensor("key", key, "TND"), value, cache_mode == "PA_NZ"
    )
    slots = tensor("slot_mapping", slot_mapping, [len(key)], INDICES)
    below("slot_mapping", slots, keys.count * keys.page_size, "slots")
    keys.write(slots, key)
    values.write(slots, value)


@operator()
def npu_gather_pa_kv_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    seq_offset: Tensor | None = None,
    is_seq_lens_cumsum: bool = False,
) -> None:
    """Fill `key` and `value` [T, N, D] with `seq_lens` tokens of each sequence, from `seq_offset`.

    The caches are as in `npu_scatter_pa_kv_cache`, and their shapes tell the mode. With
    `is_seq_lens_cumsum`, `seq_lens` is 0 and then the running totals.
    """
    tensor("key", key, "TND")
    is_nd = tensor("key_cache", key_cache).shape[2:] == key.shape[1:]
    is_nz = not is_nd and key_cache.shape[3:] == (NZ_BYTES // key.itemsize,)
    keys, values = _both(key_cache, value_cache, key, value, is_nz)
    lengths = integers("seq_lens", seq_lens)
    if is_seq_lens_cumsum:
        if lengths[:1] != [0]:
            refuse("seq_lens", "0 and then the running totals", lengths)
        lengths = [len(rows) for rows in from_totals("seq_lens", lengths[1:], len(key))]
    if sum(lengths) > len(key):
        refuse("seq_lens", f"at most the {len(key)} tokens of key in all", sum(lengths))
    table = tensor("block_tables", block_tables, ("B", "pages"), INDICES)
    if len(table) < len(lengths):
        refuse("block_tables", f"a row for each of {len(lengths)} sequences", len(table))
    starts = [0] * len(lengths) if seq_offset is None else integers("seq_offset", seq_offset)
    if len(starts) != len(lengths):
        refuse("seq_offset", f"a value for each of {len(lengths)} sequences", len(starts))

    size, slots = keys.page_size, [table.new_empty(0, dtype=torch.int64)]
    for row, start, length in zip(table, starts, lengths, strict=False):
        if not length:
            continue
        if start + length > len(row) * size:
            expected = f"sequences that end within the table's {len(row) * size} tokens"
            refuse("seq_lens", expected, start + length, IndexError)
        if start % size:
            refuse("seq_offset", f"whole pages of {size} (the vendor's rounds down)", start)
        positions = torch.arange(start, start + length, device=table.device)
        pages = row[positions // size].long()
        check_pages("block_tables", pages, keys)
        slots.append(pages * size + positions % size)
    in_order = torch.cat(slots)
    for cache, rows in ((keys, key), (values, value)):
        rows[: len(in_order)] = cache.read(in_order).view(len(in_order), *rows.shape[1:])


@operator()
def npu_scatter_nd_update_(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Set self[index] = update for each index of `indices` [..., axes], and return `self`.

    An index with a negative entry is skipped: serving engines pad their slots with -1.
    """
    tensor("self", self)
    if (
        tensor("indices", indices, dtypes=INDICES).ndim < 2
        or not 0 < indices.shape[-1] <= self.ndim
    ):
        refuse("indices", f"shape [..., 1 to {self.ndim}], with two axes or more", indices)
    axes = indices.shape[-1]
    tensor("updates", updates, (*indices.shape[:-1], *self.shape[axes:]), [self.dtype])
    listed = indices.flatten(0, -2).long()
    flat = listed.new_zeros(len(listed))
    for axis in range(axes):
        below("indices", listed[:, axis], self.shape[axis], f"entries for axis {axis}")
        flat = flat * self.shape[axis] + listed[:, axis]
    kept = last_writes(flat.masked_fill((listed < 0).any(1), -1))
    self[listed[kept].unbind(1)] = updates.flatten(0, indices.ndim - 2)[kept]
    return self

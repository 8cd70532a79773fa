"""Copies of rows into and out of caches. They convert nothing, so any type will do."""

from torch import Tensor

from latentops._sequences import NZ_BYTES, Names, gathered_slots
from latentops.torch_npu._batch import integers
from latentops.torch_npu._checks import INDICES, below, one_of, refuse, tensor
from latentops.torch_npu._operator import operator
from latentops.torch_npu._pages import Pages, last_writes
from latentops.torch_npu._writes import check_writable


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
    caches = {"key_cache": key_cache, "value_cache": value_cache}
    check_writable(caches, {"key": key, "value": value, "slot_mapping": slots})
    below("slot_mapping", slots, keys.count * keys.page_size, "slots")
    value = value.clone()  # It may be a view of key_cache.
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
    check_writable(
        {"key": key, "value": value}, {"key_cache": key_cache, "value_cache": value_cache}
    )
    slots = gathered_slots(
        refuse,
        Names("block_tables", "seq_lens", "seq_offset"),
        tensor("block_tables", block_tables, ("B", "pages"), INDICES).numpy(force=True),
        keys.chunks.shape,
        integers("seq_lens", seq_lens),
        None if seq_offset is None else integers("seq_offset", seq_offset),
        is_seq_lens_cumsum,
    )
    if len(slots) > len(key):
        refuse("seq_lens", f"at most the {len(key)} tokens of key in all", len(slots))
    # Both are read before either is written, since a result may be a view of a cache.
    for target, rows in ((key, keys.read(slots)), (value, values.read(slots))):
        target[: len(slots)] = rows.view(len(slots), *target.shape[1:])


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
    check_writable({"self": self}, {"updates": updates, "indices": indices})
    listed = indices.flatten(0, -2).long()
    flat = listed.new_zeros(len(listed))
    for axis in range(axes):
        below("indices", listed[:, axis], self.shape[axis], f"entries for axis {axis}")
        flat = flat * self.shape[axis] + listed[:, axis]
    kept = last_writes(flat.masked_fill((listed < 0).any(1), -1))
    self[listed[kept].unbind(1)] = updates.flatten(0, indices.ndim - 2)[kept]
    return self

"""The vendor's paged caches and block tables, as ours."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from latentops import _native, _results
from latentops._block_table import BlockTable
from latentops._cache import LatentCache
from latentops._sequences import NZ_BYTES, Names, checked_table
from latentops.mindspore._call import UNKNOWN, Array, Call


def is_in_columns(shape: Sequence[int], itemsize: int, is_nz: int) -> bool:
    """Whether a cache has NZ's own shape [pages, W / C, P, C], and not that of its rows."""
    return is_nz == 1 and len(shape) == 4 and shape[3] * itemsize == NZ_BYTES and shape[2] != 1


def _geometry(shape: Sequence[int], itemsize: int, is_nz: int) -> tuple[int, int, int]:
    """Return the pages, the page size, and the width of a row with all its heads."""
    if is_in_columns(shape, itemsize, is_nz):
        shape = (shape[0], shape[2], shape[1], shape[3])
    return shape[0], shape[1], UNKNOWN if UNKNOWN in shape[2:] else math.prod(shape[2:])


def expect_cache(
    call: Call,
    name: str,
    width: str,
    types: Collection[str],
    is_nz: int = 0,
    *,
    any_heads: bool = False,
) -> None:
    """Check a cache whose rows are `width` wide. This sets the sizes "pages" and "P"."""
    call.expect_type(name, types)
    shape, itemsize = (
        call[name].shape,
        _native.TYPES[_results.short_name(call[name].dtype)]["bytes"],
    )
    if is_nz and UNKNOWN in shape[2:]:
        return  # It may be either form.
    if len(shape) != 3 and not is_in_columns(shape, itemsize, is_nz):
        row = f"N {width}/N" if any_heads else f"1 {width}"
        call.expect_shape(name, f"pages P {row}", shape)
    geometry = _geometry(shape, itemsize, is_nz)
    call.expect_shape(name, f"pages P {width}", geometry)
    if 0 in geometry[1:]:
        call.refuse(name, "pages with rows, and rows with values", list(shape))
    if is_nz and geometry[2] != UNKNOWN and geometry[2] * itemsize % NZ_BYTES:
        call.refuse(name, f"rows of a multiple of {NZ_BYTES} bytes in NZ", list(shape))


def rows_of(call: Call, name: str, is_nz: int = 0) -> Array:
    """Return a cache as [pages, P, width], with no copy."""
    cache: Array = call[name]
    rows = cache.reshape(_geometry(cache.shape, cache.itemsize, is_nz))
    if cache.size and not np.may_share_memory(rows, cache):
        call.refuse(name, "dense rows", f"strides of {cache.strides} bytes")
    return rows


def as_cache(latent: Array, rope: Array | None = None, is_nz: int = 0) -> LatentCache:
    """int8 values get a scale of 1, and so stand for themselves."""
    scale = np.ones(1, np.float32) if latent.dtype == np.int8 else None
    return LatentCache(latent, rope, layout="nz" if is_nz else "nd", latent_scale=scale)


def cache_of(call: Call, latent: str, rope: str | None = None, is_nz: int = 0) -> LatentCache:
    """Wrap the arguments of these names."""
    parts: list[Any] = [name and rows_of(call, name, is_nz) for name in (latent, rope)]
    try:
        return as_cache(parts[0], parts[1], is_nz)
    except ValueError as error:  # such as for strides, which no check has seen
        message = re.sub(r"^\[\w+\] latent\b", f"[{call.op}] {latent}", str(error))
        raise ValueError(re.sub(r"^\[\w+\] rope\b", f"[{call.op}] {rope}", message)) from None


def table_of(
    call: Call, table: str, lengths: str, cache: LatentCache, seq_lens: Array
) -> BlockTable:
    """Check the block table of that name. `seq_lens` come from the argument named `lengths`."""
    shape = cache.pages, cache.page_size
    return checked_table(call.refuse, Names(table, lengths), call[table], shape, seq_lens)

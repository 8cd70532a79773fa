"""The vendor's paged caches and block tables, as ours."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from latentops import _native, _results
from latentops._cache import LatentCache
from latentops.mindspore._call import UNKNOWN, Array, Call

_NZ_BYTES = 32  # NZ stores a page as columns that are this wide: C values


def is_in_columns(shape: Sequence[int], itemsize: int, is_nz: int) -> bool:
    """Whether a cache has NZ's own shape [pages, W / C, P, C], and not that of its rows."""
    return is_nz == 1 and len(shape) == 4 and shape[3] * itemsize == _NZ_BYTES and shape[2] != 1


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
    if is_nz and geometry[2] != UNKNOWN and geometry[2] * itemsize % _NZ_BYTES:
        call.refuse(name, f"rows of a multiple of {_NZ_BYTES} bytes in NZ", list(shape))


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


def check_pages(
    call: Call, table: str, lengths: str, rows: Sequence[int], ends: Array, starts: Any = 0
) -> None:
    """Check that tokens `starts` to `ends` of each sequence lie in a cache of `rows` [pages, P]."""
    pages, page_size = rows[:2]
    entries = call[table][: len(ends)]
    if len(entries) < len(ends):
        call.refuse(table, f"a row for each of {len(ends)} sequences", len(entries))
    if (ends > (most := entries.shape[1] * page_size)).any():
        call.refuse(lengths, f"at most the {most} tokens of {table}", ends.max(), IndexError)
    firsts = np.arange(entries.shape[1]) * page_size  # the first token of each entry
    used = entries[(firsts >= np.reshape(starts, (-1, 1))) & (firsts < ends[:, None])]
    if (bad := used[(used < 0) | (used >= pages)]).size:
        call.refuse(table, f"pages from 0 to {pages - 1}", bad[0], IndexError)


def slots_at(pages: Array, page_size: int, positions: Array) -> Array:
    """Return the slots of one sequence's tokens, from its row of a block table."""
    slots: Array = pages.astype(np.int64)[positions // page_size] * page_size
    slots += positions % page_size
    return slots

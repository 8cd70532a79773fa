"""The paged MLA cache, and the operators that write, read and copy its rows."""

import math
import numbers
import re
from collections import Counter
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from latentops import _dispatch, _native, _results, _streams
from latentops._host_values import integer_list, tensor_like
from latentops._ops import RopeStyle, Tensor, pair

Format = Literal[
    "fp32",
    "fp16",
    "bf16",
    "fp8_ds_mla",
    "fp8_ds_mla_fp16",
    "int8_tiled",
    "fp8_e4m3fn",
    "fp8_e5m2",
    "int8",
    "fp8_ds_v4",
    "mxfp8",
    "mxfp8_planar",
    "nvfp4",
    "nvfp4_planar",
]
Layout = Literal["nd", "nz"]

_FORMATS = _native.FORMATS
_SCALED_FORMATS = tuple(name for name, format in _FORMATS.items() if format["group_width"])
# The other 8-bit formats need a scale from the caller.
_ALLOCATED_FORMATS = (
    *(name for name, format in _FORMATS.items() if _native.TYPES[format["latent"]]["bytes"] > 1),
    *_SCALED_FORMATS,
)
# vLLM calls DeepSeek V4's rows "fp8_ds_mla" too. Their size would pass for ours with a rotary part
# of 28, but they hold their values and scales in other places.
_V4_ROW_BYTES = 584

_cache_write = _dispatch.operator("cache_write")
_cache_read = _dispatch.operator("cache_read")
_cache_copy = _dispatch.operator("cache_copy")


def value_bytes(format: str, latent_dim: int) -> int:
    """Return the bytes of a row's latents, in a format with scales."""
    traits = _FORMATS[format]
    groups: int = latent_dim // traits["group_width"]
    return int(groups * traits["group_bytes"] + traits["tail_bytes"])


def _scaled_sizes(format: str, latent_dim: int) -> tuple[int, int]:
    """Return the bytes of a row's latents with their scales, and those of one rotary value."""
    traits = _FORMATS[format]
    scales = latent_dim // traits["group_width"] * traits["scale_bytes"]
    return value_bytes(format, latent_dim) + scales, traits["rope_bytes"]


def is_planar(format: str) -> bool:
    """Whether a page has all its rows' values first, and then their scales."""
    return bool(_FORMATS[format]["is_planar"])


def _planar_zeros(like: Any, pages: int, page_size: int, latent_dim: int, format: str) -> Any:
    """FlashMLA needs each page to start at a multiple of the bytes of a row's values."""
    row, values = _scaled_sizes(format, latent_dim)[0], max(1, value_bytes(format, latent_dim))
    memory = _results.zeros(like, [pages, -(-page_size * row // values) * values], "uint8")
    return memory[:, : page_size * row].reshape(pages, page_size, row)


class Fields(NamedTuple):
    """A cache as the ten arguments that stand for it in torch.ops and in the C ABI."""

    latent: Any
    rope: Any = None
    latent_scale: Any = None
    latent_offset: Any = None
    rope_scale: Any = None
    rope_offset: Any = None
    dequant_scale: Any = None
    latent_dim: int = 512
    format: str = "automatic"
    layout: str = "nd"


def _changed(fields: Fields, **changes: Any) -> Fields:
    """`fields._replace`, which torch 2.8 cannot trace in Python 3.10."""
    return Fields(*[changes.get(name, fields[i]) for i, name in enumerate(Fields._fields)])


def _lowered(name: Any) -> Any:
    return name.lower() if isinstance(name, str) else name


def _describe(tensor: Any) -> tuple[str, Any]:
    """Return a tensor's type and shape, even if it speaks only DLPack."""
    if hasattr(tensor, "dtype") and hasattr(tensor, "shape"):
        return _results.short_name(tensor.dtype), tensor.shape
    return _native.describe(tensor) or ("", ())


def _is_on_a_foreign_gpu(tensor: Any) -> bool:
    """Whether it is in CUDA memory, of a library in which we cannot make tensors."""
    is_known = _results.torch_for(tensor) or _results.cupy_for(tensor)
    return not is_known and _streams.cuda_index(tensor) is not None


def _size(tensor: Any, axis: int) -> int:
    size: int = _describe(tensor)[1][axis]
    return size


def _joined(fields: Fields) -> Fields:
    """Take torch tensors that are neighbouring columns of one buffer as that buffer.

    torch.compile handles one written tensor far better than two that share memory.
    """
    latent, rope = fields.latent, fields.rope
    if not (_results.torch_for(latent) and _results.torch_for(rope)) or fields.layout != "nd":
        return fields
    if (
        latent.untyped_storage()._cdata != rope.untyped_storage()._cdata
        or (latent.dtype, latent.stride(), latent.stride(-1)) != (rope.dtype, rope.stride(), 1)
        or rope.storage_offset() != latent.storage_offset() + latent.shape[-1]
        or latent.requires_grad
    ):
        return fields
    shape = (*latent.shape[:-1], latent.shape[-1] + rope.shape[-1])
    return _changed(
        fields,
        latent=latent.as_strided(shape, latent.stride()),
        rope=None,
        latent_dim=latent.shape[-1],
    )


class LatentCache:
    """Says where the rows of a paged MLA cache lie, and how they are encoded. It copies nothing.

    Slot i is row i % P of page i // P. The constructor wraps a split cache, `from_rows` a single
    buffer, and `allocate` makes a new one.

    Args:
        latent: [pages, P, Dv] or [pages, P, 1, Dv], in a float type, int8 or fp8.
        rope: The same with Dk; None if there is no rotary part.
        layout: "nd" for row after row, or Ascend's "nz".
        latent_scale: An 8-bit `latent` stores value * scale + offset. 1 or Dv values in fp32.
        latent_offset: 0 if left out.
        rope_scale: The same for `rope`.
        rope_offset: 0 if left out.
    """

    def __init__(
        self,
        latent: Tensor,
        rope: Tensor | None,
        *,
        layout: Layout = "nd",
        latent_scale: Tensor | None = None,
        latent_offset: Tensor | None = None,
        rope_scale: Tensor | None = None,
        rope_offset: Tensor | None = None,
    ) -> None:
        fields = Fields(
            latent, rope, latent_scale, latent_offset, rope_scale, rope_offset, layout=layout
        )
        if rope is None and (shape := _describe(latent)[1]):
            fields = _changed(fields, latent_dim=shape[-1])
        self._hold(fields)

    @classmethod
    def from_rows(
        cls,
        rows: Tensor,
        latent_dim: int = 512,
        *,
        format: Format | None = None,
        dequant_scale: Tensor | float | None = None,
        layout: Layout = "nd",
        rope_dim: int | None = None,
    ) -> "LatentCache":
        """Wrap one buffer whose rows hold the latent and then the rotary part, as vLLM's do.

        Args:
            rows: [pages, P, row] or [pages, P, 1, row].
            latent_dim: Dv. The rest of a row is the rotary part.
            format: What uint8 rows hold. Rows of any other type need none.
            dequant_scale: Plain 8-bit rows store value / dequant_scale. A number, or one fp32.
            layout: "nd" or "nz".
            rope_dim: If given, rows with a rotary part of another width are refused.
        """
        if isinstance(dequant_scale, numbers.Real):
            if not 1e-38 < float(dequant_scale) < 1e38:
                raise ValueError(
                    f"[LatentCache] dequant_scale: expected a positive number, got {dequant_scale}"
                )
            if _is_on_a_foreign_gpu(rows):
                raise TypeError(
                    "[LatentCache] dequant_scale: expected a tensor on the rows' GPU, got a number"
                )
            dequant_scale = _results.zeros(rows, [1], "fp32") + float(dequant_scale)
        cache = cls.__new__(cls)
        named = "automatic" if format is None else format
        fields = Fields(
            rows, None, None, None, None, None, dequant_scale, latent_dim, named, layout
        )
        cache._hold(fields, first_name="rows")
        if rope_dim is not None and cache.rope_dim != rope_dim:
            raise ValueError(
                f"[LatentCache] rope_dim: expected {cache.rope_dim}, what is left of a row"
                f" after {latent_dim} latents, got {rope_dim!r}"
            )
        is_v32 = cache.format in ("fp8_ds_mla", "fp8_ds_mla_fp16")
        if rope_dim is None and is_v32 and _size(rows, -1) == _V4_ROW_BYTES:
            raise ValueError(
                f"[LatentCache] rows: expected DeepSeek V3.2's rows, got {_V4_ROW_BYTES} bytes,"
                " the size of V4's, whose format is 'fp8_ds_v4'. If these do hold"
                f" {latent_dim} + {cache.rope_dim} values, say rope_dim={cache.rope_dim}"
            )
        return cache

    @classmethod
    def allocate(
        cls,
        pages: int,
        page_size: int,
        latent_dim: int = 512,
        rope_dim: int = 64,
        *,
        format: Format = "bf16",
        layout: Layout = "nd",
        like: Tensor | None = None,
    ) -> "LatentCache":
        """Make a cache of zeros, in tensors of `like`'s kind and device, or else in NumPy arrays.

        An "nd" cache is one buffer, as vLLM keeps it, and an "nz" one is split, as Ascend's is.
        `format` is any but the three whose scale the caller keeps: "int8" and the plain fp8 ones.
        DeepSeek V4's formats need `rope_dim=0`.
        """
        sizes = {"pages": pages, "page_size": page_size}
        for name, size in (sizes | {"latent_dim": latent_dim, "rope_dim": rope_dim}).items():
            least = int(name in ("page_size", "latent_dim"))
            problem = f"[LatentCache] {name}: expected an integer of at least {least}, got {size!r}"
            if isinstance(size, bool) or not isinstance(size, numbers.Integral):
                raise TypeError(problem)
            if size < least:
                raise ValueError(problem)
        format, layout = _lowered(format), _lowered(layout)
        if format not in _ALLOCATED_FORMATS:
            known = ", ".join(_ALLOCATED_FORMATS)
            raise ValueError(f"[LatentCache] format: expected one of {known}, got {format!r}")
        if like is not None and not hasattr(like, "__dlpack__"):
            raise TypeError(f"[LatentCache] like: expected a tensor, got {type(like).__name__}")
        if _is_on_a_foreign_gpu(like):
            raise TypeError(
                f"[LatentCache] like: expected a torch or CuPy array, got {type(like).__name__}"
            )

        def zeros(width: int, dtype: str) -> Any:
            return _results.zeros(like, [pages, page_size, width], dtype)

        if format in _SCALED_FORMATS:
            latent_bytes, rope_bytes = _scaled_sizes(format, latent_dim)
            if rope_dim and not rope_bytes:
                raise ValueError(
                    f"[LatentCache] rope_dim: expected 0 for format {format}, whose rotated values"
                    f" are the last of latent_dim, got {rope_dim}"
                )
            rows = (
                _planar_zeros(like, pages, page_size, latent_dim, format)
                if is_planar(format)
                else zeros(latent_bytes + rope_bytes * rope_dim, "uint8")
            )
        elif layout == "nz":
            return cls(zeros(latent_dim, format), zeros(rope_dim, format), layout=layout)
        else:
            rows = zeros(latent_dim + rope_dim, format)
        return cls.from_rows(rows, latent_dim, format=format, layout=layout, rope_dim=rope_dim)

    def _hold(self, fields: Fields, first_name: str = "latent") -> None:
        self.fields = _changed(
            fields, format=_lowered(fields.format), layout=_lowered(fields.layout)
        )
        if _dispatch.is_dynamo_tracing() or _is_on_a_foreign_gpu(fields.latent):
            return  # Each operator checks the cache too.
        no_slots = _results.zeros(fields.latent, [0], "int32")
        try:
            _cache_read(*fields, no_slots, "fp32", None, None)
        except (TypeError, ValueError) as error:
            message = re.sub(r"\bcache_latent\b", first_name, str(error))
            if first_name == "latent":  # Only from_rows has that argument.
                message = message.replace("dequant_scale", "latent_scale")
            message = re.sub(r"\bcache_", "", message.replace("[cache_read]", "[LatentCache]"))
            raise type(error)(message) from None
        self.fields = _joined(self.fields)

    @property
    def tensors(self) -> tuple[Any, ...]:
        """What holds the rows: (rows,), or (latent, rope) in a split cache."""
        return self.fields[:1] if self.fields.rope is None else self.fields[:2]

    @property
    def pages(self) -> int:
        return _size(self.fields.latent, 0)

    @property
    def page_size(self) -> int:
        return _size(self.fields.latent, 1)

    @property
    def latent_dim(self) -> int:
        return self.fields.latent_dim if self.fields.rope is None else _size(self.fields.latent, -1)

    @property
    def rope_dim(self) -> int:
        row = _size(self.tensors[-1], -1)
        if self.format in _SCALED_FORMATS:
            latent_bytes, rope_bytes = _scaled_sizes(self.format, self.latent_dim)
            return (row - latent_bytes) // rope_bytes if rope_bytes else 0
        return row - self.latent_dim if self.fields.rope is None else row

    @property
    def format(self) -> str:
        """In a split cache, that of the latents."""
        named = self.fields.format
        return _describe(self.fields.latent)[0] if named == "automatic" else named

    @property
    def layout(self) -> str:
        return self.fields.layout

    @property
    def nbytes(self) -> int:
        return sum(
            _native.TYPES[dtype]["bytes"] * math.prod(shape)
            for dtype, shape in map(_describe, self.tensors)
        )

    def copy_pages(self, source_pages: ArrayLike, target_pages: ArrayLike) -> None:
        """Copy whole pages to others of this cache, byte for byte, as copy on write needs.

        Every page is read before any is written, so the two lists may have pages in common. A
        source may repeat, and a target may not. The lists are on the CPU, wherever the cache is.
        """
        sources = self._checked_pages("source_pages", source_pages)
        targets = self._checked_pages("target_pages", target_pages)
        if len(targets) != len(sources):
            expected = f"{len(sources)} pages, as source_pages"
            raise ValueError(f"[copy_pages] target_pages: expected {expected}, got {len(targets)}")
        if len(set(targets)) < len(targets):
            page, count = Counter(targets).most_common(1)[0]
            got = f"page {page} {count} times"
            raise ValueError(f"[copy_pages] target_pages: expected each page once, got {got}")
        if not sources:
            return
        slots = np.array([sources, targets])[..., None] * self.page_size + np.arange(self.page_size)
        both = tensor_like(self.fields.latent, slots.reshape(2, -1), "int64")
        cache_copy(self, both[0], self, both[1])

    def _checked_pages(self, name: str, given: ArrayLike) -> list[int]:
        pages, count = integer_list("copy_pages", name, given), self.pages
        for position, page in enumerate(pages):
            if not 0 <= page < count:
                raise IndexError(
                    f"[copy_pages] {name}: expected one of the cache's {count} pages,"
                    f" got {page} at position {position}"
                )
        return pages

    def __repr__(self) -> str:
        return (
            f"<LatentCache of {self.pages} pages of {self.page_size} rows,"
            f" {self.latent_dim} + {self.rope_dim} wide, {self.format}, {self.layout}>"
        )


def fields_of(op: str, name: str, cache: LatentCache) -> Fields:
    if not isinstance(cache, LatentCache):
        raise TypeError(f"[{op}] {name}: expected a LatentCache, got {type(cache).__name__}")
    return cache.fields


def cache_write(
    cache: LatentCache,
    kv: Tensor,
    gamma: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    slots: Tensor,
    *,
    epsilon: float = 1e-5,
    rope: RopeStyle = "pairs_to_halves",
    positions: Tensor | None = None,
) -> None:
    """Normalise each token's latent, rotate its key, and store both in the cache's format.

    A cache with no rotary part takes DeepSeek V4's form: the whole row is normalised, and then as
    many of its last values are rotated as `cos` is wide.

    Args:
        cache: Written in place.
        kv: [T, Dv + Dk] in fp16, bf16 or fp32: the latent, then the key.
        gamma: [Dv], the norm's weights. None skips the norm.
        cos: [T, Dk], or a whole table with `positions`. None skips the rotation.
        sin: As `cos`.
        slots: [T]. A negative entry skips the write. On a CPU the last token with a slot wins.
        epsilon: Added to the mean square.
        rope: Where the rotary pairs are read and written; see `latentops.rope`.
        positions: [T], each token's row of `cos` and `sin`.
    """
    fields = fields_of("cache_write", "cache", cache)
    _cache_write(*fields, kv, gamma, cos, sin, slots, epsilon, rope, positions)


def cache_read(
    cache: LatentCache,
    slots: Tensor,
    *,
    dtype: Literal["fp32", "fp16", "bf16"] = "fp32",
    out: tuple[Any, Any] | None = None,
) -> tuple[Any, Any]:
    """Return the decoded (latent [T, Dv], rope [T, Dk]) at `slots`. A negative one reads zeros."""
    fields = fields_of("cache_read", "cache", cache)
    results: tuple[Any, Any] = _cache_read(
        *fields, slots, dtype, *pair("cache_read", out, "latent, rope")
    )
    return results


def cache_copy(
    source: LatentCache,
    source_slots: Tensor,
    target: LatentCache,
    target_slots: Tensor,
    *,
    reorder: Literal["pairs_to_halves", "halves_to_pairs"] | None = None,
) -> None:
    """Copy rows between two caches of the same widths, whatever their layouts and formats.

    Where the formats and scales agree, the bytes are copied. The target may be the source itself,
    and every row is then read before any is written. Otherwise the two may share no memory.

    Args:
        source: Read.
        source_slots: [T]. A negative entry reads zeros.
        target: Written in place.
        target_slots: [T], as `cache_write`'s slots.
        reorder: Permutes the rotary part. "halves_to_pairs" turns Ascend's order into vLLM's.
    """
    _cache_copy(
        *fields_of("cache_copy", "source", source),
        source_slots,
        *fields_of("cache_copy", "target", target),
        target_slots,
        "none" if reorder is None else reorder,
    )

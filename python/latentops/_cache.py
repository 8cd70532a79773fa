"""The paged MLA cache, and the operators that write, read and copy its rows."""

import numbers
import re
from typing import Any, Literal

import numpy as np

from latentops import _dispatch, _results
from latentops._ops import RopeStyle, Tensor, pair

Format = Literal[
    "fp32", "fp16", "bf16", "fp8_ds_mla", "int8_tiled", "fp8_e4m3fn", "fp8_e5m2", "int8"
]
Layout = Literal["nd", "nz"]

_FLOAT_FORMATS = ("fp32", "fp16", "bf16")
_TILED_FORMATS = ("fp8_ds_mla", "int8_tiled")

_cache_write = _dispatch.operator("cache_write")
_cache_read = _dispatch.operator("cache_read")
_cache_copy = _dispatch.operator("cache_copy")


def _tiled_bytes(latent_dim: int) -> int:
    """Return the size of a tiled row's latents and their scales."""
    return latent_dim + latent_dim // 128 * 4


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
        shape = getattr(latent, "shape", ()) if rope is None else ()
        scales = (latent_scale, latent_offset, rope_scale, rope_offset, None)
        self._hold((latent, rope, *scales, shape[-1] if shape else 512, "automatic", layout))

    @classmethod
    def from_rows(
        cls,
        rows: Tensor,
        latent_dim: int = 512,
        *,
        format: Format | None = None,
        dequant_scale: Tensor | float | None = None,
        layout: Layout = "nd",
    ) -> "LatentCache":
        """Wrap one buffer whose rows hold the latent and then the rotary part, as vLLM's do.

        Args:
            rows: [pages, P, row] or [pages, P, 1, row].
            latent_dim: Dv. The rest of a row is the rotary part.
            format: What uint8 rows hold. Rows of any other type need none.
            dequant_scale: Plain 8-bit rows store value / dequant_scale. A number, or one fp32.
            layout: "nd" or "nz".
        """
        if isinstance(dequant_scale, numbers.Real):
            if not 1e-38 < float(dequant_scale) < 1e38:
                raise ValueError(
                    f"[LatentCache] dequant_scale: expected a positive number, got {dequant_scale}"
                )
            dequant_scale = _results.zeros(rows, [1], "fp32") + float(dequant_scale)
        cache = cls.__new__(cls)
        encoding = (dequant_scale, latent_dim, "automatic" if format is None else format, layout)
        cache._hold((rows, None, None, None, None, None, *encoding), first_name="rows")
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
        `format` is "fp32", "fp16", "bf16", "fp8_ds_mla" or "int8_tiled".
        """
        sizes = {"pages": pages, "page_size": page_size}
        for name, size in (sizes | {"latent_dim": latent_dim, "rope_dim": rope_dim}).items():
            least = int(name in ("page_size", "latent_dim"))
            problem = f"[LatentCache] {name}: expected an integer of at least {least}, got {size!r}"
            if isinstance(size, bool) or not isinstance(size, numbers.Integral):
                raise TypeError(problem)
            if size < least:
                raise ValueError(problem)
        if format not in _FLOAT_FORMATS + _TILED_FORMATS:
            known = ", ".join(_FLOAT_FORMATS + _TILED_FORMATS)
            raise ValueError(f"[LatentCache] format: expected one of {known}, got {format!r}")
        if like is not None and not hasattr(like, "__dlpack__"):
            raise TypeError(f"[LatentCache] like: expected a tensor, got {type(like).__name__}")

        def zeros(width: int, dtype: str) -> Any:
            return _results.zeros(like, [pages, page_size, width], dtype)

        if format in _TILED_FORMATS:
            rows = zeros(_tiled_bytes(latent_dim) + 2 * rope_dim, "uint8")
        elif layout == "nz":
            return cls(zeros(latent_dim, format), zeros(rope_dim, format), layout=layout)
        else:
            rows = zeros(latent_dim + rope_dim, format)
        return cls.from_rows(rows, latent_dim, format=format, layout=layout)

    def _hold(self, fields: tuple[Any, ...], first_name: str = "latent") -> None:
        self.fields = fields
        """The cache as the ten arguments that stand for it in torch.ops and in the C ABI."""
        if _dispatch.is_dynamo_tracing():
            return  # Each operator checks the cache too.
        on_device = hasattr(fields[0], "new_empty")
        no_slots = _results.zeros(fields[0], [0], "int32") if on_device else np.empty(0, np.int32)
        try:
            _cache_read(*fields, no_slots, "fp32", None, None)
        except (TypeError, ValueError) as error:
            message = re.sub(r"\bcache_latent\b", first_name, str(error))
            if first_name == "latent":  # Only from_rows has that argument.
                message = message.replace("dequant_scale", "latent_scale")
            message = re.sub(r"\bcache_", "", message.replace("[cache_read]", "[LatentCache]"))
            raise type(error)(message) from None

    @property
    def tensors(self) -> tuple[Any, ...]:
        """What holds the rows: (rows,), or (latent, rope) in a split cache."""
        return self.fields[:1] if self.fields[1] is None else self.fields[:2]

    @property
    def pages(self) -> int:
        return self._size(0, 0)

    @property
    def page_size(self) -> int:
        return self._size(0, 1)

    @property
    def latent_dim(self) -> int:
        width: int = self.fields[7] if self.fields[1] is None else self._size(0, -1)
        return width

    @property
    def rope_dim(self) -> int:
        if self.fields[1] is not None:
            return self._size(1, -1)
        if self.format in _TILED_FORMATS:
            return (self._size(0, -1) - _tiled_bytes(self.latent_dim)) // 2
        return self._size(0, -1) - self.latent_dim

    @property
    def format(self) -> str:
        """In a split cache, that of the latents."""
        named: str = self.fields[8].lower()
        return _results.short_name(self.fields[0].dtype) if named == "automatic" else named

    @property
    def layout(self) -> str:
        named: str = self.fields[9].lower()
        return named

    @property
    def nbytes(self) -> int:
        total: int = sum(tensor.nbytes for tensor in self.tensors)
        return total

    def _size(self, tensor: int, axis: int) -> int:
        size: int = self.fields[tensor].shape[axis]
        return size

    def __repr__(self) -> str:
        if not all(hasattr(tensor, "shape") for tensor in self.tensors):
            return super().__repr__()
        return (
            f"<LatentCache of {self.pages} pages of {self.page_size} rows,"
            f" {self.latent_dim} + {self.rope_dim} wide, {self.format}, {self.layout}>"
        )


def fields_of(op: str, name: str, cache: LatentCache) -> tuple[Any, ...]:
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

    Args:
        cache: Written in place.
        kv: [T, Dv + Dk] in fp16, bf16 or fp32: the latent, then the key.
        gamma: [Dv], the norm's weights. None skips the norm.
        cos: [T, Dk], or a whole table with `positions`. None skips the rotation.
        sin: As `cos`.
        slots: [T]. A negative entry skips the write, and the last token with a slot wins.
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

    Where the formats and scales agree, the bytes are copied. The caches may share no memory.

    Args:
        source: Read.
        source_slots: [T]. A negative entry reads zeros.
        target: Written in place.
        target_slots: [T]. A negative entry skips the write, and the last token with a slot wins.
        reorder: Permutes the rotary part. "halves_to_pairs" turns Ascend's order into vLLM's.
    """
    _cache_copy(
        *fields_of("cache_copy", "source", source),
        source_slots,
        *fields_of("cache_copy", "target", target),
        target_slots,
        "none" if reorder is None else reorder,
    )

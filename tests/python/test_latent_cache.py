"""LatentCache from Python: its constructors, the vendors' bytes, and its errors."""

import copy
import pickle
import re

import ml_dtypes
import numpy as np
import pytest
import torch

import latentops as lo
from support import BF16, assert_rounded, bits, exact_norm, exact_rope, paged_call, wide

FP8 = ml_dtypes.float8_e4m3fn
ROW_BYTES = {"fp32": 2304, "fp16": 1152, "bf16": 1152, "fp8_ds_mla": 656, "int8_tiled": 656}


def rows(tokens, width=576):
    sizes = 10.0 ** np.linspace(-3, 2, tokens)[:, None]
    return (np.random.default_rng(0).standard_normal((tokens, width)) * sizes).astype(np.float32)


def write_as_is(cache, values):
    lo.cache_write(cache, values, None, None, None, np.arange(len(values)))


@pytest.mark.parametrize("like", [None, torch.empty(0)], ids=["numpy", "torch"])
@pytest.mark.parametrize("format", ROW_BYTES)
def test_allocate_makes_zeros_of_the_kind_asked_for(format, like):
    cache = lo.LatentCache.allocate(3, 4, format=format, like=like)
    sizes = (cache.pages, cache.page_size, cache.latent_dim, cache.rope_dim, cache.nbytes)
    assert sizes == (3, 4, 512, 64, 12 * ROW_BYTES[format])
    assert repr(cache) == f"<LatentCache of 3 pages of 4 rows, 512 + 64 wide, {format}, nd>"
    for part, width in zip(lo.cache_read(cache, np.arange(12)), (512, 64), strict=True):
        assert isinstance(part, np.ndarray if like is None else torch.Tensor)
        assert tuple(part.shape) == (12, width)
        assert not part.any()


def test_an_fp8_row_has_flashmlas_bytes(backend):
    values, buffer = rows(8), np.zeros((2, 4, 1, 656), np.uint8)
    write_as_is(lo.LatentCache.from_rows(buffer, format="fp8_ds_mla"), values)
    tiles = wide(values[:, :512]).reshape(8, 4, 128)
    scales = 2 ** np.ceil(np.log2(np.maximum(abs(tiles).max(-1) / 448, 1e-4)))
    parts = (
        (tiles / scales[..., None]).astype(FP8).reshape(8, 512),
        scales.astype(np.float32),
        values[:, 512:].astype(BF16),
    )
    assert np.array_equal(buffer.reshape(8, 656), np.hstack([p.view(np.uint8) for p in parts]))


def test_vllms_rows_from_an_fp16_model_are_read(backend):
    """Its CUDA writer scales by amax / 448, and keeps the rotary part in the model's type."""
    values = rows(8)
    tiles = values[:, :512].reshape(8, 4, 128)
    scales = abs(tiles).max(-1, keepdims=True) / np.float32(448)
    parts = ((tiles / scales).astype(FP8), scales, values[:, 512:].astype(np.float16))
    buffer = np.hstack([p.view(np.uint8).reshape(8, -1) for p in parts]).reshape(2, 4, 656)
    cache = lo.LatentCache.from_rows(buffer, format="fp8_ds_mla_fp16")
    latent, rope = lo.cache_read(cache, np.arange(8))
    assert np.array_equal(rope, parts[2])
    assert np.array_equal(latent, (parts[0].astype(np.float32) * scales).reshape(8, 512))


@pytest.mark.parametrize("format", ["fp8_ds_mla", "fp8_ds_mla_fp16"])
def test_deepseek_v4s_rows_are_not_taken_for_narrow_ones(format):
    buffer = np.zeros((2, 4, 584), np.uint8)
    for latent_dim in (512, 384):
        with pytest.raises(ValueError, match=r"rows: expected .* got 584 bytes, the size of V4's"):
            lo.LatentCache.from_rows(buffer, latent_dim, format=format)
    with pytest.raises(ValueError, match="rope_dim: expected 28"):
        lo.LatentCache.from_rows(buffer, format=format, rope_dim=64)
    assert lo.LatentCache.from_rows(buffer, format=format, rope_dim=28).rope_dim == 28
    assert lo.LatentCache.allocate(2, 4, 512, 28, format=format).nbytes == buffer.nbytes


def test_an_indexer_page_has_vllms_bytes(backend):
    keys, cache = rows(8, 128), np.zeros((2, 4, 132), np.uint8)
    lo.indexer_cache_write(cache, keys, np.arange(8))
    scales = 2 ** np.ceil(np.log2(np.maximum(abs(wide(keys)).max(-1, keepdims=True), 1e-4) / 448))
    parts = ((keys / scales).astype(FP8), scales.astype(np.float32))
    assert np.array_equal(
        cache.reshape(2, -1), np.hstack([p.view(np.uint8).reshape(2, -1) for p in parts])
    )


@pytest.mark.parametrize(
    "scale", [0.25, np.float32(0.25), np.array(0.25, np.float32), torch.tensor([0.25])]
)
def test_vllms_per_tensor_fp8_stores_value_over_scale(scale):
    values, buffer = rows(4).clip(-100, 100), np.zeros((1, 4, 576), np.uint8)
    cache = lo.LatentCache.from_rows(buffer, format="fp8_e4m3fn", dequant_scale=scale)
    write_as_is(cache, values)
    assert np.array_equal(buffer[0], bits((values * 4).astype(FP8)))
    assert np.array_equal(
        np.hstack(lo.cache_read(cache, np.arange(4))), wide(buffer[0].view(FP8)) / 4
    )


@pytest.mark.parametrize("layout", ["nd", "nz"])
def test_cache_write_gives_the_bytes_of_the_vendors_operator(backend, layout):
    call = paged_call(21) | {"cache_mode": "PA_NZ" if layout == "nz" else "PA"}
    ours = lo.LatentCache(call["c_kv_cache"].copy(), call["k_cache"].copy(), layout=layout)
    lo.kv_rmsnorm_rope_cache(**call)
    kv, cos, sin = (call[name][:, 0, 0] for name in ("kv", "cos", "sin"))
    lo.cache_write(ours, kv, call["gamma"], cos, sin, call["index"])
    for mine, theirs in zip(ours.tensors, (call["c_kv_cache"], call["k_cache"]), strict=True):
        assert np.array_equal(bits(mine), bits(theirs))


def test_an_ascend_nz_cache_becomes_a_vllm_one():
    call = paged_call(40) | {"cache_mode": "PA_NZ"}
    lo.kv_rmsnorm_rope_cache(**call)
    ascend = lo.LatentCache(call["c_kv_cache"], call["k_cache"], layout="nz")
    vllm = np.zeros((5, 8, 576), np.float16)
    lo.cache_copy(
        ascend,
        call["index"],
        lo.LatentCache.from_rows(vllm),
        call["index"],
        reorder="halves_to_pairs",
    )
    kv = call["kv"][:, 0, 0]
    cos, sin = (
        call[name].reshape(40, 2, 32).swapaxes(1, 2).reshape(40, 64) for name in ("cos", "sin")
    )
    assert_rounded(vllm.reshape(40, 576)[:, :512], exact_norm(kv[:, :512], call["gamma"]))
    assert_rounded(vllm.reshape(40, 576)[:, 512:], exact_rope(kv[:, 512:], cos, sin, "pairs"))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_cache_can_be_cloned(clone):
    cache = lo.LatentCache.allocate(1, 4, 32, 0, format="fp32", layout="nz")
    write_as_is(cache, rows(4, 32))
    twin = clone(cache)
    write_as_is(cache, np.zeros((4, 32), np.float32))
    assert np.array_equal(lo.cache_read(twin, np.arange(4))[0], rows(4, 32))


def test_a_read_fills_out_in_the_type_asked_for():
    cache = lo.LatentCache(rows(4, 8)[None], None)
    out = (np.empty((2, 8), BF16), np.empty((2, 0), BF16))
    assert lo.cache_read(cache, np.array([3, -1]), dtype="bf16", out=out)[0] is out[0]
    assert np.array_equal(out[0], np.stack([rows(4, 8)[3], np.zeros(8)]).astype(BF16))


def pages(width, dtype=np.float16):
    return np.zeros((2, 4, width), dtype)


Cache = lo.LatentCache
REFUSED = [
    (lambda: Cache(pages(8)[0], pages(2)), ValueError, "latent: expected shape [pages, P, D]"),
    (lambda: Cache(pages(8), pages(2)[:1]), ValueError, "rope: expected 2 pages of 4 rows"),
    (lambda: Cache(pages(8), [1]), TypeError, "rope: expected a tensor"),
    (lambda: Cache(pages(8), pages(16), layout="nz"), ValueError, "latent: expected a width that"),
    (lambda: Cache(pages(8), pages(2), layout="zn"), ValueError, 'layout: expected "nd" or "nz"'),
    (lambda: Cache(pages(8, np.int8), pages(2)), ValueError, "latent_scale: expected a scale"),
    (lambda: Cache(pages(8, np.int8), None), ValueError, "latent_scale: expected a scale"),
    (lambda: Cache.from_rows(pages(64)), ValueError, "latent_dim: expected at most"),
    (lambda: Cache.from_rows(pages(656, np.uint8)), ValueError, "format: expected one of fp8"),
    (lambda: Cache.from_rows(pages(576), format="bf16"), TypeError, "rows: expected bf16"),
    (lambda: Cache.from_rows(pages(576, FP8)), ValueError, "dequant_scale: expected a scale"),
    (
        lambda: Cache.from_rows(pages(576), dequant_scale=2),
        ValueError,
        "dequant_scale: expected none",
    ),
    (
        lambda: Cache.from_rows(pages(576, FP8), dequant_scale=0),
        ValueError,
        "dequant_scale: expected a positive",
    ),
    (lambda: Cache.allocate(-1, 4), ValueError, "pages: expected an integer of at least 0"),
    (lambda: Cache.allocate(1, 4.0), TypeError, "page_size: expected an integer"),
    (lambda: Cache.allocate(1, 4, format="int4"), ValueError, "format: expected one of"),
    (
        lambda: Cache.allocate(1, 4, 100, format="int8_tiled"),
        ValueError,
        "latent_dim: expected a multiple",
    ),
    (
        lambda: Cache.allocate(1, 4, format="fp8_ds_mla", layout="nz"),
        ValueError,
        "layout: expected nd",
    ),
]


@pytest.mark.parametrize(("make", "kind", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_a_bad_cache_is_refused_as_it_is_made(make, kind, message):
    with pytest.raises(kind, match=re.escape(f"[LatentCache] {message}")):
        make()


def test_a_bare_tensor_is_no_cache():
    with pytest.raises(
        TypeError, match=r"\[cache_read\] cache: expected a LatentCache, got ndarray"
    ):
        lo.cache_read(pages(576), np.arange(2))


def test_a_tensor_that_speaks_only_dlpack_is_described():
    class Bare:
        __dlpack__ = staticmethod(pages(576).__dlpack__)

    cache = lo.LatentCache(Bare(), None)
    assert repr(cache) == "<LatentCache of 2 pages of 4 rows, 576 + 0 wide, fp16, nd>"
    assert lo.cache_read(cache, np.arange(3))[0].shape == (3, 576)

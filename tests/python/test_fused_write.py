"""The two cache writes against float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import latentops as lo
from support import (
    BF16,
    BYTES,
    FLOATS,
    STYLES,
    assert_rounded,
    assert_written,
    bits,
    exact_norm,
    exact_rope,
    is_untouched,
    paged_call,
    sentinels,
    wide,
)

MODES = ["Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ"]


def by_page_and_row(cache, mode):
    """The cache's values as [page, row, head, D], whatever their order in memory."""
    if mode == "Norm":
        return cache.swapaxes(1, 2)
    if not mode.endswith("NZ"):
        return cache
    pages, page_size, heads, width = cache.shape
    chunk = 32 // cache.itemsize
    chunks = cache.reshape(pages, heads, width // chunk, page_size, chunk)
    return chunks.transpose(0, 3, 1, 2, 4).reshape(cache.shape)


def last_writers(index, mode, batches, length, page_size):
    """Map each (page, row) that is written to its (batch, token)."""
    writers = {}
    for b, s in np.ndindex(batches, length):
        i = index[b, s // page_size if "BLK" in mode else s]
        if i >= 0 and mode == "Norm":
            writers[b, i] = b, s
        elif i >= 0:
            writers[i // page_size, (s if "BLK" in mode else i) % page_size] = b, s
    return writers


def drop_repeats(index, mode, page_size):
    """On CUDA no token of several with one slot is sure to win, so all but one become padding."""
    for entries in index if mode == "Norm" else [index.reshape(-1)]:
        _, firsts = np.unique(entries // page_size if "BLK" in mode else entries, return_index=True)
        entries[~np.isin(np.arange(len(entries)), firsts)] = -1


def exact_rows(kv, gamma, cos, sin, v, epsilon, style):
    if v is None:
        latent = exact_norm(kv[..., : len(gamma)], gamma, epsilon)
        return exact_rope(kv[..., len(gamma) :], cos, sin, style), latent
    key = exact_norm(kv, gamma, epsilon)
    key[..., : cos.shape[-1]] = exact_rope(key[0, ..., : cos.shape[-1]], cos, sin, style)
    return key, np.stack([wide(v), np.zeros(v.shape)])


def quantiser(draw, random, cache, heads):
    """Return a scale and an offset for the cache, and what they do to exact rows."""
    if cache.itemsize > 1:
        return None, None, lambda exact: exact
    shapes = st.sampled_from([(1,), cache.shape[3:], (heads, 1, cache.shape[3])])
    scale = random.uniform(-60, 60, draw(shapes)).astype(np.float32)
    offset = random.uniform(-9, 9, draw(shapes)).astype(np.float32) if draw(st.booleans()) else None
    shift = 0 if offset is None else offset
    return scale, offset, lambda x: np.stack([x[0] * scale + shift, x[1] * abs(scale) + abs(shift)])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", MODES)
@given(data=st.data())
def test_every_mode_and_type_matches_float64(backend, mode, dtype, data):
    draw = data.draw
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    batches, heads, length = (draw(st.integers(1, most)) for most in (3, 3, 21))
    pages, page_size = draw(st.integers(1, 5)), draw(st.integers(1, 17))
    unit = 32 if mode.endswith("NZ") or draw(st.booleans()) else 1
    latent = unit * draw(st.integers(1, 160 // unit))
    rotary = max(unit, 2) * draw(st.integers(0, 96 // max(unit, 2)))
    with_v, style = draw(st.booleans()), draw(st.sampled_from(STYLES))
    epsilon = draw(st.sampled_from([0, 1e-5, 0.5]))

    def values(*shape, dtype=dtype):
        gap = draw(st.sampled_from([1, 1, 2]))
        return random.uniform(-2, 2, (*shape[:-1], shape[-1] * gap)).astype(dtype)[..., ::gap]

    table_type = st.sampled_from([dtype, np.float32])
    kv = values(batches, heads, length, latent + rotary)
    v = values(batches, heads, length, 64) if with_v else None
    gamma = values(latent + rotary * with_v, dtype=draw(table_type))
    angle_shape = [draw(st.sampled_from([size, 1])) for size in kv.shape[:3]]
    cos, sin = (values(*angle_shape, rotary, dtype=draw(table_type)) for _ in range(2))
    index = random.integers(
        -2,
        page_size * (1 if mode == "Norm" else pages),
        (batches, -(-length // page_size) if "BLK" in mode else length),
        draw(st.sampled_from([np.int32, np.int64])),
    )
    if backend == "cuda":
        drop_repeats(index, mode, page_size)
    exact = exact_rows(kv, gamma, cos, sin, v, epsilon, style)
    outer = (batches, heads, page_size) if mode == "Norm" else (pages, page_size, heads)
    cache_type = st.sampled_from([dtype, *BYTES])
    caches = [sentinels((*outer, rows.shape[-1]), draw(cache_type)) for rows in exact]
    scales, offsets, quantise = zip(
        *(quantiser(draw, random, c, heads) for c in caches), strict=True
    )

    spelling = draw(st.sampled_from([mode, mode.lower(), MODES.index(mode)]))
    arguments = (kv, gamma, cos, sin, index, *caches, *scales, *offsets, epsilon, spelling, True)
    outputs = lo.kv_rmsnorm_rope_cache(*arguments, v=v, rope=style)

    writers = last_writers(index, mode, batches, length, page_size)
    page, row = np.array(list(writers), int).reshape(-1, 2).T
    batch, token = np.array(list(writers.values()), int).reshape(-1, 2).T
    for cache, output, rows, stored in zip(caches, outputs, exact, quantise, strict=True):
        assert output.dtype == dtype
        assert_rounded(output, rows)
        found = by_page_and_row(cache, mode)
        assert_rounded(found[page, row], stored(rows).swapaxes(2, 3)[:, batch, token])
        others = np.ones(found.shape[:2], bool)
        others[page, row] = False
        assert is_untouched(found[others])


@given(
    dtype=st.sampled_from(FLOATS),
    tokens=st.integers(0, 20),
    latent=st.sampled_from([5, 64, 512]),
    groups=st.sampled_from([1, 2, 8, 32]),
)
def test_norm_rope_reshape_matches_float64(backend, dtype, tokens, latent, groups):
    call = paged_call(tokens, dtype, latent=latent)
    x, key = call["kv"][:, 0, :, :latent], call["kv"][:, 0, 0, latent:]
    cos, sin = call["cos"][:, 0, 0], call["sin"][:, 0, 0]
    slots = np.arange(tokens, dtype=np.int32) * 3
    cache = sentinels((4, 16, 1, latent + 64), dtype)
    arguments = (x, call["gamma"], key, cos, sin, slots, cache)
    assert lo.norm_rope_reshape(*arguments, rotary_coeff=2 * groups) is cache
    grouped = (each.reshape(tokens, groups, 64 // groups) for each in (key, cos, sin))
    rotated = exact_rope(*grouped, "halves").reshape(2, tokens, 64)
    rows = cache.reshape(64, -1)
    assert_rounded(rows[slots], np.concatenate([exact_norm(x[:, 0], call["gamma"]), rotated], -1))
    assert is_untouched(np.delete(rows, slots, 0))


def test_outputs_are_none_unless_asked_for_and_may_be_the_callers():
    call = paged_call()
    assert lo.kv_rmsnorm_rope_cache(**call) == (None, None)
    assert_written(call)
    c_kv = np.empty((8, 1, 1, 512), np.float16)
    k_rope, returned = lo.kv_rmsnorm_rope_cache(**call, is_output_kv=True, out=(None, c_kv))
    assert returned is c_kv
    assert np.array_equal(c_kv[:, 0], call["c_kv_cache"][0, :8])
    assert np.array_equal(k_rope[:, 0], call["k_cache"][0, :8])


def test_a_long_call_with_repeats_has_the_same_bits_on_any_number_of_threads(isa):
    call = paged_call(3000, BF16, pages=100)
    call["index"] = np.random.default_rng(0).integers(-1, 1600, 3000)
    results = []
    for threads in (1, 2, 5):
        lo.set_num_threads(threads)
        call["c_kv_cache"][:] = 0
        _, c_kv = lo.kv_rmsnorm_rope_cache(**call, is_output_kv=True)
        results.append(call["c_kv_cache"].reshape(1600, 512).copy())
    expected = np.zeros((1600, 512), BF16)
    for slot, row in zip(call["index"], c_kv[:, 0, 0], strict=True):
        if slot >= 0:
            expected[slot] = row
    assert all(np.array_equal(bits(result), bits(expected)) for result in results)


def test_offsets_beyond_32_bits_survive_the_binding(tmp_path):
    rows = np.memmap(tmp_path / "cache", BF16, "w+", shape=(58_255, 128, 1, 576))
    call = paged_call(2, BF16)
    lo.kv_rmsnorm_rope_cache(**call)
    slots = np.array([3_728_271, 7_456_541])
    far = {"index": slots, "c_kv_cache": rows[..., :512], "k_cache": rows[..., 512:]}
    lo.kv_rmsnorm_rope_cache(**call | far)
    near = np.concatenate([call["c_kv_cache"][0, :2], call["k_cache"][0, :2]], -1)
    assert np.array_equal(bits(rows[slots // 128, slots % 128]), bits(near))
    assert not bits(rows[:4]).any()
    (tmp_path / "cache").unlink()


def test_an_empty_batch_gives_empty_outputs():
    call = paged_call(0)
    k_rope, c_kv = lo.kv_rmsnorm_rope_cache(**call, is_output_kv=True)
    assert (k_rope.shape, c_kv.shape) == ((0, 1, 1, 64), (0, 1, 1, 512))
    assert is_untouched(call["c_kv_cache"])

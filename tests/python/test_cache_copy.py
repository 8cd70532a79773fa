"""Copies within one cache, against NumPy's and torch's own indexing."""

import numpy as np
import pytest
import torch

import latentops as lo
from support import bits

KINDS = [
    {"format": "bf16"},
    {"format": "fp16", "layout": "nz"},
    {"format": "fp8_ds_mla"},
    {"format": "fp8_ds_v4", "rope_dim": 0},
    {"format": "nvfp4", "rope_dim": 0},
    {"format": "mxfp8_planar", "rope_dim": 0},
]


def random_cache(pages=6, page_size=4, **kind):
    """Any bytes, NaNs too, must survive."""
    cache = lo.LatentCache.allocate(pages, page_size, **kind)
    for part in cache.tensors:
        raw = part.view(np.uint8)
        raw[...] = np.random.default_rng(0).integers(256, size=raw.shape)
    return cache


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind["format"])
def test_pages_may_swap_shift_and_repeat(backend, kind):
    cache, sources, targets = random_cache(**kind), [0, 1, 2, 3, 0], [1, 0, 3, 4, 2]
    expected = [part.view(np.uint8)[[1, 0, 0, 2, 3, 5]] for part in cache.tensors]
    cache.copy_pages(sources, np.array(targets, np.int32))
    cache.copy_pages([], [])
    for part, pages in zip(cache.tensors, expected, strict=True):
        np.testing.assert_array_equal(part.view(np.uint8), pages)


def test_a_long_shift_is_right_on_several_threads():
    cache, threads = random_cache(64, 64), lo.get_num_threads()
    rows, slots = cache.tensors[0].reshape(4096, -1), np.arange(4096)
    expected = np.roll(bits(rows), 1, axis=0)
    lo.set_num_threads(3)
    try:
        lo.cache_copy(cache, slots, lo.LatentCache.from_rows(cache.tensors[0]), np.roll(slots, -1))
    finally:
        lo.set_num_threads(threads)
    np.testing.assert_array_equal(bits(rows), expected)


def test_rows_are_reordered_in_place(backend):
    rows = np.arange(12, dtype=np.float32).reshape(1, 2, 6)
    cache = lo.LatentCache.from_rows(rows, 2)
    lo.cache_copy(cache, np.array([0, 1]), cache, np.array([1, 0]), reorder="pairs_to_halves")
    assert rows.tolist() == [[[6, 7, 8, 10, 9, 11], [0, 1, 2, 4, 3, 5]]]


def test_a_compiled_function_copies_within_a_cache():
    rows = torch.arange(48.0).reshape(3, 2, 8)
    cache, expected = lo.LatentCache.from_rows(rows, 4), rows.view(6, 8)[[1, 0, 2, 3, 4, 5]]
    swap = torch.compile(
        lambda slots: lo.cache_copy(cache, slots, cache, slots.flip(0)),
        backend="aot_eager",
        fullgraph=True,
    )
    swap(torch.arange(2))
    assert torch.equal(rows.view(6, 8), expected)
    cache.copy_pages(torch.tensor([0]), [2])
    assert torch.equal(rows[2], expected[:2])


@pytest.mark.parametrize(
    ("sources", "targets", "error", "message"),
    [
        ([0, 6], [1, 2], IndexError, "source_pages: .* 6 pages, got 6 at position 1"),
        ([0, 1], [2, -1], IndexError, "target_pages: .* got -1 at position 1"),
        ([0, 1], [2, 2], ValueError, "target_pages: expected each page once, got page 2 2 times"),
        ([0, 1], [2], ValueError, "target_pages: expected 2 pages"),
        ([0.0], [2], TypeError, "source_pages: expected integers"),
        (0, 1, ValueError, "source_pages: expected a list"),
    ],
)
def test_bad_pages_are_refused_and_nothing_is_copied(sources, targets, error, message):
    cache = random_cache()
    with pytest.raises(error, match=rf"\[copy_pages\] {message}"):
        cache.copy_pages(sources, targets)
    np.testing.assert_array_equal(bits(cache.tensors[0]), bits(random_cache().tensors[0]))


def test_different_views_may_still_not_overlap():
    (rows,), slot = random_cache().tensors, np.array([0])
    source, target = lo.LatentCache.from_rows(rows[:4]), lo.LatentCache.from_rows(rows[2:])
    with pytest.raises(ValueError, match="target_latent: expected no byte shared with source_lat"):
        lo.cache_copy(source, slot, target, slot)

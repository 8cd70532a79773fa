"""A saved or copied PagedCache holds its own tokens and nothing else, and works as before."""

import copy
import io
import pickle

import pytest
import torch

from models import CACHE, assert_close, left_padded, stock_and_patched, tokens

pytestmark = pytest.mark.usefixtures("seeded_inference")


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def loaded(contents):
    return torch.load(io.BytesIO(contents), weights_only=False)


COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda cache: pickle.loads(pickle.dumps(cache)),
    "torch.save": lambda cache: loaded(saved(cache)),
    "torch.save, old format": lambda c: loaded(saved(c, _use_new_zipfile_serialization=False)),
}


@pytest.fixture(scope="module", params=["youtu", "glm_moe_dsa"])
def models(request):
    return stock_and_patched(request.param)


@pytest.fixture
def nan_in_new_memory():
    """In this mode torch.empty gives NaN."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def rows_in(cache):
    """Every row of every buffer, to the end of its storage, that is not all zeros."""
    rows = set()
    for buffer in cache.pages.buffers.values():
        whole = buffer.new_empty(0).set_(buffer.untyped_storage()).view(-1, buffer.shape[-1])
        rows |= {row.numpy().tobytes() for row in whole if row.any()}
    return rows


def rows_of_tokens(cache):
    slots = cache.pages.flat_slots()
    rows = [buffer.flatten(0, 1)[slots[slots >= 0]] for buffer in cache.pages.buffers.values()]
    return {row.numpy().tobytes() for each in rows for row in each}


def crop(model, cache):
    cache.crop(-6)


def drop_a_sequence(model, cache):
    cache.batch_select_indices(torch.tensor([1, 1]))


def reset(model, cache):
    cache.reset()


def start_again(model, cache):
    cache.crop(-11)
    model(tokens(1, 3, seed=5), **{CACHE: cache})


def hide_tokens(model, cache):
    mask = (torch.arange(12) % 3 > 0).long().expand(2, -1)
    model(tokens(2, 1), attention_mask=mask, **{CACHE: cache})


@pytest.mark.parametrize("lose", [crop, drop_a_sequence, reset, start_again, hide_tokens])
def test_no_file_or_copy_holds_tokens_that_are_gone(models, lose, nan_in_new_memory):
    model = models[1]
    cache = model(tokens(2, 11))[CACHE]
    before = rows_of_tokens(cache)
    lose(model, cache)
    kept = rows_of_tokens(cache)
    assert (gone := before - kept)
    for contents in (pickle.dumps(cache), saved(cache), saved(cache.layers[0])):
        assert all(row in contents for row in kept)
        assert not any(row in contents for row in gone)
    for copier in COPIERS.values():
        assert rows_in(copier(cache)) == kept


def test_a_new_cache_holds_only_what_was_written(models, nan_in_new_memory):
    cache = models[1](**left_padded(3, 9))[CACHE]
    assert rows_in(cache) == rows_of_tokens(cache)


def test_beams_share_their_pages_in_a_file_too(models):
    cache = models[1](tokens(1, 40))[CACHE]
    cache.batch_repeat_interleave(8)
    assert cache.nbytes < len(saved(cache)) < cache.nbytes + 10_000
    assert loaded(saved(cache)).nbytes == cache.nbytes


@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
def test_a_copy_from_inference_mode_serves_beams_outside_it(models, copier):
    stock, patched = models
    prompt, more = tokens(1, 10), tokens(2, 1, seed=3)
    with torch.inference_mode():
        cache = patched(prompt)[CACHE]
        cache.crop(-3)  # This leaves a page partly full, for the beams to copy.
        copied = copier(cache)
    expected = stock(torch.cat([prompt[:, :7].expand(2, -1), more], dim=1)).logits[:, 7:]
    for each in (copied, cache):
        each.batch_repeat_interleave(2)
        assert_close(patched(more, **{CACHE: each}).logits, expected)


@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
def test_a_copy_from_inference_mode_may_have_tokens_hidden(models, copier):
    stock, patched = models
    ids, mask = tokens(1, 7), torch.tensor([[1, 1, 0, 1, 1, 1, 1]])
    with torch.inference_mode():
        cache = copier(patched(ids[:, :6])[CACHE])
    got, expected = (
        model(ids[:, 6:], attention_mask=mask, **{CACHE: each}).logits
        for model, each in ((patched, cache), (stock, stock(ids[:, :6])[CACHE]))
    )
    assert_close(got, expected)

"""What users do with the cache of a patched model."""

import copy
import pickle
import weakref

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from latentops.transformers import PagedCache, patch
from models import (
    CACHE,
    FAMILIES,
    assert_close,
    assert_same_generation,
    generate,
    left_padded,
    logits_in_chunks,
    small_model,
    stock_and_patched,
    tokens,
)

# Those that drop rows, pool them, or keep a state that cannot be cut.
FORGETFUL = [
    name for name in ("deepseek_v4", "dots3_note", "glm5_next", "kimi_linear") if name in FAMILIES
]
WITH_TRACKS = [name for name in FORGETFUL if name != "kimi_linear"]
HYBRID = [name for name in FORGETFUL if name in ("glm5_next", "kimi_linear")]

dense_and_sparse = pytest.mark.parametrize("family", ["deepseek_v3", "glm_moe_dsa"])
every_kind_of_cache = pytest.mark.parametrize("family", ["deepseek_v3", "glm_moe_dsa", *FORGETFUL])
forgetful = pytest.mark.parametrize("family", FORGETFUL)


@dense_and_sparse
def test_generation_continues_from_a_returned_cache(family):
    def two_turns(model):
        prompt = left_padded(9, 4)
        first = generate(model, **prompt)
        ids = torch.cat([first.sequences, tokens(2, 6, seed=5)], dim=1)
        mask = torch.cat([prompt["attention_mask"], torch.ones(2, 16, dtype=torch.long)], dim=1)
        mask[1, 14:19] = 0  # as if that sequence had ended early, and been padded
        return generate(model, input_ids=ids, attention_mask=mask, **{CACHE: first[CACHE]})

    stock, patched = stock_and_patched(family, index_topk=64)
    assert_same_generation(two_turns(patched), two_turns(stock))


@every_kind_of_cache
@pytest.mark.parametrize("make", [transformers.DynamicCache, PagedCache])
def test_the_callers_cache_fills_and_may_be_copied(family, make):
    stock, patched = stock_and_patched(family)
    ids, cache = tokens(1, 15), make(config=patched.config)
    with torch.inference_mode():
        patched(ids[:, :10], **{CACHE: cache})
    assert cache.get_seq_length() == 10
    expected = generate(stock, input_ids=ids)
    for each in (copy.deepcopy(cache), cache):
        assert_same_generation(generate(patched, input_ids=ids, **{CACHE: each}), expected)
    assert cache.is_initialized
    cache.reset()
    assert_close(patched(tokens(3, 4), **{CACHE: cache}).logits, stock(tokens(3, 4)).logits)


@pytest.mark.parametrize(
    "family", [name for name in FAMILIES if "index_topk" not in FAMILIES[name]]
)
def test_a_dense_model_continues_from_its_stock_cache(family):
    stock, patched = stock_and_patched(family)
    prompt = left_padded(12, 7)
    first = generate(stock, **prompt, max_new_tokens=1)
    mask = torch.nn.functional.pad(prompt["attention_mask"], (0, 1), value=1)
    options = {"input_ids": first.sequences, "attention_mask": mask, CACHE: first[CACHE]}
    expected = generate(stock, **copy.deepcopy(options))
    assert_same_generation(generate(patched, **options), expected)


@dense_and_sparse
@torch.no_grad()
def test_a_cache_may_be_repeated_selected_and_cropped(family):
    stock, patched = stock_and_patched(family)
    ids, more = tokens(2, 14), tokens(3, 6, seed=3)
    with torch.inference_mode():
        cache = patched(ids)[CACHE]
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 1]))
    cache.crop(-3)
    expected = stock(torch.cat([ids[[1, 0, 0], :11], more], dim=1)).logits[:, 11:]
    assert_close(patched(more, **{CACHE: cache}).logits, expected)


def test_a_positive_crop_is_the_length_to_keep():
    cache = logits_in_chunks(stock_and_patched("youtu")[1], tokens(2, 9), [9])[1]
    for count, left in ((20, 9), (4, 4)):
        cache.crop(count)
        assert cache.get_seq_length() == left


@pytest.mark.parametrize("count", [0, -3, -9, -20, torch.tensor(-2)])
def test_crop_removes_what_the_stock_cache_does(count):
    def cropped(model):
        cache = logits_in_chunks(model, tokens(2, 9), [9])[1]
        cache.crop(count)
        cache.batch_repeat_interleave(2)
        return cache.get_seq_length(), cache.is_initialized, cache.layers[0].keys.shape

    stock, patched = stock_and_patched("youtu")
    assert cropped(patched) == cropped(stock)


@torch.no_grad()
def test_reset_frees_the_memory_and_keeps_the_layers():
    stock, patched = stock_and_patched()
    cache = patched(tokens(2, 9))[CACHE]
    layers, memory = list(cache.layers), weakref.ref(cache.pages.buffers[0])
    cache.reset()
    assert memory() is None
    assert (len(cache), cache.get_seq_length(), cache.nbytes, cache.batch_size) == (2, 0, 0, -1)
    assert not cache.is_initialized
    assert [(layer.keys, layer.values) for layer in layers] == [(None, None)] * 2
    cache.early_initialization(1, 1, 128, torch.float32, "cpu")
    patched(tokens(1, 4), **{CACHE: cache})
    assert all(ours is held for ours, held in zip(cache.layers, layers, strict=True))
    assert_close(layers[1].keys, stock(tokens(1, 4))[CACHE].layers[1].keys)
    cache.reset()
    other = patch(small_model("youtu", kv_lora_rank=64))
    assert other(tokens(3, 2), **{CACHE: cache})[CACHE].layers[0].keys.shape == (3, 1, 2, 64)


def test_a_caches_layers_read_as_the_stock_ones():
    stock, patched = stock_and_patched()
    got, expected = (logits_in_chunks(model, tokens(2, 9), [8, 1])[1] for model in (patched, stock))
    for ours, theirs in zip(got.layers, expected.layers, strict=True):
        assert_close(ours.keys, theirs.keys)
        assert_close(ours.values, theirs.values)


def test_beams_share_their_prompts_pages():
    model = patch(small_model(), page_size=4)
    cache = generate(model, input_ids=tokens(1, 100), num_beams=4, max_new_tokens=9)[CACHE]
    assert cache.nbytes <= (100 + 4 * 8) * 2 * 144 * 4


@every_kind_of_cache
def test_assisted_decoding_gives_the_greedy_tokens(family):
    stock, patched = stock_and_patched(family)
    ids = tokens(1, 6).repeat(1, 2)
    expected = generate(stock, input_ids=ids, max_new_tokens=20).sequences.tolist()
    assistant = patch(small_model("youtu", seed=7))
    assistant.generation_config.assistant_confidence_threshold = 0
    for options in ({"assistant_model": assistant}, {"prompt_lookup_num_tokens": 3}):
        got = generate(patched, input_ids=ids, max_new_tokens=20, **options)
        assert got.sequences.tolist() == expected


@forgetful
def test_a_second_turn_continues_from_the_first(family):
    def two_turns(model):
        prompt = left_padded(9, 4)
        first = generate(model, **prompt)
        ids = torch.cat([first.sequences, tokens(2, 16, seed=5)], dim=1)
        mask = torch.nn.functional.pad(prompt["attention_mask"], (0, 26), value=1)
        mask[1, 19:22] = 0  # Its second turn is shorter, so its windows have a gap.
        mask[0, 31:33] = 0
        return generate(model, input_ids=ids, attention_mask=mask, **{CACHE: first[CACHE]})

    stock, patched = stock_and_patched(family)
    assert_same_generation(two_turns(patched), two_turns(stock))


@forgetful
@torch.no_grad()
def test_any_calls_crops_and_copies_give_the_logits_of_one_call(family):
    stock, _ = stock_and_patched(family)
    models = {size: patch(copy.deepcopy(stock), page_size=size) for size in (1, 4, 64)}
    step = st.tuples(st.sampled_from([1, 1, 2, 5, 23]), st.integers(0, 5), st.integers(0, 4))

    @settings(max_examples=8)
    @given(st.sampled_from(list(models)), st.lists(step, min_size=3, max_size=6))
    def check(page_size, steps):
        cache, ids = PagedCache(), tokens(2, 0)
        cache.activate_past_recording(recurrent_states_to_keep=5)
        for number, (count, cropped, action) in enumerate(steps):
            new = tokens(len(ids), count, seed=number)
            ids = torch.cat([ids, new], dim=1)
            got = models[page_size](new, **{CACHE: cache}).logits
            assert_close(got, stock(ids, use_cache=False).logits[:, -count:])
            cropped = min(cropped, count - 1)
            cache.crop(-cropped)
            ids = ids[:, : ids.shape[1] - cropped]
            if action == 0:
                cache.reorder_cache(order := torch.tensor([1, 1, 0]))
                ids = ids[order]
            elif action < 3:
                cache = copy.deepcopy(cache) if action == 1 else pickle.loads(pickle.dumps(cache))

    check()


@forgetful
@torch.no_grad()
def test_a_crop_past_what_was_kept_is_refused_and_changes_nothing(family):
    stock, patched = stock_and_patched(family)
    ids = tokens(1, 41)
    cache = patched(ids[:, :40])[CACHE]
    with pytest.raises(ValueError, match=r"tokens_to_remove: .* Call activate_past_recording"):
        cache.crop(-17)
    assert_close(patched(ids[:, 40:], **{CACHE: cache}).logits, stock(ids).logits[:, 40:])


@pytest.mark.parametrize("family", [name for name in WITH_TRACKS if name != "glm5_next"])
@torch.no_grad()
def test_a_window_frees_the_pages_behind_it(family):
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention"] * 2}
    model = patch(small_model(family, **layers), page_size=4)
    cache = model(tokens(1, 400))[CACHE]
    (window,) = cache.pages.tracks.values()
    page_bytes = sum(rows[0].nbytes for rows in window.buffers.values())
    for _ in range(30):  # Five rows lie in two pages at most.
        assert 0 < cache.nbytes <= 2 * page_bytes
        assert window.capacity <= 8
        model(tokens(1, 1), **{CACHE: cache})


@pytest.mark.parametrize("family", WITH_TRACKS)
@torch.no_grad()
def test_hiding_tokens_that_are_pooled_or_slid_past_is_refused(family):
    stock, patched = stock_and_patched(family)
    ids, mask = tokens(1, 21), torch.ones(1, 21)
    cache = patched(ids[:, :20])[CACHE]
    mask[0, 7] = 0
    with pytest.raises(
        ValueError, match="attention_mask: expected 1 for the tokens that an earlier"
    ):
        patched(ids[:, 20:], attention_mask=mask, **{CACHE: cache})
    assert_close(patched(ids[:, 20:], **{CACHE: cache}).logits, stock(ids).logits[:, 20:])


def interrupt(*_):
    raise KeyboardInterrupt


@forgetful
@torch.no_grad()
def test_a_failed_call_is_undone_or_else_noticed(family):
    stock, patched = stock_and_patched(family)
    ids = tokens(1, 60)
    cache = patched(ids[:, :19])[CACHE]
    with pytest.raises(IndexError):
        patched(torch.full((1, 30), 1000), **{CACHE: cache})
    assert_close(patched(ids[:, 19:21], **{CACHE: cache}).logits, stock(ids).logits[:, 19:21])
    last_norm = patched.get_decoder().norm
    with last_norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        patched(tokens(1, 30, seed=9), **{CACHE: cache})
    if family in HYBRID:
        with pytest.raises(ValueError, match="linear layers have taken the tokens of a call that"):
            patched(ids[:, 21:], **{CACHE: cache})
        cache.reset()
        patched(ids[:, :21], **{CACHE: cache})
    assert_close(patched(ids[:, 21:], **{CACHE: cache}).logits, stock(ids).logits[:, 21:])


@pytest.mark.parametrize("family", [name for name in WITH_TRACKS if name not in HYBRID])
@torch.no_grad()
def test_the_padding_after_a_sequence_that_ended_early_may_be_hidden(family):
    stock, patched = stock_and_patched(family)
    ids, mask, cache = tokens(2, 50), torch.ones(2, 50), PagedCache()
    if family == "deepseek_v4":
        cache.activate_past_recording()
    patched(ids[:, :40], **{CACHE: cache})
    mask[0, 23:40] = mask[1, 38:40] = 0
    got = patched(ids[:, 40:], attention_mask=mask, **{CACHE: cache}).logits
    assert_close(got, stock(ids, attention_mask=mask).logits[:, 40:])


@pytest.mark.parametrize("family", HYBRID)
@torch.no_grad()
def test_linear_layers_go_back_only_to_the_states_that_they_saved(family):
    stock, patched = stock_and_patched(family)
    ids, cache = tokens(1, 20), PagedCache()
    cache.activate_past_recording(recurrent_states_to_keep=2)
    patched(ids[:, :10], **{CACHE: cache})
    patched(ids[:, 10:13], **{CACHE: cache})
    with pytest.raises(ValueError, match="expected a crop within the recorded past"):
        cache.crop(-6)
    cache.crop(-5)
    assert_close(patched(ids[:, 8:], **{CACHE: cache}).logits, stock(ids).logits[:, 8:])


@pytest.mark.parametrize("family", WITH_TRACKS)
@torch.no_grad()
def test_recording_can_be_ended(family):
    model, recording, plain = patch(small_model(family), page_size=4), PagedCache(), PagedCache()
    recording.activate_past_recording()
    for cache in (recording, plain):
        model(tokens(1, 100), **{CACHE: cache})
    assert recording.is_recording_past(1)
    assert recording.nbytes > plain.nbytes
    for layer in recording.layers:
        layer.record_past = False
    for cache in (recording, plain):
        model(tokens(1, 1), **{CACHE: cache})
    assert recording.nbytes == plain.nbytes

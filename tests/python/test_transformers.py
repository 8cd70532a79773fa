"""A patched model gives what the stock one gives."""

import copy
import gc
import importlib
import io
import weakref
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import latentops as lo
from latentops._models import plan
from latentops.transformers import PagedCache, patch, unpatch
from latentops.transformers._families import family_of
from latentops.transformers._trial import try_on_twin
from models import (
    CACHE,
    FAMILIES,
    HAS_NEWER_FAMILIES,
    YARN,
    assert_close,
    assert_same_generation,
    config_of,
    error_of,
    generate,
    left_padded,
    logits_in_chunks,
    small_model,
    stock_and_patched,
    tokens,
)
from torch_support import misalign

every_family = pytest.mark.parametrize("family", FAMILIES)
dense_and_sparse = pytest.mark.parametrize("family", ["deepseek_v3", "glm_moe_dsa"])


@pytest.fixture
def calls(monkeypatch):
    """The names of the attention operators called, in order."""
    names = []

    def spy(name, operator, *args, **kwargs):
        names.append(name)
        return operator(*args, **kwargs)

    for name in ("attention", "mla_attention", "sparse_mla_attention", "lightning_indexer"):
        monkeypatch.setattr(lo, name, partial(spy, name, getattr(lo, name)))
    return names


@every_family
@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}],
    ids=["greedy", "sampling", "beams"],
)
def test_a_left_padded_batch_generates_the_same(family, options):
    stock, patched = stock_and_patched(family)
    options = options | left_padded(13, 1, 22)
    assert_same_generation(generate(patched, **options), generate(stock, **options))


@dense_and_sparse
def test_weights_may_start_at_any_byte(family):
    stock, patched = stock_and_patched(family)
    assert_close(misalign(patched)(tokens(2, 9)).logits, stock(tokens(2, 9)).logits)


@every_family
def test_plain_calls_give_the_same_logits(family):
    stock, patched = stock_and_patched(family)
    ids = tokens(2, 150)
    expected = stock(ids).logits
    assert_close(logits_in_chunks(patched, ids, [5, 1, 100, 3, 1, 40])[0], expected)
    assert_close(patched(ids).logits, expected)
    uncached = patched(ids, use_cache=False)
    assert_close(uncached.logits, expected)
    assert uncached.get(CACHE) is None


@every_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_is_as_near_to_fp32_as_the_stock_one(family, dtype):
    stock, patched = stock_and_patched(family, dtype=dtype)
    ids, sizes = tokens(4, 24), [16, 1, 1, 1, 5]
    exact = copy.deepcopy(stock).float()(ids).logits

    def typical_error(model):  # A median, as rounding may change what an indexer selects.
        logits = logits_in_chunks(model, ids, sizes)[0]
        assert logits.dtype == dtype
        return ((logits - exact).norm(dim=-1) / exact.norm(dim=-1)).median()

    assert typical_error(patched) < 1.25 * typical_error(stock)


NEWER_CONFIGURATIONS = [
    ("axk1", {"rope_interleave": False}),
    ("bailing_hybrid", {"q_lora_rank": None}),
    ("deepseek_v4", {"rope_parameters": YARN}),
    ("deepseek_v4", {"rope_parameters": YARN | {"attention_factor": 1.3}, "sliding_window": 2}),
    ("deepseek_v4", {"layer_types": ["sliding_attention"] * 4, "use_cache": False}),
    ("dots3_note", {"layer_types": ["full_attention", "sliding_attention", "indexed_attention"]}),
    ("glm5_next", {"index_kpool": 1, "index_kpool_always_select_tail": False}),
    ("kimi_linear", {"q_lora_rank": 48, "use_cache": False}),
    ("mistral_large4", {"use_cache": False}),
]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v2", {"q_lora_rank": 48, "attention_bias": True}),
        ("deepseek_v3", {"rope_interleave": False, "q_lora_rank": None}),
        ("deepseek_v3", {"attn_implementation": "eager"}),
        ("glm4_moe_lite", {"rope_interleave": False, "kv_lora_rank": 40}),
        ("minicpm3", {"qk_nope_head_dim": 0}),
        ("mistral4", {"rope_interleave": False}),
        ("youtu", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
        ("youtu", {"rope_interleave": False, "use_cache": False}),
        *(NEWER_CONFIGURATIONS if HAS_NEWER_FAMILIES else ()),
    ],
)
def test_a_family_in_another_configuration(family, changes):
    stock, patched = stock_and_patched(family, **changes)
    options = {"input_ids": tokens(2, 9)}
    assert_same_generation(generate(patched, **options), generate(stock, **options))


@torch.no_grad()
def rescaled(model, factors):
    """Make the latents smaller by `factors`, and kv_b_proj larger. The function stays the same."""
    for layer in model.model.layers:
        layer.self_attn.kv_b_proj.weight *= factors
        layer.self_attn.kv_a_layernorm.weight /= factors
        layer.self_attn.q_b_proj.weight *= 4
    return model


FACTORS = {
    "small latents": 2.0**13,
    "large latents": 2.0**-13,
    "some of each": torch.tensor([2.0**14, 1, 2.0**-13, 1]).repeat(32),
}


@dense_and_sparse
@pytest.mark.parametrize("factors", FACTORS.values(), ids=FACTORS)
@pytest.mark.parametrize(
    ("dtype", "format"), [(torch.float16, None), (torch.float32, "fp16")], ids=["fp16", "autocast"]
)
def test_fp16_decodes_as_stock_wherever_the_scale_lies(family, factors, dtype, format):
    stock = rescaled(small_model(family), factors).half().to(dtype)
    patched = patch(copy.deepcopy(stock), format)
    ids, sizes = tokens(48, 16), [12, 1, 1, 2]
    exact = copy.deepcopy(stock).float()(ids).logits[:, 12:].detach()

    def errors(model):
        with torch.autocast("cpu", torch.float16, enabled=format is not None):
            logits = logits_in_chunks(model, ids, sizes)[0][:, 12:]
        assert logits.isfinite().all()
        return (logits - exact).norm(dim=-1) / exact.norm(dim=-1)

    # Medians, as rounding may change what an indexer selects.
    assert errors(patched).median() < 1.25 * errors(stock).median()


@pytest.mark.parametrize("autocast", [False, True])
def test_fp16_queries_do_not_overflow_over_an_8_bit_cache(autocast):
    def logits(factor):
        model = rescaled(small_model(), factor)
        model = patch(model if autocast else model.half(), "int8_tiled")
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            return logits_in_chunks(model, tokens(2, 14), [12, 1, 1])[0][:, 12:]

    exact = rescaled(small_model(), 1)(tokens(2, 14)).logits[:, 12:].detach()
    assert error_of(logits(2.0**15), exact) < 1.25 * error_of(logits(1), exact)


@torch.no_grad()
def test_fp16_queries_do_not_overflow_through_the_key_projection_alone():
    stock = small_model("youtu", num_hidden_layers=1)
    attention = stock.model.layers[0].self_attn
    attention.kv_a_layernorm.weight /= 2**15
    attention.kv_b_proj.weight.unflatten(0, (4, -1))[:, :24] *= 2**16
    attention.q_b_proj.weight *= 4
    stock, ids = stock.half(), tokens(2, 9)
    got = logits_in_chunks(patch(copy.deepcopy(stock)), ids, [8, 1])[0]
    assert error_of(got, stock(ids).logits) < 0.004


@torch.no_grad()
def test_the_mean_of_many_small_latents_does_not_underflow():
    stock = rescaled(small_model("youtu", num_hidden_layers=1), 2.0**14)
    attention = stock.model.layers[0].self_attn
    attention.q_b_proj.weight.zero_()  # Each token then attends to all others alike.
    stock, ids = stock.half(), tokens(1, 400)

    def attended(model):
        seen = []
        projection = model.model.layers[0].self_attn.o_proj
        with projection.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            logits_in_chunks(model, ids, [399, 1])
        return seen[-1]

    exact = attended(copy.deepcopy(stock).float())
    got = attended(patch(copy.deepcopy(stock)))
    assert error_of(got, exact) < 1.25 * error_of(attended(stock), exact)


@torch.no_grad()
def test_an_ordinary_fp16_model_reads_its_cache_where_it_lies():
    model = patch(small_model(dtype=torch.float16))
    cache = model(tokens(1, 9))[CACHE]
    with lo.profile() as profile:
        model(tokens(1, 1), **{CACHE: cache})
    reads = [
        call.tensors["cache_latent"][0] for call in profile.calls if call.op == "mla_attention"
    ]
    assert reads == ["fp16", "fp16"]


def as_stored(latent, format):
    """Round latents of one tile as docs/latent-cache.md defines."""
    largest = latent.abs().amax(-1, keepdim=True)
    if format == "int8_tiled":
        return (latent * 127 / largest).round() * largest / 127
    if format == "fp8_ds_mla":
        scale = (largest / 448).log2().ceil().exp2()
        return (latent / scale).to(torch.float8_e4m3fn).float() * scale
    return latent.to({"fp16": torch.float16, "bf16": torch.bfloat16}[format]).float()


@dense_and_sparse
@pytest.mark.parametrize(
    ("format", "row_bytes"),
    [("fp16", 288), ("bf16", 288), ("int8_tiled", 164), ("fp8_ds_mla", 164)],
)
@torch.no_grad()
def test_a_narrower_cache_costs_only_its_rounding(family, format, row_bytes):
    # Every token is selected, so that rounding cannot change the choice.
    stock, patched = stock_and_patched(family, options={"cache_format": format}, index_topk=64)
    ids = tokens(1, 24)
    exact = stock(ids).logits
    for layer in stock.model.layers:
        layer.self_attn.kv_a_layernorm.register_forward_hook(lambda *x: as_stored(x[-1], format))
    logits, cache = logits_in_chunks(patched, ids, [20, 1, 3])
    assert 0.5 < error_of(logits, exact) / error_of(stock(ids).logits, exact) < 1.5
    index_bytes = 2 * 32 * 4 * (family == "glm_moe_dsa")
    assert cache.nbytes == 24 * (len(cache) * row_bytes + index_bytes)


@pytest.fixture(scope="module")
def youtu():
    return stock_and_patched("youtu")


@given(
    sizes=st.lists(st.sampled_from([1, 2, 7, 60]), min_size=1, max_size=4),
    seed=st.integers(0, 99),
    density=st.sampled_from([0.5, 0.97, 1]),
    scratch=st.sampled_from([1, 2000, 10_000]),
)
def test_any_mask_and_chunks_in_any_scratch(youtu, monkeypatch, sizes, seed, density, scratch):
    monkeypatch.setattr(plan, "SCRATCH_VALUES", scratch)
    stock, patched = youtu
    ids = tokens(3, sum(sizes), seed)
    mask = torch.rand(ids.shape, generator=torch.Generator().manual_seed(seed)) < density
    expected = stock(ids, attention_mask=mask).logits
    assert_close(logits_in_chunks(patched, ids, sizes, mask)[0], expected)


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_sparse_prefill_in_pieces_with_gaps(family, monkeypatch):
    stock, patched = stock_and_patched(family)
    monkeypatch.setattr(plan, "SCRATCH_VALUES", 1600)
    ids = tokens(2, 40)
    mask = ids % 5 != 0
    expected = stock(ids, attention_mask=mask).logits
    assert_close(logits_in_chunks(patched, ids, [30, 10], mask)[0][mask], expected[mask])


def test_prefill_expands_and_decode_absorbs(calls):
    model = patch(small_model(num_hidden_layers=1))
    calls.clear()
    logits_in_chunks(model, tokens(1, 306), [100, 1, 5, 200])
    assert calls == ["attention", "mla_attention", "mla_attention", "attention"]


def test_a_sparse_model_selects_only_past_its_top_k(calls):
    model = patch(small_model("deepseek_v32", num_hidden_layers=1))
    calls.clear()
    logits_in_chunks(model, tokens(1, 9), [7, 1, 1])
    assert calls == ["attention", "mla_attention", "lightning_indexer", "sparse_mla_attention"]


@dense_and_sparse
def test_prefill_makes_no_tensor_of_tokens_by_tokens(family):
    model, length = patch(small_model(family)), 2048
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
        model(**left_padded(length, 5), logits_to_keep=1)
    assert (
        max(event.self_cpu_memory_usage for event in profile.events()) <= 2 * length * 4 * 128 * 4
    )


@pytest.mark.parametrize("name", ["transformers", "distributed"])
def test_the_submodule_loads_itself(name, monkeypatch):
    module = importlib.import_module(f"latentops.{name}")
    monkeypatch.delattr(lo, name)
    assert getattr(lo, name) is module


def test_embeddings_chunked_prefill_and_hidden_states():
    stock, patched = stock_and_patched()
    ids = tokens(2, 11)
    for options in (
        {"inputs_embeds": stock.get_input_embeddings()(ids).detach()},
        {"input_ids": ids, "prefill_chunk_size": 4},
    ):
        assert_same_generation(generate(patched, **options), generate(stock, **options))
    got, expected = (
        model.model(ids, None, output_hidden_states=True) for model in (patched, stock)
    )
    assert_close(got.hidden_states, expected.hidden_states)


@dense_and_sparse
def test_autocast_and_a_later_change_of_type(family):
    stock, patched = stock_and_patched(family, index_topk=64)
    ids = tokens(1, 12)
    exact = stock(ids).logits.detach()
    with torch.autocast("cpu", torch.bfloat16):
        assert error_of(logits_in_chunks(patched, ids, [11, 1])[0], exact) < 0.03
    assert error_of(logits_in_chunks(patched.half(), ids, [11, 1])[0], exact) < 0.004


def test_a_compiled_model_generates_the_same():
    stock, patched = stock_and_patched("youtu")
    patched.forward = torch.compile(patched.forward, backend="eager")
    options = {"input_ids": tokens(1, 7), "max_new_tokens": 4}
    assert_same_generation(generate(patched, **options), generate(stock, **options))


def test_weights_loaded_after_patching_are_used():
    patched, other = patch(small_model()), small_model(seed=4)
    logits_in_chunks(patched, tokens(1, 6), [5, 1])
    patched.load_state_dict(other.state_dict())
    assert_close(logits_in_chunks(patched, tokens(1, 6), [5, 1])[0], other(tokens(1, 6)).logits)


@every_family
def test_a_patched_model_saves_as_the_stock_one(family, tmp_path):
    stock, patched = stock_and_patched(family)
    assert list(patched.state_dict()) == list(stock.state_dict())
    stock.save_pretrained(tmp_path / "stock")
    patched.save_pretrained(tmp_path / "patched")
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "patched" / file.name).read_bytes() == file.read_bytes()


def test_a_copy_of_a_patched_model_stands_alone():
    stock, patched = stock_and_patched()
    torch.save(patched, file := io.BytesIO())
    copies = copy.deepcopy(patched), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with torch.no_grad():
        unpatch(patched).model.norm.weight.zero_()
    for each in copies:
        out = each(tokens(1, 5))
        assert isinstance(out[CACHE], PagedCache)
        assert_close(out.logits, stock(tokens(1, 5)).logits)


def test_a_deleted_model_or_cache_is_freed_at_once():
    model = patch(small_model())
    with torch.no_grad():
        cache = model(tokens(1, 5))[CACHE]
    held = [weakref.ref(each) for each in (model.model.norm.weight, cache.pages.buffers[0])]
    gc.disable()
    try:
        del model, cache
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()


@every_family
def test_the_twin_of_a_published_configuration_passes(family):
    config = config_of(family).get_text_config()
    if family == "deepseek_v2":
        config.num_experts_per_tok = 6  # It has no default.
    with torch.device("meta"):
        decoder = type(small_model(family).get_decoder())(config)
    for is_packed in (False, True):
        try_on_twin(decoder, family_of(decoder), is_packed)
    assert decoder.config.hidden_size >= 2048


@every_family
def test_unpatch_restores_the_model(family):
    stock = small_model(family, attn_implementation="eager")
    model, ids = copy.deepcopy(stock), tokens(1, 6)
    weights, state = list(model.parameters()), torch.get_rng_state()
    patch(patch(model), "int8_tiled")(ids, output_hidden_states=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert unpatch(unpatch(model)) is model
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))
    assert all(a is b for a, b in zip(model.parameters(), weights, strict=True))
    got, expected = (each(ids, output_attentions=True) for each in (model, stock))
    assert torch.equal(got.logits, expected.logits)
    assert len(got.attentions) == len(expected.attentions)

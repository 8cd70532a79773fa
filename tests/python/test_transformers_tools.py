"""Patched models with PEFT, torchao and continuous batching, and our attention for other models."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

from checkpoints import model_of, write_gguf
from latentops.transformers import load, patch
from models import (
    assert_close,
    assert_same_generation,
    generate,
    left_padded,
    logits_in_chunks,
    small_model,
    tokens,
)
from test_load_safetensors import other_model
from test_packed_models import operators_of

pytestmark = pytest.mark.usefixtures("seeded_inference")
PROJECTIONS = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "up_proj"]


def with_lora(model, **options):
    torch.manual_seed(3)
    pattern = r".*(" + "|".join(PROJECTIONS) + ")"
    config = peft.LoraConfig(target_modules=pattern, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


def assert_same_steps(model, stock):
    ids = tokens(2, 150)
    assert_close(logits_in_chunks(model, ids, [147, 2, 1])[0], stock(ids).logits)


@pytest.mark.parametrize("way", ["patched first", "patched last", "packed", "loaded", "DoRA"])
def test_lora_on_every_projection(tmp_path, way):
    base = model_of("V3", first_k_dense_replace=3)
    path = write_gguf(tmp_path / "a.gguf", base)
    options = {"use_dora": way == "DoRA"}
    stock = with_lora(copy.deepcopy(base), **options)
    if way == "loaded":
        model = with_lora(load(path, cache_format="fp32"))
    elif way == "patched first":
        model = with_lora(patch(base))
    else:
        model = patch(with_lora(base, **options), weights="fp32" if way == "packed" else None)
    assert_same_steps(model, stock)
    with model.disable_adapter(), stock.disable_adapter():
        assert_same_steps(model, stock)
    for each in (model, stock):
        each.model.model.layers[1].self_attn.kv_b_proj.lora_B.default.weight.data[3, 2] += 1
    assert_same_steps(model, stock)


@pytest.mark.filterwarnings("ignore")
def test_lora_on_packed_experts():
    def adapted(model):
        torch.manual_seed(3)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, r=2)
        return peft.get_peft_model(model, config).eval()

    assert_same_steps(adapted(patch(model_of("V3"), weights="fp32")), adapted(model_of("V3")))


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_into_packed_weights_is_refused(safe_merge):
    model = with_lora(patch(model_of("V3", first_k_dense_replace=3), weights="q8_0"))
    with pytest.raises(RuntimeError, match="cannot change"):
        model.merge_and_unload(safe_merge=safe_merge)


@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_an_adapter_with_a_bias_on_kv_b_proj_is_refused():
    model = patch(with_lora(model_of("V3", first_k_dense_replace=3), lora_bias=True))
    with pytest.raises(TypeError, match=r"kv_b_proj: .* has a bias"):
        model(tokens(1, 3))


@pytest.mark.filterwarnings("ignore")
def test_torchaos_quantised_weights():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    stock = model_of("V3")
    quantize_(stock, Int8WeightOnlyConfig())
    assert type(stock.model.layers[0].self_attn.kv_b_proj.weight) is not nn.Parameter
    assert_same_steps(patch(copy.deepcopy(stock)), stock)


def test_a_parametrised_kv_b_proj_works_and_one_that_is_not_linear_is_refused():
    stock = small_model()
    attention = stock.model.layers[1].self_attn
    nn.utils.parametrizations.weight_norm(attention.kv_b_proj)
    assert_same_steps(patch(copy.deepcopy(stock)), stock)
    attention.kv_b_proj = nn.Sequential(attention.kv_b_proj, nn.ReLU())
    with pytest.raises(TypeError, match="kv_b_proj: expected a linear map"):
        patch(stock)(tokens(1, 3))


def generate_batch(model, prompts):
    config = transformers.ContinuousBatchingConfig(
        num_blocks=32, page_size=16, max_batch_tokens=160
    )
    settings = transformers.GenerationConfig(max_new_tokens=20, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(prompts, settings, continuous_batching_config=config)
    assert [each.error for each in results.values()] == [None] * len(prompts)
    return {tuple(each.prompt_ids): each.generated_tokens for each in results.values()}


has_latent_pages = hasattr(transformers.generation.continuous_batching.cache, "MLACacheAllocator")


@pytest.mark.skipif(not has_latent_pages, reason="this release's generate_batch caches no latents")
@pytest.mark.parametrize("is_loaded", [False, True])
def test_generate_batch_gives_what_generate_does(tmp_path, is_loaded):
    stock = model_of("V2")
    path = write_gguf(tmp_path / "a.gguf", stock)
    model = load(path) if is_loaded else patch(copy.deepcopy(stock))
    # One is read in several chunks, and two share their first pages.
    prompts = [
        tokens(1, length, seed)[0].tolist() for length, seed in [(3, 1), (200, 2), (40, 2), (17, 3)]
    ]
    results = generate_batch(model, prompts)
    for prompt in prompts:
        expected = generate(stock, input_ids=torch.tensor([prompt]), max_new_tokens=20).sequences
        assert results[tuple(prompt)] == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
@pytest.mark.parametrize(
    "options",
    [
        {"input_ids": tokens(1, 9)},
        left_padded(3, 9),
        {"input_ids": tokens(1, 9), "cache_implementation": "static"},
    ],
    ids=["one", "padded", "static"],
)
def test_our_attention_is_sdpa(kind, options):
    stock, model = other_model(kind), other_model(kind)
    model.set_attn_implementation("latentops")
    assert operators_of(lambda: model(tokens(1, 3))) == ["attention"] * 2
    assert_same_generation(generate(model, **options), generate(stock, **options))
    with torch.enable_grad():
        model(tokens(1, 3)).logits.sum().backward()
    assert model.model.layers[0].self_attn.k_proj.weight.grad.any()

"""load, from folders of safetensors."""

import base64
import json

import pytest
import torch
import transformers

from checkpoints import model_of
from folders import SCHEMES, compressed, edit_config, edit_tensors, quantise_folder
from latentops.transformers import load, load_tokenizer
from latentops.transformers._checkpoints import fill
from models import (
    FAMILIES,
    assert_close,
    assert_same_generation,
    error_of,
    generate,
    logits_in_chunks,
    small_model,
    tokens,
)
from test_load_gguf import ALL_EXPERTS, INT8_ERROR, formats_of


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_the_stock_model(tmp_path, family):
    stock = small_model(family)
    stock.save_pretrained(tmp_path, max_shard_size="100KB")
    model = load(tmp_path)
    assert type(model) is type(stock)
    assert set(formats_of(model).values()) == {"fp32"}
    assert_same_generation(*(generate(each, input_ids=tokens(2, 12)) for each in (model, stock)))


def test_the_checkpoints_type_and_generation_settings_are_kept(tmp_path):
    stock = model_of("V3", **ALL_EXPERTS).bfloat16()
    stock.generation_config.eos_token_id = [5, 7]
    stock.save_pretrained(tmp_path)
    model = load(tmp_path)
    assert (model.dtype, model.generation_config.eos_token_id) == (torch.bfloat16, [5, 7])
    assert model.model.layers[1].mlp.gate.e_score_correction_bias.dtype == torch.float32
    got = logits_in_chunks(model, tokens(1, 9), [7, 1, 1])[0]
    exact = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert error_of(got, exact(tokens(1, 9)).logits) < 0.02


def publish(folder, scheme):
    sizes = {"hidden_size": 192, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
    model_of("V3", **ALL_EXPERTS, **sizes, moe_intermediate_size=192).save_pretrained(folder)
    return quantise_folder(folder, scheme)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantised_checkpoint_is_repacked_without_loss(tmp_path, scheme):
    stock, model = publish(tmp_path, scheme), load(tmp_path)
    assert set(formats_of(model).values()) == {scheme.split(",")[0], "fp32"}
    for name, tensor in stock.state_dict().items():
        torch.testing.assert_close(model.state_dict()[name] + 0, tensor, rtol=1e-6, atol=0)
    ids = tokens(1, 9)
    error = error_of(logits_in_chunks(model, ids, [7, 1, 1])[0], stock(ids).logits)
    assert error < (1e-4 if "fp8" in scheme else INT8_ERROR)
    assert error_of(load(tmp_path, weights="fp32")(ids).logits, stock(ids).logits) < 1e-4


def test_kimi_loads_as_v3_and_without_its_vision_tower(tmp_path):
    stock = model_of("K2")
    stock.save_pretrained(tmp_path)
    edit_config(tmp_path, model_type="kimi_k2", auto_map={"AutoConfig": "theirs.Config"})
    assert_close(load(tmp_path)(tokens(1, 20)).logits, stock(tokens(1, 20)).logits)
    text = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "kimi_k25", "text_config": text})
    )
    edit_tensors(tmp_path, lambda old: {f"language_model.{k}": v for k, v in old.items()})
    assert_close(load(tmp_path)(tokens(1, 20)).logits, stock(tokens(1, 20)).logits)


SMALL = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SMALL | {"intermediate_size": 96, "num_key_value_heads": 2}
OTHERS = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "qwen3_moe": GROUPED
    | {"moe_intermediate_size": 32, "num_experts": 2, "num_experts_per_tok": 2},
    "mixtral": GROUPED | {"num_local_experts": 2, "sliding_window": 4},
    "gemma3_text": GROUPED | {"head_dim": 16, "sliding_window": 4},
    "gpt2": SMALL,
}


def other_model(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, **OTHERS[kind], eos_token_id=None, bos_token_id=1
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("kind", OTHERS)
def test_a_model_without_mla_gets_packed_weights_and_our_attention(tmp_path, kind):
    stock = other_model(kind)
    stock.save_pretrained(tmp_path)
    model = load(tmp_path)
    assert type(model) is type(stock)
    assert model.config._attn_implementation == "latentops"
    assert len(formats_of(model)) >= 9
    assert_same_generation(*(generate(each, input_ids=tokens(2, 12)) for each in (model, stock)))
    with pytest.raises(ValueError, match="cache_format: expected None for a model without MLA"):
        load(tmp_path, cache_format="bf16")


def test_damaged_folders_are_named(tmp_path):
    model_of("V3").save_pretrained(tmp_path, max_shard_size="200KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    data = shard.read_bytes()
    for damaged in (data[:-1], b"", b"version https://git-lfs"):
        shard.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{shard.name}: expected a whole safetensors file"):
            load(tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        load(tmp_path)
    shard.write_bytes(data)
    config = (tmp_path / "config.json").read_text()
    for changes, message in [
        (
            {"moe_intermediate_size": 64},
            r"experts.0.gate_proj.weight in .* \[64, 64\], got \[32, 64\]",
        ),
        (
            {"n_routed_experts": 12},
            "expected a tensor model.layers.1.mlp.experts.8.gate_proj.weight",
        ),
        ({"model_type": "new"}, "expected a model_type that transformers has, got 'new'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config in .*awq"),
        ({"quantization_config": compressed("", type="int", symmetric=False)}, "symmetric int4"),
    ]:
        edit_config(tmp_path, **changes)
        with pytest.raises(ValueError, match=message):
            load(tmp_path)
        (tmp_path / "config.json").write_text(config, encoding="utf-8-sig")
    assert len(load(tmp_path).model.layers) == 3
    (tmp_path / "config.json").write_text(config[:-9])
    with pytest.raises(ValueError, match=r"config.json: expected JSON"):
        load(tmp_path)


def test_scales_of_the_wrong_shape_are_named(tmp_path):
    publish(tmp_path, "fp8_block")
    name = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight_scale_inv"
    edit_tensors(tmp_path, lambda old: old | {name: old[name][:4].clone()})
    with pytest.raises(ValueError, match=rf"{name} in .*: expected shape \[5, 2\]"):
        load(tmp_path)


def test_a_tensor_with_no_place_is_a_warning_and_a_lone_file_an_error(tmp_path):
    model_of("V3", attention_bias=True).save_pretrained(tmp_path)
    edit_config(tmp_path, attention_bias=False, num_hidden_layers=2)
    with pytest.warns(UserWarning, match=r"6 tensors in .*, such as model.layers.0.self_attn.kv_a"):
        load(tmp_path)
    with pytest.raises(ValueError, match="expected the folder that has"):
        load(tmp_path / "model.safetensors")


def test_tied_weights_that_differ_in_the_files_stay_apart(tmp_path):
    stock = model_of("V3")
    stock.save_pretrained(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_close(load(tmp_path)(tokens(1, 5)).logits, stock(tokens(1, 5)).logits)


def test_what_transformers_must_load_is_checked_first(tmp_path, monkeypatch):
    other_model("mixtral").save_pretrained(tmp_path)
    edit_config(tmp_path, num_hidden_layers=200)
    with pytest.raises(ValueError, match=r"expected the [\d,]+ weights of its model"):
        load(tmp_path)
    edit_config(tmp_path, num_hidden_layers=3)
    with pytest.raises(ValueError, match=r"expected a tensor model.layers.2"):
        load(tmp_path)
    monkeypatch.setattr(fill, "_available_bytes", lambda: 1000)
    with pytest.raises(MemoryError, match="expected a model that fits"):
        load(tmp_path)


def test_kimis_tokenizer_is_read_from_its_ranks(tmp_path):
    model_of("K2").save_pretrained(tmp_path)
    edit_config(tmp_path, model_type="kimi_k2")
    words = [bytes([byte]) for byte in range(256)] + [b"bc", b"ab", b"abc", b"cA", b" x"]
    lines = (base64.b64encode(word) + b" %d\n" % rank for rank, word in enumerate(words))
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    added = {"262": {"content": "[EOS]", "special": True}}
    settings = {"added_tokens_decoder": added, "eos_token": "[EOS]", "chat_template": "t"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(tmp_path)
    # "bc" ranks before "ab", and a capital starts a word.
    assert tokenizer.encode("abcbcAb x[EOS]") == [258, 256, ord("A"), ord("b"), 260, 262]
    assert (tokenizer.eos_token_id, tokenizer.chat_template) == (262, "t")

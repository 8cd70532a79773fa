"""Published formats, quantising at load, and checkpoints that must be refused."""

import gguf
import numpy as np
import pytest
import torch
from engines import assert_refused, engine
from served_models import ALL_EXPERTS, error_of_all, prompts_of, save

from folders import edit_config, edit_tensors, quantise_folder

# 192 is a block of fp8 and a half, so a gate's last block is a short one, with its up's after it.
SIZES = ALL_EXPERTS | {"hidden_size": 192, "intermediate_size": 192, "moe_intermediate_size": 192}
SIZES |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
SIZES |= {"vocab_size": 128}  # vLLM pads it to a multiple of 64.
BF16_ERROR = 0.03
INT8_ERROR = 0.05  # Each product also rounds its input to 8 bits.


def weights_as_in_vllm(stock):
    """Return transformers' matrices, joined and named as the packed ones are."""
    weights = {"lm_head.packed": stock.lm_head.weight}
    for number, layer in enumerate(stock.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        own = {
            f"self_attn.{n}": getattr(attention, n).weight
            for n in ("q_b_proj", "kv_b_proj", "o_proj")
        }
        both = attention.q_a_proj.weight, attention.kv_a_proj_with_mqa.weight
        own["self_attn.fused_qkv_a_proj"], path = torch.cat(both), "mlp"
        if hasattr(mlp, "experts"):
            start = f"model.layers.{number}.mlp.experts.routed_experts"
            weights |= {f"{start}.gate_up": mlp.experts.gate_up_proj}
            weights |= {f"{start}.down": mlp.experts.down_proj}
            mlp, path = mlp.shared_experts, "mlp.shared_experts"
        own[f"{path}.gate_up_proj"] = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
        own[f"{path}.down_proj"] = mlp.down_proj.weight
        weights |= {f"model.layers.{number}.{name}.packed": each for name, each in own.items()}
    return {name: each.detach().numpy() for name, each in weights.items()}


@pytest.mark.parametrize(
    "scheme",
    [
        pytest.param("fp8_block", marks=pytest.mark.short),
        "fp8_block, one scale",
        "int4_g32",
        "int4_g32, wider",
        "mxfp4",
    ],
)
def test_a_quantised_checkpoint_is_repacked_without_loss(tmp_path, scheme):
    save(tmp_path, **SIZES)
    stock, prompts = quantise_folder(tmp_path, scheme), prompts_of(4, 90)
    with engine(tmp_path, dtype="bfloat16") as served:
        (packed,), answers = served.on_workers("packed_weights"), served.generate(prompts)
    expected = weights_as_in_vllm(stock)
    assert packed.keys() == expected.keys()
    assert packed.pop("lm_head.packed")[0] == "bf16"
    for name, (format, values) in packed.items():
        assert format == scheme.split(",")[0]
        np.testing.assert_allclose(values, expected[name], rtol=1e-6, err_msg=name)
    assert error_of_all(stock, prompts, answers) < (BF16_ERROR if "fp8" in scheme else INT8_ERROR)


def test_an_indexer_in_fp8_is_decoded(tmp_path):
    # Few enough rows are left out that another choice changes little, but a random one would not.
    save(tmp_path, "V3.2", **SIZES | {"hidden_size": 256}, index_topk=60, index_head_dim=128)
    stock, prompts = quantise_folder(tmp_path, "fp8_block"), prompts_of(70, 75)
    with engine(tmp_path, dtype="bfloat16") as served:
        (got,) = served.on_workers("indexer_keys_weight")
        answers = served.generate(prompts, max_tokens=4)
    expected = stock.model.layers[0].self_attn.indexer.wk.weight.bfloat16().float()
    np.testing.assert_array_equal(got, expected.detach().numpy())
    assert error_of_all(stock, prompts, answers) < 0.1


@pytest.mark.parametrize(("format", "published"), [("q4_0", None), ("q8_0", "fp8_block")])
def test_quantising_at_load_gives_ggufs_blocks(tmp_path, format, published):
    stock, prompts = save(tmp_path, **SIZES), prompts_of(4, 90)
    stock = stock if published is None else quantise_folder(tmp_path, published)
    with engine(tmp_path, quantization=format) as served:
        (packed,), answers = served.on_workers("packed_weights"), served.generate(prompts)
    kind = gguf.GGMLQuantizationType[format.upper()]
    for name, weight in stock.named_parameters():
        if "_proj" in name or name == "lm_head.weight":
            blocks = gguf.quantize(weight.detach().numpy(), kind)
            weight.data = torch.from_numpy(gguf.dequantize(blocks, kind))
    for name, expected in weights_as_in_vllm(stock).items():
        assert packed[name][0] == format
        np.testing.assert_allclose(packed[name][1], expected, rtol=1e-6, err_msg=name)
    assert error_of_all(stock, prompts, answers) < INT8_ERROR


def test_dummy_weights_need_no_checkpoint(tmp_path):
    stock = save(tmp_path, **SIZES)
    (tmp_path / "model.safetensors").unlink()
    with engine(tmp_path, load_format="dummy", quantization="q4_0") as served:
        (packed,), (answer,) = served.on_workers("packed_weights"), served.generate(prompts_of(5))
    shapes = {name: each.shape for name, each in weights_as_in_vllm(stock).items()}
    assert {name: values.shape for name, (_, values) in packed.items()} == shapes
    assert np.isfinite(answer.log_probabilities).all()


UP = "model.layers.2.mlp.experts.3.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: {k: v for k, v in t.items() if k != UP},
            r"layers.2.*expert 3's up.*a tensor, got none",
        ),
        (
            lambda t: t | {UP: t[UP][:-1].clone()},
            r"expert 3's up.*shape \[192, 192\], got \[191, 192\]",
        ),
        (lambda t: t | {UP: t[UP].view(torch.int8)}, "expert 3's up.*got torch.int8"),
        (lambda t: {k: v for k, v in t.items() if k != f"{UP}_scale_inv"}, "its scales, got none"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(tmp_path, change, message):
    save(tmp_path, **SIZES)
    quantise_folder(tmp_path, "fp8_block")
    edit_tensors(tmp_path, change)
    assert_refused(tmp_path, message, dtype="bfloat16")


def test_a_scheme_without_kernels_is_refused(tmp_path):
    save(tmp_path)
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [64, 64]}
    edit_config(tmp_path, quantization_config=scheme)
    assert_refused(
        tmp_path, "quantization_config: expected floats, fp8 in blocks", dtype="bfloat16"
    )


@pytest.mark.parametrize(("cache", "scale", "bound"), [("fp8", 2**-5, 0.06), ("fp8_e5m2", 1, 0.11)])
def test_an_e4m3_cache_takes_the_checkpoints_scale(tmp_path, cache, scale, bound):
    save(tmp_path, **SIZES)
    stock, prompts = quantise_folder(tmp_path, "fp8_block"), prompts_of(4, 90)
    names = [f"model.layers.{n}.self_attn.{k}_scale" for n in range(3) for k in "kv"]
    edit_tensors(tmp_path, lambda old: old | {name: torch.tensor(2**-5) for name in names})
    with engine(tmp_path, dtype="bfloat16", kv_cache_dtype=cache) as served:
        assert error_of_all(stock, prompts, served.generate(prompts)) < bound
        assert served.on_workers("cache_scale") == [scale]


@pytest.mark.parametrize("name", ["model.layers.1.mlp.gate.weight", "lm_head.weight"])
def test_a_missing_tensor_that_is_not_packed_is_refused(tmp_path, name):
    save(tmp_path)
    edit_tensors(tmp_path, lambda old: {k: v for k, v in old.items() if k != name})
    assert_refused(tmp_path, f"{name}: expected a tensor in the checkpoint")

"""DeepSeek V4, beyond the tests of every family: its real widths, rows and checkpoints."""

import copy
import io

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import latentops as lo
from folders import FP8, edit_config, edit_tensors, fp8, mxfp4
from latentops.transformers import _checks, _v4, load, patch
from models import (
    CACHE,
    HAS_NEWER_FAMILIES,
    V4_LAYERS,
    YARN,
    assert_close,
    assert_same_generation,
    error_of,
    generate,
    left_padded,
    logits_in_chunks,
    small_model,
    stock_and_patched,
    tokens,
)
from test_load_gguf import INT8_ERROR, formats_of

needs_the_model = pytest.mark.skipif(not HAS_NEWER_FAMILIES, reason="needs transformers 5.26")
ROW_BYTES = {"fp8_ds_v4": 584, "mxfp8": 528, "mxfp8_planar": 528, "nvfp4": 288, "nvfp4_planar": 288}


def page_of(rows, format):
    """The bytes of one page, as docs/latent-cache.md defines them, by ml_dtypes' roundings."""
    group = {"fp8_ds_v4": 64, "mxfp8": 32, "nvfp4": 16}[format.removesuffix("_planar")]
    groups = rows.reshape(len(rows), -1, group)
    largest = abs(groups).max(-1, keepdims=True)
    if group == 16:
        scales = np.clip(largest / 6, 2**-9, 448).astype(ml_dtypes.float8_e4m3fn)
        codes = (groups / scales.astype(np.float32)).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
        codes = codes.view(np.uint8).reshape(rows.shape)
        values, scales = codes[:, 0::2] | codes[:, 1::2] << 4, scales.view(np.uint8)[..., 0]
    else:
        exponents = np.ceil(np.log2(np.maximum(largest / 448, 1e-4)))
        values = (
            (groups / 2**exponents)
            .astype(ml_dtypes.float8_e4m3fn)
            .view(np.uint8)
            .reshape(rows.shape)
        )
        scales = (exponents[..., 0] + 127).astype(np.uint8)
    if format == "fp8_ds_v4":
        values = np.hstack(
            [values[:, :448], rows[:, 448:].astype(ml_dtypes.bfloat16).view(np.uint8)]
        )
        scales[:, 7] = 0
    is_planar = format == "fp8_ds_v4" or format.endswith("_planar")
    return (
        np.concatenate([values.ravel(), scales.ravel()])
        if is_planar
        else np.hstack([values, scales]).ravel()
    )


@pytest.mark.parametrize("format", ROW_BYTES)
@pytest.mark.parametrize("like", [None, torch.empty(0)], ids=["numpy", "torch"])
def test_a_page_has_flashmlas_bytes(backend, format, like):
    rows = (
        np.random.default_rng(0).normal(size=(7, 512)).astype(ml_dtypes.bfloat16).astype(np.float32)
    )
    cache = lo.LatentCache.allocate(3, 7, 512, 0, format=format, like=like)
    lo.cache_write(cache, rows, None, None, None, np.arange(7, 14))
    memory = np.asarray(cache.tensors[0])
    assert (memory.shape, cache.rope_dim) == ((3, 7, ROW_BYTES[format]), 0)
    assert np.array_equal(memory[1].ravel(), page_of(rows, format))
    assert not memory[[0, 2]].any()
    page_stride = {"fp8_ds_v4": 8 * 576, "mxfp8_planar": 8 * 512, "nvfp4_planar": 8 * 256}
    assert memory.strides[0] == page_stride.get(format, 7 * ROW_BYTES[format])


def test_these_formats_have_no_separate_rotary_part():
    with pytest.raises(ValueError, match="rope_dim: expected 0 for format nvfp4, whose rotated"):
        lo.LatentCache.allocate(1, 4, format="nvfp4")
    with pytest.raises(ValueError, match="qk_rope_head_dim: expected 0 for format mxfp8"):
        patch(small_model(), "mxfp8")


@needs_the_model
@torch.no_grad()
def test_the_real_widths_with_yarn():
    """Past the window of 128, a group of 128, and 512 selected entries. Only the heads are few."""
    real = transformers.DeepseekV4Config()
    names = (
        "head_dim",
        "sliding_window",
        "compress_rates",
        "index_head_dim",
        "index_topk",
        "qk_rope_head_dim",
    )
    sizes = {name: getattr(real, name) for name in names} | {"num_attention_heads": 2}
    stock = small_model(
        "deepseek_v4", **sizes, num_hidden_layers=3, layer_types=V4_LAYERS, rope_parameters=YARN
    )
    ids, chunks = tokens(1, 2180), [127, 1, 1, 1000, 915, *[1] * 10, 121, *[1] * 5]
    got = logits_in_chunks(patch(copy.deepcopy(stock)), ids, chunks)[0]
    expected = logits_in_chunks(stock, ids, chunks)[0]
    assert_close(got, expected)
    assert torch.equal(got.argmax(-1), expected.argmax(-1))


@needs_the_model
def test_a_long_prompt_goes_in_pieces(monkeypatch):
    stock, patched = stock_and_patched("deepseek_v4")
    monkeypatch.setattr(_v4, "SCRATCH_VALUES", 7 * 4 * 128)
    options = left_padded(40, 23)
    assert_same_generation(generate(patched, **options), generate(stock, **options))


@needs_the_model
@torch.no_grad()
def test_positions_leave_padding_out_as_the_stock_models_do():
    stock, patched = stock_and_patched("deepseek_v4")
    call = left_padded(30, 17)
    real = call["attention_mask"].bool()
    assert_close(patched(**call).logits[real], stock(**call).logits[real])


@needs_the_model
@pytest.mark.parametrize("format", [*ROW_BYTES, "bf16", "fp16", "int8_tiled"])
@torch.no_grad()
def test_a_quantised_cache_is_close_and_survives_saving_and_beams(format):
    stock = small_model("deepseek_v4", index_topk=64)
    patched, ids = patch(copy.deepcopy(stock), format, page_size=4), tokens(2, 45)
    logits, cache = logits_in_chunks(patched, ids[:, :41], [30, 1, 10])
    # Less than one rounding to the format, since the rows are a part of each layer's result.
    allowed = {"bf16": 4e-3, "fp16": 5e-4, "int8_tiled": 1.3e-2}.get(
        format, 0.1 if "fp4" in format else 0.054
    )
    assert 1e-5 < error_of(logits, stock(ids[:, :41]).logits) < allowed
    torch.save(cache, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    loaded.reorder_cache(torch.tensor([1, 1]))
    unshared = logits_in_chunks(patched, ids[[1, 1], :41], [30, 1, 10])[1]
    got, expected = (patched(ids[:, 41:], **{CACHE: each}).logits for each in (loaded, unshared))
    assert torch.equal(got, expected)


def publish(folder):
    """Leave DeepSeek's own form of a checkpoint, and return the model of its decoded weights."""
    sizes = {"hidden_size": 160, "moe_intermediate_size": 64, "index_topk": 64}
    small_model("deepseek_v4", **sizes).save_pretrained(folder)
    tensors, decoded = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        scale_name = name.removesuffix("weight") + "scale"
        if ".experts." in name:
            parts, decoded[name] = mxfp4(weight)
            tensors[name] = parts["_packed"].view(torch.int8)
            tensors[scale_name] = parts["_scale"].view(torch.float8_e8m0fnu)
        elif name.split(".")[-2] in ("wq_a", "wq_b", "wo_a", "wo_b", "w1", "w2", "w3"):
            parts, decoded[name] = fp8(weight, powers_of_two=True)
            tensors[name], tensors[scale_name] = (
                parts[""],
                parts["_scale_inv"].to(torch.float8_e8m0fnu),
            )
    edit_tensors(folder, lambda old: old | decoded)
    stock = copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained(folder))
    edit_tensors(
        folder, lambda old: {k.removeprefix("model."): v for k, v in (old | tensors).items()}
    )
    scheme = FP8 | {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    edit_config(folder, quantization_config=scheme, expert_dtype="fp4")
    return stock


@needs_the_model
@torch.no_grad()
def test_its_mxfp4_experts_and_fp8_layers_load_packed(tmp_path):
    stock, model = publish(tmp_path), load(tmp_path)
    formats = formats_of(model)
    assert {formats[name] for name in formats if ".experts." in name} == {"mxfp4"}
    assert {formats[name] for name in formats if "shared" in name or "o_a_proj" in name} == {
        "fp8_block"
    }
    for name, tensor in stock.state_dict().items():
        assert torch.equal(model.state_dict()[name] + 0, tensor), name
    ids = tokens(1, 30)
    assert error_of(logits_in_chunks(model, ids, [28, 1, 1])[0], stock(ids).logits) < INT8_ERROR


@needs_the_model
@pytest.mark.parametrize("name", ["kv_norm", "q_b_norm", "compressor", "compressor.indexer.scorer"])
def test_a_hook_that_would_never_run_is_refused(name):
    model = small_model("deepseek_v4")
    model.model.layers[1].self_attn.get_submodule(name).register_forward_hook(lambda *_: None)
    with pytest.raises(TypeError, match=f"layers.1.self_attn.{name}: expected a plain"):
        patch(model)
    assert type(model.model.layers[0].self_attn).__name__ == "DeepseekV4Attention"


@needs_the_model
def test_an_older_transformers_is_refused_by_its_version(monkeypatch):
    model = small_model("deepseek_v4")
    monkeypatch.setattr(_checks.transformers, "__version__", "5.22.2")
    with pytest.raises(
        ValueError, match=r"transformers: expected 5\.26 or later, for DeepseekV4Model"
    ):
        patch(model)

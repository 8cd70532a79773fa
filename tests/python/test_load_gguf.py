"""load, from GGUF files. The stock model with the file's decoded weights is the definition."""

import copy
import pickle
import struct

import gguf
import numpy as np
import pytest
import torch
import transformers

import gguf_writer
import published_sizes
from checkpoints import ARCHITECTURES, model_of, write_gguf
from latentops.transformers import load, unpatch
from latentops.transformers._checkpoints import fill
from models import (
    assert_close,
    assert_same_generation,
    error_of,
    generate,
    logits_in_chunks,
    tokens,
)
from support import run_python

# With every expert chosen, rounding cannot change the routing.
ALL_EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
# Each product rounds its x to 8 bits, for an error of up to 1%. Three layers have about twenty.
INT8_ERROR = 0.045


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a model.gguf"


def formats_of(model):
    packed = ((name, getattr(each, "packed", None)) for name, each in model.named_parameters())
    return {name: weight.format for name, weight in packed if weight is not None}


@pytest.mark.parametrize("splits_kv_b", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_is_the_stock_model(path, architecture, splits_kv_b):
    stock = model_of(architecture)
    model = load(write_gguf(path, stock, splits_kv_b=splits_kv_b), cache_format="fp32")
    assert type(model) is type(stock)
    ids = tokens(2, 150)
    expected = stock(ids).logits
    assert_close(logits_in_chunks(model, ids, [140, 3, 1, 6])[0], expected)
    assert_same_generation(*(generate(each, input_ids=ids[:1, :9]) for each in (model, stock)))
    assert_close(unpatch(model)(ids).logits, expected)


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "MXFP4"])
def test_a_type_stays_as_it_was_published(path, kind):
    stock = model_of("V3", **ALL_EXPERTS)
    model = load(write_gguf(path, stock, lambda name: kind))
    assert set(formats_of(model).values()) == {
        kind.lower().replace("f16", "fp16").replace("bfp", "bf")
    }
    for name, tensor in stock.state_dict().items():
        assert torch.equal(model.state_dict()[name] + 0, tensor), name
    ids = tokens(1, 30)
    assert error_of(logits_in_chunks(model, ids, [28, 1, 1])[0], stock(ids).logits) < INT8_ERROR


def test_a_mix_of_k_types(path):
    stock = model_of("V2-Lite", **ALL_EXPERTS, hidden_size=256, intermediate_size=256)
    types = {"token_embd": "Q4_K", "output": "Q6_K", "ffn_gate": "Q4_K", "ffn_up": "Q5_K"}
    types |= dict.fromkeys(["attn_q", "ffn_gate_exps", "ffn_up_exps"], "Q4_K")
    model = load(write_gguf(path, stock, lambda name: types.get(name.split(".")[-2], "Q8_0")))
    assert set(formats_of(model).values()) == {"q4_k", "q5_k", "q6_k", "q8_0"}
    ids = tokens(1, 12)
    assert error_of(logits_in_chunks(model, ids, [10, 1, 1])[0], stock(ids).logits) < INT8_ERROR


def test_a_type_without_a_kernel_is_repacked_with_a_note(path):
    stock = model_of("V3", **ALL_EXPERTS)
    types = {"attn_output": "Q4_1", "ffn_up_exps": "Q4_0"}  # A gate and its up must be one weight.
    write_gguf(path, stock, lambda name: types.get(name.split(".")[-2], "Q8_0"))
    note = (
        r"q8_0 \(3 with no kernel for q4_1; 2 with a gate and an up in q4_0 and q8_0\). They take"
    )
    with pytest.warns(UserWarning, match=note):
        model = load(path)
    assert set(formats_of(model).values()) == {"q8_0"}
    assert error_of(model(tokens(1, 9)).logits, stock(tokens(1, 9)).logits) < INT8_ERROR


@pytest.mark.parametrize("dtype", [torch.bfloat16, "float16"])
def test_options(path, dtype):
    stock = model_of("V3", **ALL_EXPERTS)
    model = load(str(write_gguf(path, stock, lambda name: "F16")), weights="q8_0", dtype=dtype)
    formats = formats_of(model)
    assert formats.pop("model.embed_tokens.weight", "fp16") == "fp16"
    assert set(formats.values()) == {"q8_0"}
    assert not any("norm" in name or ".gate." in name for name in formats)
    logits = logits_in_chunks(model, tokens(1, 9), [7, 1, 1])[0]
    assert str(logits.dtype).endswith(str(dtype))
    assert error_of(logits, stock(tokens(1, 9)).logits) < INT8_ERROR


def test_tied_embeddings_are_kept_once(path):
    stock = model_of("V3", **ALL_EXPERTS, tie_word_embeddings=True)
    model = load(write_gguf(path, stock, lambda name: "Q8_0"))
    assert model.lm_head.weight.whole is model.model.embed_tokens.weight.whole
    assert error_of(model(tokens(1, 9)).logits, stock(tokens(1, 9)).logits) < INT8_ERROR


def test_a_loaded_model_can_be_copied_and_pickled(path):
    model = load(write_gguf(path, model_of("V2"), lambda name: "Q4_0"))
    expected = generate(model, input_ids=tokens(1, 5))
    path.unlink()
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_generation(generate(other, input_ids=tokens(1, 5)), expected)


def test_any_shard_or_their_folder_loads_them_all(path):
    stock = model_of("V3")
    write_gguf(path, stock, tensors_in_shard=20)
    first, second, third = sorted(path.parent.iterdir())
    for name in (first, third, path.parent):
        assert_close(
            load(name, cache_format="fp32")(tokens(1, 5)).logits, stock(tokens(1, 5)).logits
        )
    with pytest.raises(ValueError, match="expected 3 shards, with names that end as"):
        load(first.rename(path))
    path.rename(first)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=f"{second.name}: expected shard 2 of 3"):
        load(first)


@pytest.mark.parametrize("kept", [0, 3, 10, 100, 2000, 5000, 0.5, -1])
def test_a_truncated_file_is_named(path, kept):
    data = write_gguf(path, model_of("V3")).read_bytes()
    path.write_bytes(data[: int(kept * len(data)) if isinstance(kept, float) else kept])
    with pytest.raises(ValueError, match=r"a model.gguf: expected a (whole )?GGUF file"):
        load(path)


def test_foreign_files_are_named(path):
    with pytest.raises(FileNotFoundError, match=r"a model.gguf: expected a .gguf file, a folder"):
        load(path)
    path.write_text("version https://git-lfs")
    with pytest.raises(
        ValueError, match="expected a GGUF file, got one that starts with b'version"
    ):
        load(path)
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 2**60, 2**60))
    with pytest.raises(ValueError, match="truncated or damaged"):
        load(path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (
            "feed_forward_length",
            96,
            r"blk.0.ffn_gate.weight in .*: expected shape \[96, 64\], got \[64, 64\]",
        ),
        ("block_count", 4, "expected a tensor blk.3.attn_q_a.weight"),
        ("block_count", 2**31, "expected a block_count that"),
        ("leading_dense_block_count", 0, "expected a tensor blk.0.ffn_gate_exps.weight"),
        ("rope.scaling.type", "longrope", "expected a rope.scaling.type of"),
        ("expert_gating_func", 3, "expected a router as"),
        ("attention.temperature_scale", 0.1, "expected no deepseek2.attention.temperature_scale"),
    ],
)
def test_metadata_that_does_not_fit_is_named(path, key, value, message):
    write_gguf(path, model_of("V3"), metadata={f"deepseek2.{key}": value})
    with pytest.raises(ValueError, match=message):
        load(path)


def test_a_layer_that_drafts_tokens_is_left_out_and_any_other_tensor_refused(path, monkeypatch):
    stock = model_of("GLM")
    model = load(write_gguf(path, stock, metadata={"deepseek2.nextn_predict_layers": 1}))
    assert len(model.model.layers) == 2
    shapes = gguf_writer.shapes_of(stock.config, True) | {"blk.0.attn_output.bias": (64,)}
    monkeypatch.setattr(gguf_writer, "shapes_of", lambda *_: shapes)
    gguf_writer.write(
        path, stock.config, lambda _, s: (gguf.GGMLQuantizationType.F32, np.ones(s, "f"))
    )
    with pytest.raises(ValueError, match=r"got blk.0.attn_output.bias"):
        load(path)


def test_a_model_that_cannot_fit_is_refused_before_anything_is_read(path, monkeypatch):
    write_gguf(path, model_of("V3"))
    assert 10**8 < fill._available_bytes() < 10**15
    monkeypatch.setattr(fill, "_available_bytes", lambda: path.stat().st_size // 2)
    monkeypatch.delattr(fill.Plan, "run")
    with pytest.raises(MemoryError, match=r"a model.gguf: expected a model that fits in the"):
        load(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "q4_k"}, "weights: expected one of q4_0, q8_0"),
        ({"cache_format": "q4_0"}, "cache_format: expected one of"),
        ({"dtype": torch.float64}, "dtype: expected"),
    ],
)
def test_bad_options_are_named(path, options, message):
    with pytest.raises(ValueError, match=rf"\[load\] {message}"):
        load(write_gguf(path, model_of("V3")), **options)


def test_loading_takes_little_more_memory_than_the_model(path):
    published_sizes.write_random(path, published_sizes.v2_lite(is_whole=False), "q4_0")
    source = f"""
        import re, pathlib, gguf, transformers.models.deepseek_v2.modeling_deepseek_v2
        from latentops.transformers import load
        def size(name):
            status = pathlib.Path("/proc/self/status").read_text()
            return 1024 * int(re.search(name + r":\\s*(\\d+)", status)[1])
        before = size("VmRSS")
        model = load({str(path)!r})
        print(size("VmHWM") - before)
    """
    growth, size = int(run_python(source).split()[-1]), path.stat().st_size
    path.unlink()
    assert 0.9 * size < growth < size + 300e6


def test_an_architecture_without_mla_goes_through_transformers(path):
    def write(shapes):
        writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
        sizes = {"block_count": 1, "embedding_length": 32, "feed_forward_length": 32}
        for key, size in (sizes | {"attention.head_count": 2, "vocab_size": 96}).items():
            writer.add_uint32(f"llama.{key}", size)
        for name, shape in shapes.items():
            kind = gguf.GGMLQuantizationType["Q4_0" if len(shape) > 1 else "F32"]
            data = gguf.quantize(random.normal(0, 0.2, shape).astype(np.float32), kind)
            writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    write({"output_norm": (32,)})
    with pytest.raises(ValueError, match="weights of its model, got 32"):
        load(path)
    parts = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    norms = dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], (32,))
    write({"token_embd": (96, 32)} | norms | {f"blk.0.{part}": (32, 32) for part in parts})
    with pytest.warns(UserWarning, match="repacked as q8_0"):
        model = load(path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name)
    assert error_of(model(tokens(1, 9)).logits, stock(tokens(1, 9)).logits) < INT8_ERROR

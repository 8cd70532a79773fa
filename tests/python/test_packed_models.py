"""quantize, patch with weights, and the replay of a decode step."""

import copy
import gc
import operator
import weakref

import gguf
import pytest
import torch
import transformers

import latentops as lo
from checkpoints import ARCHITECTURES, model_of
from latentops.transformers import patch, quantize, unpatch
from models import (
    CACHE,
    FAMILIES,
    assert_close,
    assert_same_generation,
    error_of,
    generate,
    left_padded,
    logits_in_chunks,
    small_model,
    tokens,
)
from test_load_gguf import ALL_EXPERTS, INT8_ERROR, formats_of
from test_load_safetensors import OTHERS, other_model

pytestmark = pytest.mark.usefixtures("seeded_inference")


def stock_and_packed(architecture="V3", **changes):
    stock = model_of(architecture, **changes)
    return stock, patch(copy.deepcopy(stock), weights="fp32", page_size=4)


def operators_of(call):
    with lo.profile() as profile:
        call()
    return [each.op for each in profile.calls]


def is_replayed(model, ids=None):
    """Only a replay adds residuals with our operator."""
    cache = model(tokens(1, 5))[CACHE]
    return "add_rms_norm" in operators_of(
        lambda: model(tokens(1, 1) if ids is None else ids, **{CACHE: cache})
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    "options",
    [
        {"input_ids": tokens(1, 7)},
        left_padded(3, 9, 6),
        left_padded(5) | {"attention_mask": torch.tensor([[0, 0, 1, 1, 1]])},
        {"input_ids": tokens(2, 5), "num_beams": 3},
        {"input_ids": tokens(1, 4).repeat(1, 3), "prompt_lookup_num_tokens": 3},
    ],
    ids=["one", "padded", "one padded", "beams", "drafts"],
)
def test_a_replayed_model_generates_the_same(architecture, options):
    stock, packed = stock_and_packed(architecture)
    assert is_replayed(packed)
    assert_same_generation(generate(packed, **options), generate(stock, **options))


def test_a_replay_returns_what_the_stock_forward_does():
    stock, packed = stock_and_packed()
    outputs = [m.model(tokens(1, 1), **{CACHE: m(tokens(1, 5))[CACHE]}) for m in (packed, stock)]
    assert type(outputs[0]) is type(outputs[1])
    assert list(outputs[0]) == list(outputs[1])
    assert vars(outputs[0]).keys() == vars(outputs[1]).keys()
    assert_close(copy.copy(outputs[0])[0], outputs[1].last_hidden_state)
    assert outputs[0].hidden_states is None


def double_output(module):
    module.register_forward_hook(lambda _, __, out: 2 * out)


CHANGES = {
    "a hook": lambda m: double_output(m.layers[1].mlp.shared_experts.up_proj),
    "a hook on a layer": lambda m: double_output(m.layers[0]),
    "a hook on the embeddings": lambda m: double_output(m.embed_tokens),
    "a norm in place": lambda m: m.norm.weight.data.mul_(2),
    "the rotation in place": lambda m: m.rotary_emb.inv_freq.mul_(0.25),
    "a new module": lambda m: setattr(m.layers[2], "mlp", torch.nn.Identity()),
    "a new activation": lambda m: setattr(m.layers[0].mlp, "act_fn", torch.nn.GELU()),
    "in the experts": lambda m: setattr(m.layers[1].mlp.experts, "act_fn", torch.nn.GELU()),
    "fewer experts": lambda m: setattr(m.layers[1].mlp.gate, "top_k", 1),
    "fewer layers": lambda m: setattr(m.config, "num_hidden_layers", 2),
    "another scale": lambda m: setattr(m.layers[2].self_attn, "scaling", 0.01),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_steps_is_seen(change):
    logits = []
    for model in stock_and_packed():
        cache = logits_in_chunks(model, tokens(1, 6), [5, 1])[1]
        change(model.model)
        logits.append(model(tokens(1, 1), **{CACHE: cache}).logits)
    assert_close(*logits)


def test_hidden_states_are_given_and_do_not_end_replays():
    stock, packed = stock_and_packed()
    got, expected = (m(tokens(1, 1), output_hidden_states=True) for m in (packed, stock))
    assert_close(torch.stack(got.hidden_states), torch.stack(expected.hidden_states))
    assert is_replayed(packed)


def test_a_bad_token_leaves_the_cache_as_it_was():
    stock, packed = stock_and_packed()
    cache = logits_in_chunks(packed, tokens(1, 7)[:, :6], [5, 1])[1]
    with pytest.raises(IndexError):
        packed(torch.tensor([[10**6]]), **{CACHE: cache})
    got = packed(tokens(1, 7)[:, 6:], **{CACHE: cache}).logits
    assert_close(got, stock(tokens(1, 7)).logits[:, 6:])


@pytest.mark.parametrize("format", ["bf16", "fp16", "int8_tiled", "fp8_ds_mla"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_type_and_cache_format(dtype, format):
    stock = model_of("V3", **ALL_EXPERTS)
    packed = patch(copy.deepcopy(stock), format, weights="fp32")
    assert is_replayed(packed) == (format != "fp16")
    got = logits_in_chunks(packed.to(dtype), tokens(1, 9), [6, 1, 1, 1])[0]
    assert got.dtype == dtype
    assert error_of(got, stock(tokens(1, 9)).logits) < (0.06 if "fp8" in format else 0.03)


def test_a_deleted_model_is_freed_at_once():
    packed = stock_and_packed()[1]
    assert is_replayed(packed)
    gc.disable()
    try:
        weight = weakref.ref(packed.model.layers[1].mlp.experts.down_proj)
        del packed
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*stay in floats")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_weights(family):
    stock = small_model(family)
    packed = patch(copy.deepcopy(stock), weights="fp32")
    assert not any("gate.w" in n or "router" in n or "embed" in n for n in formats_of(packed))
    assert_same_generation(*(generate(m, input_ids=tokens(2, 12)) for m in (packed, stock)))
    assert_same_generation(
        *(generate(m, input_ids=tokens(2, 12)) for m in (unpatch(packed), stock))
    )


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
@pytest.mark.parametrize("kind", [*OTHERS, "V2"])
def test_quantize_rounds_as_gguf_does(kind, format):
    stock = model_of(kind, **ALL_EXPERTS) if kind == "V2" else other_model(kind)
    stock.lm_head.weight = torch.nn.Parameter(stock.lm_head.weight.clone())
    model = quantize(copy.deepcopy(stock), format)
    ggml_type = gguf.GGMLQuantizationType[format.upper()]
    assert set(formats_of(model).values()) == {format}
    for name in formats_of(model):
        weight = stock.get_parameter(name)
        weight = weight.T if kind == "gpt2" and name != "lm_head.weight" else weight
        blocks = gguf.quantize(weight.detach().contiguous().numpy(), ggml_type)
        weight.copy_(torch.from_numpy(gguf.dequantize(blocks, ggml_type)))
    assert error_of(model(tokens(2, 9)).logits, stock(tokens(2, 9)).logits) < INT8_ERROR


def test_quantize_takes_an_encoder_and_leaves_tied_embeddings():
    config = transformers.BertConfig(**OTHERS["gpt2"], intermediate_size=80)
    stock = transformers.BertForMaskedLM(config).eval()
    with pytest.warns(
        UserWarning, match="2 weights, such as .*output.dense.weight, stay in floats"
    ):
        model = quantize(copy.deepcopy(stock), "q8_0")
    assert torch.equal(model.get_input_embeddings().weight, stock.get_input_embeddings().weight)
    assert error_of(model(tokens(2, 9)).logits, stock(tokens(2, 9)).logits) < INT8_ERROR


def test_what_packed_weights_rule_out(tmp_path):
    model = quantize(other_model("llama"), "q4_0")
    assert quantize(model, "q4_0") is model
    with pytest.raises(TypeError, match=r"q_proj.weight: expected .* packed as q4_0"):
        quantize(model, "q8_0")
    weight = model.lm_head.weight
    for write in (
        lambda: weight.data.mul_(2),
        lambda: operator.iadd(weight.data, 1),
        lambda: operator.setitem(weight, 3, 0),
        lambda: setattr(weight, "data", weight.clone()),
        lambda: model.load_state_dict(other_model("llama").state_dict()),
    ):
        with pytest.raises(RuntimeError, match="packed as q4_0, and cannot change"):
            write()
    with pytest.raises(TypeError, match=r"\[save_pretrained\] .* packed"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_refused_model_is_unchanged():
    model = other_model("llama")
    with pytest.raises(ValueError, match=r"\[quantize\] weights: expected one of"):
        quantize(model, "q4_k")
    model.lm_head.double()
    with pytest.raises(TypeError, match=r"lm_head.weight: expected .* got torch.float64"):
        quantize(model, "q4_0")
    assert not formats_of(model)


def test_a_compiled_packed_model_generates_the_same():
    stock, packed = stock_and_packed("V2")
    packed.forward = torch.compile(packed.forward, backend="eager")
    options = {"input_ids": tokens(1, 7), "max_new_tokens": 4}
    assert_same_generation(generate(packed, **options), generate(stock, **options))


@pytest.mark.parametrize(("dtype", "bound"), [(torch.bfloat16, 0.02), (torch.float16, 0.003)])
def test_patch_alone_multiplies_16_bit_weights_where_they_lie(dtype, bound):
    model = model_of("V3", **ALL_EXPERTS).to(dtype)
    expected = copy.deepcopy(model).float()(tokens(1, 9)).logits
    before = {name: (type(each), each.data_ptr()) for name, each in model.named_parameters()}
    classes = [type(module) for module in model.modules()]
    patch(model)
    assert before == {
        name: (type(each), each.data_ptr()) for name, each in model.named_parameters()
    }
    assert {"linear", "moe"} <= set(operators_of(lambda: model(tokens(1, 1))))
    assert error_of(logits_in_chunks(model, tokens(1, 9), [7, 1, 1])[0], expected) < bound
    with torch.enable_grad():  # The last layer can still be trained.
        model.lm_head.requires_grad_()
        model(tokens(1, 3)).logits.sum().backward()
    assert model.lm_head.weight.grad.any()
    assert [type(module) for module in unpatch(model).modules()] == classes

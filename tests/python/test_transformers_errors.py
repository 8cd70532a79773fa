"""What a patched model cannot do is refused, and changes neither the model nor its cache."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as v3

from latentops.transformers import patch, unpatch
from models import (
    CACHE,
    assert_close,
    generate,
    left_padded,
    small_model,
    stock_and_patched,
    tokens,
)


class Adapted(nn.Linear):
    def __init__(self, base):
        super().__init__(base.in_features, base.out_features, bias=False)
        self.weight = base.weight

    def forward(self, x):
        return 1.5 * super().forward(x)


def last_attention(model):
    return model.model.layers[-1].self_attn


def assert_refused(model, kind, message, **options):
    def describe():
        return [(type(module), sorted(vars(module))) for module in model.modules()]

    before = describe()
    with pytest.raises(kind, match=message):
        patch(model, **options)
    assert describe() == before


def test_another_architecture():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)
    assert_refused(transformers.GPT2LMHeadModel(config).eval(), TypeError, "model: .*youtu.*GPT2")
    for call in (patch, unpatch):
        with pytest.raises(TypeError, match="model: expected a torch module, got str"):
            call("tencent/Youtu-LLM-2B")


def test_a_model_without_mla_is_told_so():
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    message = r"got LlamaForCausalLM, which has no multi-head latent attention \(MLA\)$"
    assert_refused(transformers.LlamaForCausalLM(config).eval(), TypeError, message)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("transformers_modules.someone.modeling", "load it without trust_remote_code"),
        (__name__, "decoder Mine is a subclass or a copy"),
    ],
)
def test_an_mla_model_of_another_class_is_told_why(module, message):
    model = small_model()
    model.model.__class__ = type("Mine", (v3.DeepseekV3Model,), {"__module__": module})
    assert_refused(model, TypeError, message)


def test_a_part_of_a_model():
    assert_refused(small_model().model.layers[0], TypeError, "has MLA, but no whole decoder")


def quantise(attention):
    attention.kv_b_proj.weight = nn.Parameter(attention.kv_b_proj.weight.char(), False)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a: setattr(a, "kv_a_layernorm", nn.LayerNorm(128)), "kv_a_layernorm: .*LayerNorm"),
        (lambda a: setattr(a, "kv_b_proj", nn.Linear(128, 224)), "kv_b_proj: .*bias"),
        (lambda a: a.kv_b_proj.register_forward_hook(print), "kv_b_proj: .*hooks"),
        (quantise, "kv_b_proj: .*torch.int8"),
        (lambda a: a.double(), "kv_b_proj: .*float64"),
        (lambda a: a.to("meta"), "kv_b_proj: .*on meta"),
    ],
)
def test_a_part_that_cannot_be_absorbed_before_or_after_patching(spoil, message):
    stock, patched = stock_and_patched()
    spoil(last_attention(stock))
    assert_refused(stock, TypeError, f"layers.1.self_attn.{message}")
    spoil(last_attention(patched))
    with pytest.raises(TypeError, match=message):
        patched(tokens(1, 3))


def test_a_whole_model_cast_to_float64_after_patching():
    with pytest.raises(TypeError, match=r"layers.0.self_attn.kv_b_proj: .*float64"):
        patch(small_model()).double()(tokens(1, 3))


def test_an_indexer_that_was_changed():
    model = small_model("deepseek_v32")
    indexer = last_attention(model).indexer
    with indexer.register_forward_hook(print):
        assert_refused(model, TypeError, "self_attn.indexer: .*hooked")
    indexer.index_topk = 4
    assert_refused(model, ValueError, "index_topk: expected the config's 8, got 4")


def test_unpatch_refuses_to_do_half_of_its_work():
    model = patch(small_model())
    with pytest.raises(ValueError, match=r"\[unpatch\] model: .*a part of one"):
        unpatch(model.model.layers[0])
    forward = model.model.forward
    model.model.forward = lambda **kwargs: forward(**kwargs)
    with pytest.raises(ValueError, match="Remove that wrapper first"):
        unpatch(model)
    assert_close(model(tokens(1, 3)).logits, small_model()(tokens(1, 3)).logits)


def test_adapters_on_the_other_projections_work():
    stock = small_model()
    attention = last_attention(stock)
    for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"):
        setattr(attention, name, Adapted(getattr(attention, name)))
    assert_close(patch(copy.deepcopy(stock))(tokens(1, 5)).logits, stock(tokens(1, 5)).logits)


def test_training():
    assert_refused(small_model().train(), ValueError, r"model\.eval\(\)")
    model, ids = patch(small_model()), tokens(1, 5)
    with pytest.raises(RuntimeError, match="no backward pass"):
        model(ids, labels=ids).loss.backward()
    with pytest.raises(ValueError, match="got training mode"):
        model.train()(ids)
    unpatch(model)(ids, labels=ids).loss.backward()
    assert last_attention(model).kv_b_proj.weight.grad.any()


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"cache_format": "int4"}, ValueError, "cache_format: expected one of fp32"),
        ({"cache_format": ""}, ValueError, "cache_format: expected one of fp32"),
        ({"cache_format": "int8_tiled"}, ValueError, "kv_lora_rank: .*128"),
        ({"page_size": 0}, ValueError, "page_size"),
        ({"page_size": 2**40}, ValueError, "page_size: expected at most 65536"),
        ({"page_size": 1.5}, TypeError, "page_size"),
        ({"group": "world"}, ValueError, "group: .*init_process_group"),
    ],
)
def test_a_bad_option(options, kind, message):
    assert_refused(small_model(kv_lora_rank=64), kind, rf"\[patch\] {message}", **options)


def test_attention_weights_asked_for_in_the_config():
    model = small_model(attn_implementation="eager", output_attentions=True)
    assert_refused(model, ValueError, "output_attentions")


def test_a_layout_with_another_part():
    model = small_model()
    last_attention(model).gate = nn.Linear(1, 1)
    assert_refused(model, ValueError, "transformers: .*also has gate")


def test_a_layout_that_computes_something_else(monkeypatch):
    monkeypatch.setattr(v3, "apply_rotary_pos_emb_interleave", v3.apply_rotary_pos_emb)
    assert_refused(small_model(), ValueError, "transformers: .*changes a small DeepseekV3Model")


def test_a_layout_that_calls_its_attention_otherwise(monkeypatch):
    monkeypatch.setattr(
        v3.DeepseekV3DecoderLayer, "forward", lambda self, x, **_: self.self_attn(x)
    )
    assert_refused(small_model(), ValueError, "transformers: .*fails with")


@pytest.mark.parametrize("path", ["model", "model.layers.1.self_attn"])
def test_a_forward_that_something_else_has_replaced(path):
    model = small_model()
    module = model.get_submodule(path)
    module.forward = module.forward
    assert_refused(model, ValueError, "its class's forward")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"is_causal": False}, "is_causal"),
        ({"cu_seq_lens_q": torch.tensor([0, 2])}, "cu_seq_lens_q"),
        ({"attention_mask": torch.ones(2, 1, 1, 7)}, r"attention_mask: expected shape \[2, 7\]"),
        ({"attention_mask": torch.ones(2, 1)}, r"attention_mask: .*got \[2, 1\]"),
        ({"attention_mask": torch.ones(2, 7)}, "attention_mask: .*an earlier call masked"),
        ({"input_ids": tokens(3, 1), "attention_mask": None}, "cache: expected 3 sequences"),
        ({"input_ids": tokens(2, 0)}, "input_ids: .*at least one token"),
        ({"inputs_embeds": torch.ones(2, 1, 64)}, "input_ids: .*got both"),
        ({"input_ids": tokens(2, 1) + 1000}, "index out of range"),
    ],
)
@torch.no_grad()
def test_a_refused_call_leaves_the_cache_as_it_was(changes, message):
    stock, patched = stock_and_patched()
    whole = left_padded(7, 4)
    cache = patched(**{name: value[:, :6] for name, value in whole.items()})[CACHE]
    call = whole | {"input_ids": whole["input_ids"][:, 6:], CACHE: cache}
    with pytest.raises((ValueError, IndexError), match=message):
        patched(**call | changes)
    assert_close(patched(**call).logits, stock(**whole).logits[:, 6:])


@torch.no_grad()
def test_an_interrupted_call_leaves_the_cache_as_it_was():
    def interrupt(*_):
        raise KeyboardInterrupt

    stock, patched = stock_and_patched()
    ids = tokens(1, 12)
    cache = patched(ids[:, :6])[CACHE]
    with (
        patched.model.layers[1].register_forward_pre_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        patched(tokens(1, 9, seed=2), **{CACHE: cache})
    assert_close(patched(ids[:, 6:], **{CACHE: cache}).logits, stock(ids).logits[:, 6:])


@pytest.mark.parametrize(
    "changes", [{"attention_mask": torch.ones(1, 2)}, {"input_ids": tokens(2, 1)}]
)
def test_a_refused_call_leaves_a_stock_cache_to_the_stock_model(changes):
    stock, patched = stock_and_patched()
    ids = tokens(1, 7)
    call = {"input_ids": ids[:, 6:], CACHE: stock(ids[:, :6])[CACHE]}
    with pytest.raises(ValueError, match=r"\[patch\]"):
        patched(**call | changes)
    assert_close(stock(**call).logits, stock(ids).logits[:, 6:])


def test_packed_sequences():
    positions = torch.tensor([[0, 1, 0, 1]])
    with pytest.raises(ValueError, match=r"position_ids: .*packed"):
        patch(small_model())(tokens(1, 4), position_ids=positions, use_cache=False)


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_a_cache_from_elsewhere(family):
    stock, patched = stock_and_patched(family)
    ids = tokens(1, 3)
    other = stock if family == "deepseek_v32" else small_model(kv_lora_rank=64)
    cache = other(ids)[CACHE]
    with pytest.raises(ValueError, match=r"cache: .*3 tokens from elsewhere"):
        patched(ids, **{CACHE: cache})
    assert type(cache) is transformers.DynamicCache
    with pytest.raises(TypeError, match=r"cache: .*got StaticCache"):
        generate(patched, input_ids=ids, cache_implementation="static")
    cache = patched(ids)[CACHE]
    with pytest.raises(TypeError, match="expected a patched model"):
        stock(ids, **{CACHE: cache})
    with pytest.raises(ValueError, match=r"cache: .*int8_tiled.*fp32"):
        patch(patched, "int8_tiled")(ids, **{CACHE: cache})

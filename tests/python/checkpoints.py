"""Small models whose sizes suit blocks of 32, and GGUF files of them."""

import json

import gguf
import numpy as np
import tokenizers
import torch

import gguf_writer
from models import YARN, quantisable_model
from weight_cases import random_blocks

SIZES = {
    "q_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.5,
    "num_hidden_layers": 3,
    "rms_norm_eps": 2**-7,
}
ROTATION = {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
GROUPS = {"n_group": 4, "topk_group": 2}
ARCHITECTURES = {
    "V2-Lite": ("deepseek_v2", ROTATION | {"q_lora_rank": None}),
    "V2": ("deepseek_v2", ROTATION | GROUPS | {"topk_method": "group_limited_greedy"}),
    "V3": ("deepseek_v3", GROUPS | {"rope_parameters": YARN | {"mscale_all_dim": 1.0}}),
    "K2": ("deepseek_v3", {"rope_parameters": YARN | {"mscale_all_dim": 1.0, "beta_fast": 1.0}}),
    "GLM": ("glm4_moe_lite", {"qk_nope_head_dim": 64}),
}
_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
}


def model_of(architecture, **changes):
    family, own = ARCHITECTURES[architecture]
    return quantisable_model(family, **SIZES | own | changes)


def view_of(model, name):
    """Return the model's own memory for a GGUF tensor."""
    outer = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
    if name.split(".")[0] in outer:
        return model.get_submodule(outer[name.split(".")[0]]).weight
    _, number, part, _ = name.split(".")
    layer, config = model.model.layers[int(number)], model.config
    if part in _NAMES:
        return layer.get_submodule(_NAMES[part]).weight
    if part in ("attn_k_b", "attn_v_b"):
        heads = layer.self_attn.kv_b_proj.weight.unflatten(0, (config.num_attention_heads, -1))
        keys, values = heads.split([config.qk_nope_head_dim, config.v_head_dim], dim=1)
        return keys.mT if part == "attn_k_b" else values
    if part == "exp_probs_b":
        return layer.mlp.gate.e_score_correction_bias
    _, projection, *kind = part.split("_")
    if kind != ["exps"]:
        return getattr(layer.mlp.shared_experts if kind else layer.mlp, f"{projection}_proj").weight
    if projection == "down":
        return layer.mlp.experts.down_proj
    return layer.mlp.experts.gate_up_proj.chunk(2, dim=1)[projection == "up"]


def write_gguf(path, model, type_of=lambda name: "F32", metadata=None, **options):
    """The model's weights become what the gguf package decodes from the file."""
    random = np.random.default_rng(0)
    for module in model.modules():  # GGUF has one epsilon for all the norms.
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = model.config.rms_norm_eps

    def contents(name, shape):
        view = view_of(model, name)
        is_exact = len(shape) == 1 or "gate_inp" in name
        kind = gguf.GGMLQuantizationType["F32" if is_exact else type_of(name)]
        try:
            data = gguf.quantize(view.numpy(), kind)
        except NotImplementedError:  # The package only decodes the K types.
            data = random_blocks(random, kind.name.lower(), shape).reshape(*shape[:-1], -1)
        view.copy_(torch.from_numpy(gguf.dequantize(data, kind).copy()))
        return kind, data

    rotation, fields = model.config.rope_parameters, dict(metadata or {})
    if "beta_fast" in rotation:
        fields["deepseek2.rope.scaling.yarn_beta_fast"] = rotation["beta_fast"]
    if model.config.model_type == "glm4_moe_lite":
        fields.setdefault("tokenizer.ggml.pre", "glm4")
    gguf_writer.write(path, model.config, contents, metadata=fields, **options)
    return path


def tokenizer_metadata(kind, texts):
    """A vocabulary that merges across any cut, so that a wrong cut changes the tokens."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    core.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    special = ["<\uff5cbegin\u2581of\u2581sentence\uff5c>", "</s>", "<|im_end|>", "<think>"]
    options = {"special_tokens": special, "initial_alphabet": byte_level.alphabet()}
    core.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(vocab_size=1500, **options))
    trained = json.loads(core.to_str())["model"]
    fields = {
        "model": "gpt2",
        "pre": kind,
        "tokens": sorted(trained["vocab"], key=trained["vocab"].get),
        "merges": [" ".join(pair) for pair in trained["merges"]],
        "token_type": [3, 3, 3, 4] + [1] * (len(trained["vocab"]) - 4),
        "bos_token_id": 0,
        "eos_token_id": 1,
        "add_bos_token": True,
    }
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    return {f"tokenizer.ggml.{k}": v for k, v in fields.items()} | {
        "tokenizer.chat_template": template
    }

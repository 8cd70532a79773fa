"""Small models of transformers' real classes, with weights that make attention matter."""

import copy
import inspect

import torch
import transformers
from packaging.version import Version

from latentops.transformers import patch

VOCABULARY = 96
IMAGE = 1  # which no random token is
# What this release of transformers calls a model's cache.
CACHE = (
    "cache"
    if "cache" in inspect.signature(transformers.YoutuModel.forward).parameters
    else "past_key_values"
)

YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 64.0,
    "original_max_position_embeddings": 8,
    "mscale": 1.0,
    "mscale_all_dim": 0.7,
}
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-2,  # which the latent's norm ignores
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "tie_word_embeddings": False,
}
DENSE = {"num_hidden_layers": 2, "intermediate_size": 64}
# Every expert is chosen, so that rounding cannot change the routing.
EXPERTS = DENSE | {
    "moe_intermediate_size": 16,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
SPARSE = EXPERTS | {"index_n_heads": 32, "index_head_dim": 32, "index_topk": 8}
FAMILIES = {
    "deepseek_v2": EXPERTS | {"q_lora_rank": None, "rope_parameters": YARN},
    "deepseek_v3": EXPERTS | {"rope_parameters": YARN},
    "deepseek_v32": SPARSE | {"rope_parameters": YARN},
    "glm4_moe_lite": EXPERTS,
    "glm_moe_dsa": SPARSE | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    "longcat_flash": {
        "num_layers": 1,
        "num_hidden_layers": 2,
        "head_dim": 16,
        "qk_head_dim": 40,
        "ffn_hidden_size": 64,
        "expert_ffn_hidden_size": 16,
        "n_routed_experts": 2,
        "zero_expert_num": 1,
        "moe_topk": 3,
    },
    "minicpm3": DENSE | {"scale_emb": 1, "dim_model_base": 64},
    "mistral4": EXPERTS | {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}},
    "youtu": DENSE,
}
LINEAR = {"linear_num_heads": 2, "linear_head_dim": 8, "num_hidden_layers": 3}
HYBRID = LINEAR | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
HY = SPARSE | {
    "num_hidden_layers": 3,
    "indexer_types": ["full", "shared", "full"],
    "hc_mult": 2,
    "swiglu_limit": 0.5,
}
V4_LAYERS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
# These need transformers 5.26.
NEWER_FAMILIES = {
    "axk1": EXPERTS | {"rope_parameters": YARN},
    "axk2": SPARSE | {"rope_parameters": YARN},
    "bailing_hybrid": EXPERTS | HYBRID | {"num_local_experts": 2, "head_dim": 8},
    "deepseek_v4": {
        "num_hidden_layers": 4,
        "layer_types": [*V4_LAYERS, V4_LAYERS[1]],
        "compress_rates": dict(zip(V4_LAYERS[1:], (4, 10), strict=True)),
        "num_key_value_heads": 1,
        "head_dim": 128,
        "sliding_window": 6,
        "index_n_heads": 32,
        "index_head_dim": 32,
        "index_topk": 3,
        "o_groups": 2,
        "o_lora_rank": 32,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
        "num_hash_layers": 1,
        "moe_intermediate_size": 32,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "swiglu_limit": 0.5,
    },
    "dots3_note": SPARSE
    | {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "indexed_attention", "sliding_attention"],
        "sliding_window": 6,
        "head_dim": 40,
        "shared_experts_intermediate_size": 16,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 32,
        "swa_kv_lora_rank": 256,
        "swa_head_dim": 32,
        "swa_qk_nope_head_dim": 24,
        "swa_v_head_dim": 16,
    },
    "glm5_next": SPARSE
    | LINEAR
    | {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", *["indexed_attention"] * 3],
        "indexer_types": ["full", "full", "shared", "full"],
        "qk_rope_head_dim": 0,
        "index_kpool": 4,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
        "swiglu_limit": 0.5,
    },
    "hy_v4": HY,
    "hy_v4_vl": HY
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}},
    "kimi_linear": EXPERTS | HYBRID | {"num_local_experts": 2, "q_lora_rank": None},
    "mistral_large4": SPARSE
    | {
        "num_hidden_layers": 5,
        "no_rope_layers": [1, 0, 1, 0, 1],
        "kv_source_layers": [0, 1, 0, 1, 4],
        # An indexer that does not rotate ties on a repeated token, so none shares its selection.
        "indexer_types": ["full", "shared", "full", "full", "full"],
    },
    "sarvam_mla": EXPERTS | {"q_lora_rank": None},
}
HAS_NEWER_FAMILIES = Version(transformers.__version__) >= Version("5.26")
FAMILIES |= NEWER_FAMILIES if HAS_NEWER_FAMILIES else {}
# The families that come only with a vision tower, and a small one for each.
TOWERS = {
    "glm5_next": {
        "depth": 1,
        "hidden_size": 32,
        "num_heads": 2,
        "intermediate_size": 32,
        "out_hidden_size": 64,
        "projection_intermediate_size": 32,
    },
    "hy_v4_vl": {
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "out_hidden_size": 64,
    },
    "mistral_large4": {
        "model_type": "pixtral",
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    },
}


def config_of(family, **settings):
    """That of the model which `small_model` makes, whose language model has these settings."""
    if family in TOWERS:
        towers = {"vision_config": dict(TOWERS[family]), "image_token_id": IMAGE}
        return transformers.AutoConfig.for_model(family, text_config=settings, **towers)
    return transformers.AutoConfig.for_model(
        family.replace("dots3_note", "dots3_note_text"), **settings
    )


def model_class(config):
    prefix = type(config).__name__.removesuffix("Config").removesuffix("Text")
    head = "ForConditionalGeneration" if config.sub_configs else "ForCausalLM"
    return getattr(transformers, prefix.replace("SarvamMLA", "DeepseekV3") + head)


def small_model(family="deepseek_v3", dtype=torch.float32, seed=0, **changes):
    settings = copy.deepcopy(COMMON | FAMILIES[family] | changes)
    if family in ("dots3_note", *TOWERS):  # Their latent's norm takes it, and 1e-2 would mute them.
        settings["rms_norm_eps"] = 1e-5
    config = config_of(family, **settings)
    torch.manual_seed(seed)
    model = model_class(config)(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1:
                weight.uniform_(0.5, 1.5)
            else:
                weight.normal_(std=1 if "embed" in name else weight.shape[-1] ** -0.5)
            if "kv_a_proj" in name:  # Small latents show a wrong epsilon.
                weight[: settings["kv_lora_rank"]] *= 0.003
            if name.endswith("rotary_emb.alpha"):
                weight -= 1
    return model.to(dtype).eval()


def quantisable_model(family, **changes):
    model = small_model(family, **changes).requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            tensor.uniform_(-0.2, 0.2)
        if "kv_a_proj" in name:  # As small as they were, fp16 scales could not hold them.
            tensor[: model.config.kv_lora_rank] /= 0.003
    return model


def stock_and_patched(family="deepseek_v3", *, options=None, **changes):
    stock = small_model(family, **changes)
    return stock, patch(copy.deepcopy(stock), **{"page_size": 4} | (options or {}))


def tokens(batch, length, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCABULARY, (batch, length), generator=generator)


def left_padded(*lengths):
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": tokens(*mask.shape) * mask, "attention_mask": mask.long()}


def generate(model, **options):
    torch.manual_seed(2)
    options = {"max_new_tokens": 10, "do_sample": False} | options
    return model.generate(return_dict_in_generate=True, output_logits=True, **options)


def error_of(got, expected):
    return float((got.double() - expected.double()).norm() / expected.double().norm())


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4)


def assert_same_generation(got, expected):
    assert got.sequences.tolist() == expected.sequences.tolist()
    assert_close(torch.stack(got.logits), torch.stack(expected.logits))


@torch.no_grad()
def logits_in_chunks(model, ids, sizes, mask=None):
    """Return the logits and the cache after plain calls with that many tokens each."""
    cache, logits, done = None, [], 0
    for chunk in ids.split(sizes, dim=1):
        done += chunk.shape[1]
        so_far = None if mask is None else mask[:, :done]
        out = model(chunk, attention_mask=so_far, use_cache=True, **{CACHE: cache})
        cache = out[CACHE]
        logits.append(out.logits)
    return torch.cat(logits, dim=1), cache

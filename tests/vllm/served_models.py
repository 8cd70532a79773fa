"""Small checkpoints as vLLM needs them, and transformers' opinion of what was generated."""

import tokenizers
import torch
import transformers

from folders import edit_config
from models import VOCABULARY, YARN, quantisable_model

SIZES = {
    "q_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.5,
    "num_hidden_layers": 3,
    "rms_norm_eps": 1e-6,  # vLLM gives it to the latent's norm too, where transformers has this.
}
GROUPS = {"n_group": 4, "topk_group": 2}
# For comparisons in 16 bits or fewer: rounding cannot change the routing.
ALL_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
# The published configurations have these, and vLLM reads them. transformers does not write them.
_V3_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_V2_ROTATION = {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
ARCHITECTURES = {
    "V2-Lite": ("deepseek_v2", _V2_ROTATION | {"q_lora_rank": None}, {}),
    "V2": ("deepseek_v2", GROUPS | {"topk_method": "group_limited_greedy"}, {}),
    "V3": ("deepseek_v3", GROUPS, _V3_ROUTING),
    "K2": ("deepseek_v3", {}, _V3_ROUTING | {"model_type": "kimi_k2"}),
    "GLM-4.7-Flash": ("glm4_moe_lite", {}, _V3_ROUTING),
    "V3.2": ("deepseek_v32", GROUPS | {"index_topk": 24}, _V3_ROUTING),
    "GLM-5": (
        "glm_moe_dsa",
        {"index_topk": 24},
        _V3_ROUTING | {"index_topk_pattern": "FSF", "indexer_rope_interleave": True},
    ),
}


def text_of(ids):
    return " ".join(f"w{each}" for each in ids)


def ids_of(text):
    return [int(word[1:]) for word in text.split()]


def save_tokenizer(folder):
    words = {f"w{number}": number for number in range(VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)


def save(folder, architecture="V3", **changes):
    """Return transformers' model of the checkpoint that this leaves in the folder."""
    family, own, published = ARCHITECTURES[architecture]
    model = quantisable_model(family, **SIZES | own | changes)
    model.save_pretrained(folder)
    edit_config(folder, **published)
    save_tokenizer(folder)
    return model


def prompts_of(*lengths, seed=1):
    random = torch.Generator().manual_seed(seed)
    return [torch.randint(2, VOCABULARY, (each,), generator=random).tolist() for each in lengths]


@torch.no_grad()
def log_probabilities(model, prompt, generated):
    """Return the model's, for each generated token given all that came before it."""
    logits = model(torch.tensor([[*prompt, *generated]])).logits[0, len(prompt) - 1 : -1]
    return logits.float().log_softmax(-1)


def assert_greedy(model, prompt, generated):
    """By induction, these are then the tokens that the model would generate by itself."""
    assert len(generated) > 0
    assert list(generated) == log_probabilities(model, prompt, generated).argmax(-1).tolist()


def assert_agrees(model, prompt, answer):
    assert_greedy(model, prompt, answer.tokens)
    expected = log_probabilities(model, prompt, answer.tokens)
    torch.testing.assert_close(torch.tensor(answer.log_probabilities), expected, rtol=0, atol=2e-4)


def error_of_all(model, prompts, answers):
    """The relative error of the logits, for a format in which the tokens may part."""
    pairs = list(zip(prompts, answers, strict=True))
    expected = torch.cat([log_probabilities(model, prompt, each.tokens) for prompt, each in pairs])
    got = torch.cat([torch.tensor(each.log_probabilities) for each in answers])
    got, expected = (each - each.mean(-1, keepdim=True) for each in (got, expected))
    return float((got - expected).norm() / expected.norm())


def assert_follows(draws, probabilities):
    """Pearson's test at five standard deviations, with the rare words pooled."""
    counts = torch.bincount(torch.tensor(draws), minlength=len(probabilities)).double()
    expected = probabilities.double() * len(draws)
    assert not counts[expected == 0].any()
    is_common, is_rare = expected >= 5, (expected > 0) & (expected < 5)
    counts, expected = (
        torch.cat([x[is_common], x[is_rare].sum()[None]]) for x in (counts, expected)
    )
    statistic, freedom = ((counts - expected) ** 2 / expected).nansum(), int(is_common.sum())
    assert statistic < freedom + 5 * (2 * freedom) ** 0.5

"""Drafts change how fast tokens come, and never which."""

import numpy as np
import pytest
import torch
import vllm
from engines import assert_refused, engine
from served_models import assert_follows, assert_greedy, log_probabilities, prompts_of, save

from folders import edit_config, edit_tensors
from latentops.vllm._kernels.speculation import draw_replacements, verify_at_random

NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}
MTP = {"method": "mtp", "num_speculative_tokens": 3}
HAS_SPECULATION = vllm.__version__.startswith("0.33.")
needs_speculation = pytest.mark.skipif(not HAS_SPECULATION, reason="it needs triton-cpu after 0.33")


def save_with_drafter(folder, architecture):
    """One layer, and its copy as the drafting layer, whose guesses are therefore often right."""
    stock = save(folder, architecture, num_hidden_layers=1, first_k_dense_replace=0)
    width = stock.config.hidden_size

    def add_drafter(tensors):
        start = "model.layers.0."
        own = {k.removeprefix(start): v for k, v in tensors.items() if k.startswith(start)}
        own |= {"enorm.weight": torch.ones(width), "hnorm.weight": torch.ones(width)}
        own["eh_proj.weight"] = torch.eye(width, 2 * width)
        own["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        own["shared_head.norm.weight"] = tensors["model.norm.weight"]
        own["shared_head.head.weight"] = tensors["lm_head.weight"]
        return tensors | {f"model.layers.1.{name}": each.clone() for name, each in own.items()}

    edit_tensors(folder, add_drafter)
    edit_config(folder, num_nextn_predict_layers=1)
    return stock


@needs_speculation
@pytest.mark.parametrize(
    ("architecture", "speculation"), [("V3", NGRAM), ("V3", MTP), ("V3.2", MTP)]
)
def test_tokens_and_their_distribution_stay_the_models(tmp_path, architecture, speculation):
    stock = save_with_drafter(tmp_path, architecture)
    # The last runs into the greatest length.
    prompts, everything = prompts_of(3, 40, 150, 370), list(range(96))
    options = {"max_num_batched_tokens": 128, "max_num_seqs": 32, "block_size": 16}
    with engine(tmp_path, speculative_config=speculation, **options) as served:
        answers, (calls,) = served.counted(prompts, max_tokens=60, logprobs=None)
        drafted, accepted = (
            served.metric(f"spec_decode_num_{kind}_tokens") for kind in ("draft", "accepted")
        )
        narrowed = served.generate(prompts, temperature=1, top_k=1, logprobs=None)
        # Any first token has been seen before, so even n-grams draft the second.
        seeds = [{"seed": each} for each in range(1000)]
        drawn = served.generate(
            [everything] * 1000, seeds, temperature=0.6, max_tokens=3, logprobs=None
        )
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer.tokens) == min(60, 384 - len(prompt))
        assert_greedy(stock, prompt, answer.tokens)
    assert [each.tokens for each in narrowed] == [each.tokens[:12] for each in answers]
    assert 10 < accepted < drafted
    assert calls["moe"] > 0

    def chances_after(prompt):
        return (log_probabilities(stock, prompt, [0])[0] / 0.6).softmax(-1)

    seconds = torch.stack([chances_after([*everything, first]) for first in everything])
    assert_follows([each.tokens[1] for each in drawn], chances_after(everything) @ seconds)


@pytest.mark.skipif(HAS_SPECULATION, reason="this release speculates")
def test_a_later_release_names_the_one_that_speculates(tmp_path):
    save(tmp_path)
    assert_refused(tmp_path, "it needs vLLM 0.33", speculative_config=NGRAM)


@pytest.mark.short
@pytest.mark.parametrize("has_chances", [True, False])
def test_a_verified_draft_has_the_models_distribution(has_chances):
    random, count = np.random.default_rng(0), 5000
    p, q = (random.dirichlet(np.ones(8))[None].repeat(count, 0) for _ in range(2))
    drafts, ends = random.choice(8, count, p=q[0]), np.arange(1, count + 1)
    q, bonus = q if has_chances else None, np.full((count, 1), 99)
    others, out = np.empty(count, int), np.full((count, 2), -1)
    draw_replacements(others, ends, drafts, q, p, 1 / random.exponential(size=p.shape))
    uniform, is_greedy = random.random(count), np.zeros(count, bool)
    verify_at_random(out, ends, drafts, q, p, bonus, others, uniform, is_greedy)
    assert_follows(out[:, 0].tolist(), torch.from_numpy(p[0]))
    assert out[:, 1].tolist() == np.where(out[:, 0] == drafts, 99, -1).tolist()

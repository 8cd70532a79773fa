"""The options of a request, which go through the kernels that we supply to vLLM's runner."""

import pytest
import torch
import transformers
from engines import engine
from served_models import assert_follows, assert_greedy, log_probabilities, prompts_of, save

from latentops.vllm._kernels.sampling import draw_with_seeds

pytestmark = pytest.mark.short
(PROMPT,) = prompts_of(9)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    stock = save(folder)
    with engine(folder, max_num_batched_tokens=128, max_num_seqs=64) as served:
        yield stock, served


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0.7, -1, 1), (1.5, 5, 1), (1, -1, 0.4), (1, 20, 0.5)]
)
def test_tokens_are_drawn_from_the_models_distribution(both, temperature, top_k, top_p):
    stock, served = both
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    options |= {"max_tokens": 1, "logprobs": None}
    answers = served.generate([PROMPT] * 1000, [{"seed": each} for each in range(1000)], **options)
    logits = log_probabilities(stock, PROMPT, [0])[0] / temperature
    if top_k > 0:
        logits = transformers.TopKLogitsWarper(top_k)(None, logits[None])[0]
    logits = transformers.TopPLogitsWarper(top_p)(None, logits[None])[0]
    assert_follows([each.tokens[0] for each in answers], logits.softmax(-1))


def test_a_seed_gives_the_same_tokens_in_any_batch(both):
    stock, served = both
    seeded = {"temperature": 2.0, "seed": -7}
    (alone,) = served.generate([PROMPT], [seeded], max_tokens=30)
    others = [{}, {"temperature": 1.0}, seeded | {"seed": 8}, seeded]
    greedy, _, other, again = served.generate([PROMPT] * 4, others, max_tokens=30)
    assert alone.tokens == again.tokens != other.tokens
    # The second prompt of 100 is cut in two by the step's limit.
    whole, cut = served.generate(prompts_of(100) * 2, [seeded] * 2)
    assert whole.tokens == cut.tokens
    assert len(set(alone.tokens)) > 15  # Each position has its own draw.
    assert_greedy(stock, PROMPT, greedy.tokens)


def test_allowed_tokens_biases_and_least_lengths(both):
    stock, served = both
    (free,) = served.generate([PROMPT])
    stop, allowed, biases = free.tokens[0], [5, 17, 40], {11: 1.5, free.tokens[0]: -50.0}
    options = [
        {"allowed_token_ids": allowed},
        {"logit_bias": biases},
        {"logit_bias": {stop: 50.0}, "stop_token_ids": [stop], "min_tokens": 5},
    ]
    limited, biased, prolonged = served.generate([PROMPT] * 3, options)
    best = log_probabilities(stock, PROMPT, limited.tokens)[:, allowed].argmax(-1)
    assert limited.tokens == [allowed[each] for each in best]
    logits = log_probabilities(stock, PROMPT, biased.tokens)
    logits[:, list(biases)] += torch.tensor(list(biases.values()))
    assert biased.tokens == logits.argmax(-1).tolist()
    assert prolonged.tokens.index(stop) == len(prolonged.tokens) - 1 == 5


def test_penalties_count_what_was_generated(both):
    stock, served = both
    (answer,) = served.generate([PROMPT], max_tokens=40, frequency_penalty=0.4)
    logits = log_probabilities(stock, PROMPT, answer.tokens)
    chosen = torch.nn.functional.one_hot(torch.tensor(answer.tokens), logits.shape[1])
    assert answer.tokens == (logits - 0.4 * (chosen.cumsum(0) - chosen)).argmax(-1).tolist()
    assert answer.tokens != logits.argmax(-1).tolist()


def test_a_prompt_of_the_greatest_length_is_scored_across_chunks(both):
    stock, served = both
    prompts = prompts_of(383, 20, seed=5)
    for prompt, answer in zip(prompts, served.generate(prompts, prompt_logprobs=0), strict=True):
        expected = log_probabilities(stock, prompt[:1], prompt[1:])[
            range(len(prompt) - 1), prompt[1:]
        ]
        torch.testing.assert_close(torch.tensor(answer.of_prompt), expected, rtol=0, atol=2e-4)
        assert_greedy(stock, prompt, answer.tokens)


def test_a_large_vocabulary_is_drawn_from_to_its_last_word():
    logits = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    logits[200:600], logits[-1] = -torch.inf, 4
    draws = draw_with_seeds(logits.expand(20_000, -1).numpy(), torch.arange(20_000).numpy())
    assert_follows(draws.tolist(), logits.softmax(-1))

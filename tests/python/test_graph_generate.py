"""transformers' caches as arguments, and `generate`."""

import pytest
import torch
import transformers

import latentops as lo
from graph_models import SMALL_DECODER, assert_same, plans_of, randomised, small_llama
from torch_support import misalign

pytestmark = [
    pytest.mark.usefixtures("seeded_inference"),
    pytest.mark.filterwarnings(r"error:\[optimize\]"),
]


def gpt2():
    config = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=4, vocab_size=99)
    return misalign(randomised(transformers.GPT2LMHeadModel(config)))  # as it is published


def windowed():
    config = transformers.MistralConfig(**SMALL_DECODER, sliding_window=12)
    return randomised(transformers.MistralForCausalLM(config))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(**sizes, vocab_size=99, decoder_start_token_id=0)
    return randomised(transformers.T5ForConditionalGeneration(config))


def assert_generates(fast, batch, length, **options):
    ids, mask = torch.randint(3, 99, (batch, length)), torch.ones(batch, length, dtype=torch.int64)
    mask[1:, :2] = 0
    options |= {"max_new_tokens": 10, "min_new_tokens": 10, "do_sample": False, "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True, "attention_mask": mask}
    with lo.profile() as profile:
        got = fast.generate(ids, **options)
    expected = fast.original.generate(ids, **options)
    assert torch.equal(got.sequences, expected.sequences)
    assert_same(got.logits, expected.logits)
    return sum(call.op == "linear" for call in profile.calls)


@pytest.mark.parametrize(
    ("make", "options", "batches", "products"),
    [
        (gpt2, {}, (1, 1), 9),
        (small_llama, {}, (2, 3), 15),
        (gpt2, {"num_beams": 2}, (2, 3), 9),
    ],
)
def test_two_plans_serve_every_prompt(make, options, batches, products):
    fast = lo.graph.optimize(make())
    for batch, length in zip(batches, (5, 17), strict=True):
        assert assert_generates(fast, batch, length, **options) == 10 * products
        assert plans_of(fast) == 2


@pytest.mark.parametrize("make", [windowed, t5])
def test_other_kinds_of_cache(make):
    fast = lo.graph.optimize(make())
    assert assert_generates(fast, 1, 6) >= 70
    assert plans_of(fast) <= 5


def test_the_callers_cache_and_its_layers_are_filled():
    model = small_llama()
    fast = lo.graph.optimize(model)
    cache, twin = (transformers.DynamicCache(config=model.config) for _ in "ab")
    layer = cache.layers[1]
    for length in 4, 3, 2:
        ids = torch.randint(99, (1, length))
        got = fast(ids, past_key_values=cache)
        assert_same(got.logits, model(ids, past_key_values=twin).logits)
        assert got.past_key_values is cache
        assert_same(vars(layer), vars(twin.layers[1]))


def test_a_static_cache_of_any_length():
    fast, plans = lo.graph.optimize(small_llama()), []
    for length in 6, 5, 4:
        assert assert_generates(fast, 1, length, cache_implementation="static") == 150
        plans.append(plans_of(fast))
    assert plans[1] == plans[2]


def test_a_models_own_generate_sets_the_models_attributes():
    class Model(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.scale

        def generate(self, x, scale):
            self.scale = scale
            return self(x)

    model, x = Model(4, 4).eval(), torch.randn(2, 4)
    assert_same(lo.graph.optimize(model).generate(x, 3), torch.nn.Linear.forward(model, x) * 3)
    assert model.scale == 3


def test_a_bad_request_spoils_no_later_one():
    fast = lo.graph.optimize(gpt2())
    with pytest.raises(RuntimeError, match="must match"):
        fast.generate(inputs_embeds=torch.ones(1, 5, 63), max_new_tokens=1, pad_token_id=0)
    assert assert_generates(fast, 1, 5) == 90


def test_a_generate_that_is_another_modules_is_a_warning():
    wrapper, ids = torch.nn.Sequential(model := small_llama()).eval(), torch.ones(1, 2).long()
    wrapper.generate = model.generate
    with pytest.warns(UserWarning, match="its generate calls another module"):
        assert lo.graph.optimize(wrapper).generate(ids, max_new_tokens=1).shape == (1, 3)


def test_a_model_that_cannot_be_exported_still_generates():
    model = small_llama()
    model.lm_head.register_forward_hook(lambda _, x, y: y if y.sum() > 0 else y + 0)
    fast = lo.graph.optimize(model)
    with pytest.warns(UserWarning, match="running the original model, as torch.export cannot"):
        assert assert_generates(fast, 1, 5) == 0
    assert plans_of(fast) == 2  # with sizes that vary, and without

"""Small models of the real classes match eager mode, with the expected replacements."""

import diffusers
import pytest
import torch

import latentops as lo
from graph_models import assert_same, check, small_llama, small_text_encoder, small_unet, small_vae
from latentops.transformers import patch
from models import small_model

# Winograd's error is some 1e-5 for each convolution.
THROUGH_CONVOLUTIONS = 1e-4


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def count(model, kind, test=lambda module: True):
    return sum(isinstance(module, kind) and test(module) for module in model.modules())


def is_3x3(conv):
    return conv.kernel_size == (3, 3) and conv.stride == (1, 1)


def is_1x1(conv):
    return conv.kernel_size == (1, 1)


def test_stable_diffusions_text_encoder():
    model = small_text_encoder()
    report = check(model, torch.randint(99, (2, 77)))
    assert report.replaced == {"attention": 2, "layer_norm": 5, "linear": 12}


def test_stable_diffusions_unet():
    model = small_unet()
    inputs = torch.randn(2, 4, 16, 16), torch.tensor(500), torch.randn(2, 77, 32)
    options = {"force": True, "constant": ["encoder_hidden_states"]}
    report = check(model, *inputs, tolerance=THROUGH_CONVOLUTIONS, **options)
    blocks = count(model, diffusers.models.attention.BasicTransformerBlock)
    resnets = count(model, diffusers.models.resnet.ResnetBlock2D)
    assert report.replaced == {
        "attention": 2 * blocks,
        "conv2d_3x3": count(model, torch.nn.Conv2d, is_3x3),
        "gelu": blocks,
        "group_norm": blocks,
        "group_norm_silu": 2 * resnets + 1,
        "layer_norm": 3 * blocks,
        "linear": count(model, torch.nn.Linear) + count(model, torch.nn.Conv2d, is_1x1),
        "silu": resnets,
    }
    assert report.folded >= 2 * blocks  # the prompt's keys and values
    assert report.native_calls < report.operators
    assert report.bytes_after < report.bytes_before / 5


def test_stable_diffusions_vae():
    model = small_vae()
    report = check(model.decode, torch.randn(1, 4, 16, 16), tolerance=THROUGH_CONVOLUTIONS)
    resnets = count(model.decoder, diffusers.models.resnet.ResnetBlock2D)
    assert report.replaced == {
        "attention": 1,
        "conv2d_3x3": count(model.decoder, torch.nn.Conv2d, is_3x3) - 1,  # not from 4 channels
        "group_norm_silu": 2 * resnets + 1,
        "linear": 5,  # the attention's four, and the 1 x 1 convolution of the latents
    }


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_llama_and_the_cache_that_it_returns(attention):
    model = small_llama(attention)
    fast = lo.graph.optimize(model, torch.randint(99, (2, 20)))
    expected = {"attention": 2, "linear": 15, "rms_norm": 5, "rope": 4}
    assert fast.report.replaced == expected
    with torch.no_grad():
        ids = torch.randint(99, (2, 33))  # a longer prompt
        results = fast(ids), model(ids)
        assert type(results[0]) is type(results[1])
        assert_same(*(result.logits for result in results))
        steps = (model(ids[:, :1], past_key_values=each.past_key_values) for each in results)
        assert_same(*(step.logits for step in steps))


def test_a_patched_model_is_refused_for_that_reason():
    model = patch(small_model("deepseek_v3"))
    with pytest.raises(ValueError, match="model: expected one that is not patched"):
        lo.graph.optimize(model, torch.randint(99, (1, 4)))


def test_generation_through_the_compile_back_end():
    model, ids = small_llama("sdpa"), torch.randint(99, (1, 20))
    expected = model.generate(ids, max_new_tokens=3, do_sample=False)
    model.compile(backend="latentops")
    with lo.profile() as profile:
        assert torch.equal(model.generate(ids, max_new_tokens=3, do_sample=False), expected)
    assert sum(call.op == "rms_norm" for call in profile.calls) == 3 * 5


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 3e-2), ("fp16", 4e-3)])
def test_a_unet_in_16_bits_takes_and_returns_fp32(precision, tolerance):
    model = small_unet()
    inputs = torch.randn(1, 4, 8, 8), torch.tensor(500), torch.randn(1, 7, 32)
    fast = lo.graph.optimize(model, inputs, precision=precision, force=True)
    with torch.no_grad():
        assert_same(fast(*inputs), model(*inputs), tolerance)
    drawing = fast.report.graphviz.splitlines()
    nodes = {
        line.split()[0]: line for line in drawing if line.startswith("  n") and "->" not in line
    }
    for op, dtype in ("conv2d_3x3", precision), ("attention", precision), ("layer_norm", "fp32"):
        made = [x for x in drawing if "->" in x and f'label="{op}' in nodes.get(x.split()[0], "")]
        assert made
        assert all(dtype in line for line in made)

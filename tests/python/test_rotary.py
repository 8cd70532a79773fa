"""Rotary tables and the softmax scale, against float64 and against transformers."""

import copy
import math

import numpy as np
import pytest
import torch
import transformers
from transformers.models.deepseek_v2 import modeling_deepseek_v2 as v2
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as v3

import latentops as lo
from support import BF16, STYLES

SIZES = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "max_position_embeddings": 163840}
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
V3 = YARN | {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
SCALINGS = {
    "plain": None,
    "linear": {"type": "linear", "factor": 4.0},
    "v2": V3 | {"mscale": 0.707, "mscale_all_dim": 0.707},
    "v3": V3,
    "equal betas": V3 | {"beta_fast": 1.0, "truncate": False},
    "paper": YARN,
    "unequal mscales": V3 | {"mscale": 1.3, "mscale_all_dim": 0.5},
    "mscale alone": YARN | {"mscale": 0.707},
    "mscale_all_dim alone": YARN | {"mscale_all_dim": 0.707},
    "attention_factor": V3 | {"attention_factor": 1.25},
    "not truncated": V3 | {"truncate": False, "beta_fast": 16, "beta_slow": 2},
    "no original length": {"type": "yarn", "factor": 4.0},
}


def assert_tables_agree(ours, theirs):
    """transformers' angles are fp32, so they err by about 1e-7 of the position, here under 100."""
    for table, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(table, expected[0], rtol=0, atol=2e-5)


@pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)
def test_every_spelling_of_a_config_agrees_with_transformers(scaling):
    old = SIZES | {"rope_theta": 50_000, "rope_scaling": scaling}
    config = transformers.DeepseekV3Config(**copy.deepcopy(old))
    stock = v3.DeepseekV3RotaryEmbedding(config)
    with torch.device("meta"):
        scale = v3.DeepseekV3Attention(config, 0).scaling
    untouched = copy.deepcopy(old)
    for given in (old, config, config.to_dict(), {"text_config": old}):
        rotary = lo.Rotary.from_config(given)
        # Its ramp is fp32 too, and a frequency that is slowed 40 times magnifies that rounding.
        np.testing.assert_allclose(rotary.frequencies, stock.inv_freq, rtol=40 * 2**-23)
        assert_tables_agree(rotary.tables(100), stock(torch.zeros(1), torch.arange(100)[None]))
        assert rotary.softmax_scale(192) == pytest.approx(scale, rel=1e-14)
    assert old == untouched


@pytest.mark.parametrize("style", STYLES)
def test_each_style_rotates_as_its_model_does(style):
    settings = SIZES | {"rope_theta": 10_000, "rope_scaling": SCALINGS["unequal mscales"].copy()}
    q = torch.randn(1, 3, 100, 64, generator=torch.Generator().manual_seed(0))
    positions = torch.arange(100).flip(0)[None]
    if style == "pairs":
        config = transformers.DeepseekV2Config(**settings)
        expected, _ = v2.apply_rotary_emb(q, q, v2.DeepseekV2RotaryEmbedding(config)(q, positions))
    else:
        config = transformers.DeepseekV3Config(**settings)
        apply = v3.apply_rotary_pos_emb if style == "halves" else v3.apply_rotary_pos_emb_interleave
        expected, _ = apply(q, q, *v3.DeepseekV3RotaryEmbedding(config)(q, positions))
    tables = lo.Rotary.from_config(config).tables(100, rope=style, like=q)
    got = lo.rope(q, *tables, rope=style, positions=positions[:, None])
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("layer_type", ["main", "compress"])
def test_deepseek_v4_has_two_rotations(layer_type):
    v4 = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    old = {"head_dim": 512, "qk_rope_head_dim": 64, "max_position_embeddings": 163840}
    old |= {"rope_theta": 10_000, "compress_rope_theta": 160_000, "rope_scaling": YARN}
    config = transformers.DeepseekV4Config(**copy.deepcopy(old))
    stock = v4.DeepseekV4RotaryEmbedding(config)
    for given in (old, config):
        rotary = lo.Rotary.from_config(given, layer_type)
        expected = stock(torch.zeros(1), torch.arange(100)[None], layer_type)
        assert_tables_agree(rotary.tables(100, rope="pairs"), expected)
        assert rotary.softmax_scale(512) == pytest.approx(512**-0.5)
        with pytest.raises(
            ValueError, match="layer_type: expected one of main, compress, got None"
        ):
            lo.Rotary.from_config(given)


def test_a_model_without_mla_keeps_its_softmax_scale():
    config = {"hidden_size": 256, "num_attention_heads": 4, "partial_rotary_factor": 0.5}
    rotary = lo.Rotary.from_config(config | {"rope_theta": 1e6, "rope_scaling": V3})
    assert (rotary.rope_dim, rotary.softmax_scale(64)) == (32, 1 / 8)


@pytest.mark.parametrize(
    ("dtype", "kind", "error"),
    [("fp64", np.float64, 1e-10), ("fp32", np.float32, 2**-24), ("bf16", BF16, 2**-8)],
)
def test_far_positions_are_rounded_once_from_float64(dtype, kind, error):
    positions = np.array([[0, 1], [4097, 163839]])
    cos, sin = lo.Rotary(64, rope_theta=10_000, **YARN).tables(positions, rope="pairs", dtype=dtype)
    assert (cos.shape, cos.dtype, sin.dtype) == ((2, 2, 64), kind, kind)
    for pair in range(32):
        # In 4,096 tokens, pair 10 is the last to turn 32 times, and 23 the first not to turn once.
        slowed = min(max((pair - 10) / 13, 0), 1)
        frequency = (1 - slowed + slowed / 40) / 10_000 ** (pair / 32)
        exact = (1 + 0.1 * math.log(40)) * np.exp(1j * frequency * positions)
        for column in (2 * pair, 2 * pair + 1):
            assert abs(cos[..., column].astype(float) - exact.real).max() <= error
            assert abs(sin[..., column].astype(float) - exact.imag).max() <= error


def test_a_ramp_that_is_not_truncated_is_straight_in_the_log_of_a_pairs_turns():
    given = SCALINGS["not truncated"]
    plain = np.array([50_000 ** (-pair / 32) for pair in range(32)])
    slowed = np.interp(np.log2(4096 * plain / math.tau), [1, 4], [1, 0])
    got = lo.Rotary(64, rope_theta=50_000, **given).frequencies
    np.testing.assert_allclose(got, plain * (1 - slowed) + plain / 40 * slowed, rtol=1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "type: .* got 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type: .* got 'longrope'"),
        ({"rope_scaling": V3 | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta: "),
        ({"rope_scaling": V3 | {"mrope_section": [8, 12, 12]}}, "mrope_section: "),
        ({"rope_scaling": {"factor": 40}}, "factor: expected none, .* 'default'"),
        ({"rope_scaling": {"type": "linear"}}, "factor: expected a finite number"),
        ({"rope_scaling": V3 | {"factor": math.nan}}, "factor: "),
        ({"rope_scaling": V3 | {"beta_slow": 64}}, "beta_fast: "),
        ({"rope_theta": None}, "rope_theta: "),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor: "),
        ({"qk_rope_head_dim": 63}, "rope_dim: expected an even number"),
        ({"rope_factor": 40}, "rope_factor: expected a config in transformers"),
        ({"qk_rope_head_dim": None}, "config: expected qk_rope_head_dim"),
    ],
)
def test_what_would_give_other_angles_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=rf"\[Rotary\] {message}"):
        lo.Rotary.from_config(SIZES | {"rope_theta": 10_000} | change)


@pytest.mark.parametrize("name", ["yarn", "deepseek_yarn"])
def test_the_rotary_width_alone_marks_a_model_as_mla(name):
    scaling = {"factor": 40, "original_max_position_embeddings": 4096, "mscale_all_dim": 1}
    config = {
        "qk_rope_head_dim": 64,
        "rope_theta": 1e4,
        "rope_scaling": scaling | {"rope_type": name},
    }
    assert lo.Rotary.from_config(config).softmax_factor == pytest.approx((1 + np.log(40) / 10) ** 2)


@pytest.mark.parametrize(
    "given", [{"rope": "neox"}, {"dtype": "int8"}, {"like": 3}, {"positions": [0.5]}]
)
def test_tables_refuses_bad_arguments(given):
    with pytest.raises((TypeError, ValueError), match=rf"\[Rotary\] {next(iter(given))}: "):
        lo.Rotary(8, rope_theta=10_000).tables(**{"positions": 4} | given)

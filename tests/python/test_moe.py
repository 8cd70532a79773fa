"""moe and gated_mlp against float64, and route against transformers' own routers."""

import importlib

import numpy as np
import pytest
import torch
import transformers

import latentops as lo
from weight_cases import (
    EXACT_ERRORS,
    INT8_ERROR,
    SOURCES,
    TYPES,
    error_of,
    random_weight,
    same_bits,
    step_of,
)


def exact_moe(x, gate_up, down, ids, weights, limit=np.inf):
    total = np.zeros(x.shape)
    for expert in range(len(down)):
        gate, up = np.split(x.astype(np.float64) @ gate_up[expert].T, 2, -1)
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
        share = (weights.astype(np.float64) * (ids == expert)).sum(1, keepdims=True)
        total += share * ((gate / (1 + np.exp(-gate)) * up) @ down[expert].T)
    return total


def experts(random, source, count, width, hidden, down_source=None):
    return (
        random_weight(random, source, (count, 2 * hidden, width)),
        random_weight(random, down_source or source, (count, width, hidden)),
    )


def routing(random, tokens, count, top_k):
    """With skipped and repeated ids."""
    ids = random.integers(-1, count, (tokens, top_k))
    ids[0, 0] = count - 1
    return ids, random.uniform(0.1, 1, ids.shape).astype(np.float32)


@pytest.mark.parametrize("source", SOURCES)
def test_experts_are_within_twice_the_bounds_of_linear(level, source):
    random = np.random.default_rng(0)
    width, hidden = {1: (203, 77), 32: (224, 160), 256: (256, 256)}[step_of(source)]
    gate_up, down = experts(random, source, 5, width, hidden)
    for tokens, (name, dtype) in zip((1, 13, 200), TYPES.items(), strict=True):
        ids, weights = routing(random, tokens, 5, 3)
        x = random.normal(size=(tokens, width)).astype(dtype)
        expected = exact_moe(x, gate_up.values, down.values, ids, weights)
        for activations, bound in (("exact", EXACT_ERRORS[name]), ("int8", INT8_ERROR)):
            got = lo.moe(x, gate_up.packed, down.packed, ids, weights, activations=activations)
            assert got.dtype == dtype
            assert error_of(got, expected) < 2 * bound


@pytest.mark.parametrize(
    ("first", "second"), [("q4_k", "q5_0"), ("q4_k", "bf16"), ("bf16", "q8_0")]
)
def test_the_two_weights_may_differ_in_format(level, first, second):
    random = np.random.default_rng(1)
    gate_up, down = experts(random, first, 3, 256, 96, second)
    ids, weights = routing(random, 40, 3, 2)
    x = random.normal(size=(40, 256)).astype(TYPES["bf16"])
    got = lo.moe(x, gate_up.packed, down.packed, ids.astype(np.int32), weights)
    assert error_of(got, exact_moe(x, gate_up.values, down.values, ids, weights)) < 2 * INT8_ERROR


@pytest.mark.parametrize("hidden", [1, 15, 16, 33, 50])
def test_gated_mlp_with_a_limit(level, hidden):
    random = np.random.default_rng(hidden)
    gate_up, down = (
        random_weight(random, "fp32", shape) for shape in ((2 * hidden, 70), (70, hidden))
    )
    x = random.normal(0, 5, (3, 45, 70)).astype(np.float32)
    rows, one = x.reshape(-1, 70), np.ones((135, 1))
    for limit in (None, 0.7):
        expected = exact_moe(
            rows, gate_up.values[None], down.values[None], 0 * one, one, limit or np.inf
        )
        got = lo.gated_mlp(x, gate_up.packed, down.packed, limit=limit)
        assert error_of(got, expected.reshape(x.shape)) < 2 * EXACT_ERRORS["fp32"]


@pytest.mark.parametrize("source", ["q4_0", "bf16"])
def test_int8_bits_do_not_depend_on_the_batch(level, source):
    random = np.random.default_rng(2)
    weights = [each.packed for each in experts(random, source, 4, 64, 32)]
    ids, shares = routing(random, 2100, 4, 3)  # two waves
    x = random.normal(size=(2100, 64)).astype(np.float32)
    whole = lo.moe(x, *weights, ids, shares, activations="int8")
    for part in (slice(1), slice(30, 50), slice(2040, None)):
        got = lo.moe(x[part], *weights, ids[part], shares[part], activations="int8")
        assert same_bits(got, whole[part])


@pytest.mark.parametrize("source", ["q4_0", "bf16"])
def test_nan_spoils_only_its_token_and_a_skipped_pair_spoils_nothing(level, source):
    random = np.random.default_rng(3)
    weights = [each.packed for each in experts(random, source, 2, 64, 32)]
    x = random.normal(size=(20, 64)).astype(np.float32)
    ids, shares = np.tile([0, 1, -1], (20, 1)), np.ones((20, 3), np.float32)
    ids[5] = -7
    clean = lo.moe(x, *weights, ids, shares, limit=3)
    x[[4, 5], 9] = shares[:, 2] = np.nan
    got = lo.moe(x, *weights, ids, shares, limit=3)
    assert np.isnan(got[4]).all()
    assert not got[5].any()
    assert same_bits(np.delete(got, 4, 0), np.delete(clean, 4, 0))


GATE_UP, DOWN = (each.packed for each in experts(np.random.default_rng(4), "q8_0", 4, 64, 32))
X, IDS, SHARES = np.ones((3, 64), np.float32), np.zeros((3, 2), int), np.ones((3, 2), np.float32)


def test_empty_calls():
    assert lo.moe(X[:0], GATE_UP, DOWN, IDS[:0], SHARES[:0]).shape == (0, 64)
    assert not lo.moe(X, GATE_UP, DOWN, IDS[:, :0], SHARES[:, :0]).any()
    assert not lo.moe(X, GATE_UP, DOWN, IDS - 1, SHARES).any()
    assert [each.shape for each in lo.route(X[:0], 2)] == [(0, 2)] * 2


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"expert_ids": np.array([[0, 1], [2, 3], [0, 4]])}, IndexError, "ids below 4, got 4"),
        ({"expert_ids": IDS[:2]}, ValueError, r"expert_ids: expected shape \[3, 2\]"),
        ({"expert_ids": SHARES}, TypeError, "expert_ids: expected a tensor of int32"),
        ({"expert_weights": SHARES[:, :1]}, ValueError, "expert_weights: expected shape"),
        ({"x": X[:, :32]}, ValueError, "x: expected a last axis of 64"),
        ({"down": GATE_UP}, ValueError, r"down: expected \[E, D, I\] = \[4, 64, 32\]"),
        ({"gate_up": lo.PackedWeight.pack(X)}, ValueError, "gate_up: expected an even number"),
        ({"limit": -1}, ValueError, "limit: expected a positive number"),
    ],
)
def test_bad_arguments_are_refused_before_any_write(changes, kind, message):
    given = {"x": X, "gate_up": GATE_UP, "down": DOWN, "expert_ids": IDS, "expert_weights": SHARES}
    out = np.full_like(X, 7)
    with pytest.raises(kind, match=message):
        lo.moe(**given | changes, out=out)
    assert (out == 7).all()


def test_gated_mlp_refuses_experts():
    with pytest.raises(ValueError, match="gate_up: expected one matrix, got 4"):
        lo.gated_mlp(X, GATE_UP, DOWN)


GROUPED = {"groups": 8, "top_groups": 3}
ROUTERS = [
    ("deepseek_v2", {"topk_method": "greedy"}, {}),
    ("deepseek_v2", {"topk_method": "group_limited_greedy"}, GROUPED | {"group_score": "max"}),
    ("deepseek_v3", {"norm_topk_prob": True}, GROUPED | {"scoring": "sigmoid", "normalize": True}),
    ("deepseek_v32", {"norm_topk_prob": False}, GROUPED | {"scoring": "sigmoid"}),
    ("glm4_moe_lite", {"n_group": 1, "topk_group": 1}, {"scoring": "sigmoid", "normalize": True}),
    ("mistral4", {"norm_topk_prob": True}, GROUPED | {"normalize": True}),
    ("longcat_flash", {"moe_topk": 6, "zero_expert_num": 16}, {}),
    ("deepseek_v4", {}, {"scoring": "sqrt_softplus", "normalize": True}),
]


@pytest.mark.parametrize(("family", "settings", "options"), ROUTERS)
def test_route_selects_as_transformers_does(family, settings, options, seeded_inference):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    names = [name for name in vars(module) if name.lower().endswith("topkrouter")]
    if not names:
        pytest.skip(f"transformers {transformers.__version__} routes {family} inside its layer")
    config = transformers.AutoConfig.for_model(family)
    config.update({"hidden_size": 32, "n_routed_experts": 64, "num_experts_per_tok": 6})
    config.update({"n_group": 8, "topk_group": 3, "routed_scaling_factor": 2.5} | settings)
    router = getattr(module, names[0])(config)
    for parameter in router.parameters():
        parameter.normal_(0, 0.3)
    bias = getattr(router, "e_score_correction_bias", None)
    if bias is not None:
        bias.normal_(-0.5, 0.05)  # Negative sums show whether other groups are masked with 0.
    logits, weights, ids = router(torch.randn(500, 32))
    got_ids, got_weights = lo.route(logits, 6, bias, scale=2.5, **options)
    order, got_order = ids.argsort(), got_ids.argsort()
    assert torch.equal(got_ids.gather(1, got_order), ids.gather(1, order))
    torch.testing.assert_close(
        got_weights.gather(1, got_order), weights.gather(1, order), rtol=1e-6, atol=0
    )


def test_route_puts_the_best_first_and_of_equals_the_lowest():
    logits = np.array([[1, 3, 3, -np.inf, 2, 3], [0, 0, np.nan, 0, 0, 0]], np.float16)
    ids, weights = lo.route(logits, 4, scoring="sigmoid")
    assert ids.tolist() == [[1, 2, 5, 4], [2, 0, 1, 3]]
    assert np.isnan(weights).tolist() == [[False] * 4, [True, False, False, False]]
    assert np.isnan(lo.route(logits, 2)[1][1]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 0}, "top_k: expected 1 to 64"),
        ({"top_k": 9, "groups": 16, "top_groups": 2}, "top_k: expected 1 to 8"),
        ({"top_k": 1, "groups": 5}, "groups: expected a divisor of the 64"),
        ({"top_k": 1, "top_groups": 2}, "top_groups: expected 1 to 1"),
        ({"top_k": 1, "bias": X[0, :3]}, r"bias: expected shape \[64\]"),
        ({"top_k": 1, "scoring": "tanh"}, "scoring: expected"),
        ({"top_k": 1, "scale": np.inf}, "scale: expected a finite number"),
    ],
)
def test_route_names_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        lo.route(X, **options)

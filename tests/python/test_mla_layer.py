"""mla_prolog and mla_epilog, against float64 on independently decoded weights."""

from types import SimpleNamespace

import numpy as np
import pytest

import latentops as lo
from weight_cases import EXACT_ERRORS, INT8_ERROR, TYPES, error_of, random_weight, same_bits

HIDDEN, RANK, HEADS, NOPE, ROPE, VALUE, LATENT = 96, 64, 3, 32, 16, 64, 128
EPSILONS = {"q_epsilon": 0.03, "kv_epsilon": 0.2}


def weight_of(random, source, shape):
    if source == "plain":
        values = random.normal(0, 0.05, shape).astype(np.float32)
        return values, values.astype(np.float64)
    weight = random_weight(random, source, shape)
    return weight.packed, weight.values.astype(np.float64)


def layer_of(source="fp32", is_low_rank=True, is_split=False, tokens=5, dtype=np.float32):
    random = np.random.default_rng(tokens)
    shapes = {
        "q_b": (HEADS * (NOPE + ROPE), RANK if is_low_rank else HIDDEN),
        "kv_a": (LATENT + ROPE, HIDDEN),
        "kv_b": (HEADS, LATENT, NOPE) if is_split else (HEADS * (NOPE + VALUE), LATENT),
    } | ({"q_a": (RANK, HIDDEN)} if is_low_rank else {})
    weights = {name: weight_of(random, source, shape) for name, shape in shapes.items()}
    sizes = {"kv_gamma": LATENT} | ({"q_gamma": RANK} if is_low_rank else {})
    gammas = {name: random.uniform(0.5, 1.5, size).astype(dtype) for name, size in sizes.items()}
    angles = np.tile(random.uniform(0, 6, (tokens, ROPE // 2)), 2).astype(np.float32)
    return SimpleNamespace(
        x=random.normal(size=(tokens, HIDDEN)).astype(dtype),
        slots=random.permutation(128)[:tokens],
        angles=(np.cos(angles), np.sin(angles)),
        keywords={name: w[0] for name, w in weights.items()} | gammas | EPSILONS | {"heads": HEADS},
        exact={name: w[1] for name, w in weights.items()} | gammas,
    )


def norm(x, gamma, epsilon):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * gamma.astype(np.float64)


def rotated(x, cos, sin):
    """pairs_to_halves"""
    a, b, half = x[..., 0::2], x[..., 1::2], ROPE // 2
    cos, sin = cos[..., :half], sin[..., :half]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def defined_prolog(layer):
    x, w, (cos, sin) = layer.x.astype(np.float64), layer.exact, layer.angles
    source = norm(x @ w["q_a"].T, w["q_gamma"], EPSILONS["q_epsilon"]) if "q_a" in w else x
    q, kv = (source @ w["q_b"].T).reshape(len(x), HEADS, -1), x @ w["kv_a"].T
    kv_b = w["kv_b"]
    keys = kv_b.swapaxes(1, 2) if kv_b.ndim == 3 else kv_b.reshape(HEADS, -1, LATENT)[:, :NOPE]
    return (
        np.einsum("thn,hnv->thv", q[..., :NOPE], keys),
        rotated(q[..., NOPE:], cos[:, None], sin[:, None]),
        norm(kv[:, :LATENT], w["kv_gamma"], EPSILONS["kv_epsilon"]),
        rotated(kv[:, LATENT:], cos, sin),
    )


def new_cache(format="fp32"):
    return lo.LatentCache.allocate(8, 16, LATENT, ROPE, format=format)


def prolog(layer, cache, **changes):
    given = {"x": layer.x, "slots": layer.slots} | dict(
        zip(("cos", "sin"), layer.angles, strict=True)
    )
    return lo.mla_prolog(cache=cache, **given | layer.keywords | changes)


@pytest.mark.parametrize("source", ["plain", "bf16", "q4_0", "q8_0", "fp8_block"])
@pytest.mark.parametrize("is_low_rank", [False, True])
@pytest.mark.parametrize("is_split", [False, True])
def test_the_prolog_is_its_definition(isa, source, is_low_rank, is_split):
    for tokens, name in zip([1, 3, 70, 2], [*TYPES, "fp32"], strict=True):
        layer = layer_of(source, is_low_rank, is_split, tokens, TYPES[name])
        # A query passes through three products, and in 16 bits is rounded after each stage.
        for activations, bound in {"exact": EXACT_ERRORS[name], "int8": INT8_ERROR}.items():
            cache = new_cache(name)
            queries = prolog(layer, cache, activations=activations)
            assert [q.dtype for q in queries] == [TYPES[name]] * 2
            got = *queries, *lo.cache_read(cache, layer.slots)
            for part, expected in zip(got, defined_prolog(layer), strict=True):
                assert error_of(part, expected) < 2 * bound
            assert not lo.cache_read(cache, np.setdiff1d(np.arange(128), layer.slots))[0].any()


@pytest.mark.parametrize("source", ["plain", "fp16", "q4_0", "q5_0"])
@pytest.mark.parametrize("shape", [(HEADS * (NOPE + VALUE), LATENT), (HEADS, VALUE, LATENT)])
def test_the_epilog_is_its_definition(isa, source, shape):
    random = np.random.default_rng(0)
    (kv_b, kv_b_values), (o, o_values) = (
        weight_of(random, source, each) for each in (shape, (HIDDEN, HEADS * VALUE))
    )
    for tokens, name in zip([1, 4, 70], TYPES, strict=True):
        x = random.normal(size=(tokens, HEADS, LATENT)).astype(TYPES[name])
        projections = kv_b_values.reshape(HEADS, -1, LATENT)[:, -VALUE:]
        heads = np.einsum("thv,hdv->thd", x.astype(np.float64), projections)
        expected = heads.reshape(tokens, -1) @ o_values.T
        out = lo.mla_epilog(x, kv_b, o, activations="exact")
        assert out.dtype == x.dtype
        assert error_of(out, expected) < 2 * EXACT_ERRORS[name]
        wide = lo.mla_epilog(x, kv_b, o, activations="int8", dtype="fp32")
        assert wide.dtype == np.float32
        assert error_of(wide, expected) < 2 * INT8_ERROR


@pytest.mark.parametrize(
    ("format", "x_type", "expected"),
    [("bf16", "fp32", "bf16"), ("fp32", "bf16", "fp32"), ("int8_tiled", "fp16", "fp32")],
)
def test_the_queries_suit_the_cache(format, x_type, expected):
    layer, cache = layer_of(dtype=TYPES[x_type]), new_cache(format)
    layer.slots = np.arange(5)
    queries = prolog(layer, cache)
    assert [q.dtype for q in queries] == [TYPES[expected]] * 2
    lengths = np.array([5])
    out, _ = lo.mla_attention(
        *queries, cache, np.array([[0]]), lengths, scale=1, query_lens=lengths
    )
    assert error_of(out[0], np.tile(defined_prolog(layer)[2][0], (HEADS, 1))) < 0.02


def test_bits_do_not_depend_on_the_threads():
    layer, results = layer_of("q4_0", tokens=100), []
    for threads in (1, 3):
        lo.set_num_threads(threads)
        results.append((*prolog(layer, cache := new_cache()), *cache.tensors))
    assert all(map(same_bits, *results))


def test_no_tokens():
    assert [q.shape for q in prolog(layer_of(tokens=0), new_cache())] == [(0, 3, 128), (0, 3, 16)]


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": zeros(5, 95)}, ValueError, "x: expected a last axis of 96, the width of q_a"),
        ({"x": zeros(1, 5, 96)}, ValueError, r"x: expected shape \[T, D\]"),
        ({"heads": 0}, ValueError, "heads: expected"),
        ({"heads": 5}, ValueError, "heads: expected .* q_b's 144 rows"),
        ({"heads": 12}, ValueError, "heads: expected .* at least the 16 that are rotated"),
        ({"q_a": None}, ValueError, "q_gamma: expected none without q_a"),
        ({"q_gamma": None}, ValueError, "q_gamma: expected a tensor"),
        ({"q_gamma": zeros(63)}, ValueError, r"q_gamma: expected shape \[64\]"),
        ({"q_b": zeros(144, 32)}, ValueError, r"q_b: expected shape \[144, 64\]"),
        ({"q_b": "w"}, TypeError, "q_b: expected a PackedWeight"),
        ({"kv_a": zeros(128, 96)}, ValueError, r"kv_a: expected shape \[144, 96\]"),
        ({"kv_gamma": zeros(128).astype(np.float16)}, TypeError, "kv_gamma: expected fp32"),
        ({"kv_b": zeros(288, 64)}, ValueError, r"kv_b: expected shape \[288, 128\]"),
        ({"kv_b": zeros(90, 128)}, ValueError, "kv_b: expected .* at least 32"),
        ({"kv_b": zeros(3, 32, 128)}, ValueError, r"kv_b: expected shape \[3, 128, 32\]"),
        ({"sin": zeros(4, 16)}, ValueError, r"sin: expected shape \[5, 16\]"),
        ({"kv_epsilon": -1}, ValueError, "kv_epsilon: expected"),
        ({"slots": np.array([0, 1, 2, 3, 128])}, IndexError, "slots: expected"),
        ({"out": (zeros(5, 3, 128), zeros(5, 3, 8))}, ValueError, "q_rope: expected"),
    ],
)
def test_a_bad_prolog_is_named_and_writes_nothing(changes, error, message):
    cache = new_cache()
    with pytest.raises(error, match=rf"\[mla_prolog\] {message}"):
        prolog(layer_of(), cache, **changes)
    assert not cache.tensors[0].any()


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 8), (12, 8), (5, 6)], r"x: expected shape \[T, H, Dv\]"),
        ([(1, 3, 8), (13, 8), (5, 6)], "kv_b: expected .* each of x's 3 heads"),
        ([(1, 3, 8), (12, 9), (5, 6)], "x: expected a last axis of 9"),
        ([(1, 3, 8), (12, 8), (5, 7)], "o: expected an equal share"),
        ([(1, 3, 8), (12, 8), (5, 15)], "o: expected .* at most 4"),
    ],
)
def test_a_bad_epilog_is_named(shapes, message):
    with pytest.raises(ValueError, match=rf"\[mla_epilog\] {message}"):
        lo.mla_epilog(*(zeros(*shape) for shape in shapes))

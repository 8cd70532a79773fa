"""linear and head_linear, against float64 on independently decoded weights."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest
import torch

import latentops as lo
from weight_cases import (
    EXACT_ERRORS,
    GGUF,
    INT8_ERROR,
    SOURCES,
    TYPES,
    WITH_CODES,
    error_of,
    from_gguf,
    from_scaled,
    random_blocks,
    random_weight,
    rounded,
    same_bits,
    step_of,
)

# Around each change of kernel, and of tile.
TOKENS = [1, 2, 3, 4, 5, 6, 7, 11, 12, 17, 33, 65, 100]


def random_shape(random, source):
    step = step_of(source)
    return int(random.integers(40, 150)), step * int(random.integers(1, 1300 // step + 1))


@pytest.mark.parametrize("source", SOURCES)
def test_products_are_within_their_bounds(level, source):
    random = np.random.default_rng(0)
    for tokens in TOKENS:
        weight = random_weight(random, source, random_shape(random, source))
        rows, columns = weight.packed.shape
        for name, dtype in TYPES.items():
            x = random.normal(size=(tokens, columns)).astype(dtype)
            bias = random.normal(0, 0.1, rows).astype(dtype if tokens % 2 else np.float32)
            wide = weight.values.T.astype(np.float64)
            expected = x.astype(np.float64) @ wide + bias.astype(np.float64)
            exact = lo.linear(x, weight.packed, bias, activations="exact")
            int8 = lo.linear(x, weight.packed, bias, activations="int8")
            assert exact.dtype == int8.dtype == dtype
            assert error_of(exact, expected) < EXACT_ERRORS[name]
            assert error_of(int8, expected) < INT8_ERROR
            # Rounding x is all that "int8" may lose.
            assert error_of(int8, rounded(x) @ wide + bias.astype(np.float64)) < EXACT_ERRORS[name]
            assert same_bits(
                lo.linear(x, weight.packed, bias), int8 if source in WITH_CODES else exact
            )


NONLINEARITIES = {
    "none": lambda x: x,
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    "silu": torch.nn.functional.silu,
}


@pytest.mark.parametrize("nonlinearity", NONLINEARITIES)
def test_the_epilogue_is_within_the_bounds(level, nonlinearity):
    random = np.random.default_rng(11)
    for source, tokens, name in product(("fp32", "q8_0"), (1, 7, 101), TYPES):
        rows, dtype = int(random.integers(40, 150)), TYPES[name]
        weight = random_weight(random, source, (rows, 64))
        x = random.normal(size=(tokens, 64)).astype(dtype)
        sums = (rounded(x) if source in WITH_CODES else x).astype(np.float64) @ weight.values.T
        bias = random.normal(size=rows).astype(np.float32) if random.integers(3) else None
        residual = random.normal(size=sums.shape).astype(dtype) if random.integers(3) else None
        sums += sum(each.astype(np.float64) for each in (bias, residual) if each is not None)
        expected = NONLINEARITIES[nonlinearity](torch.from_numpy(sums)).numpy()
        got = lo.linear(x, weight.packed, bias, residual=residual, nonlinearity=nonlinearity)
        assert error_of(got, expected) < EXACT_ERRORS[name]


def test_the_epilogue_rounds_once(level):
    """The product is 257, which bf16 does not have."""
    x, weight, residual = (
        torch.tensor([values], dtype=torch.bfloat16) for values in ([256, 1], [1, 1], [-256])
    )
    assert lo.linear(x, weight, residual=residual, nonlinearity="relu").item() == 1


@pytest.mark.parametrize("nonlinearity", NONLINEARITIES)
def test_nan_passes_through_the_epilogue(level, nonlinearity):
    residual = np.zeros((3, 24), np.float32)
    residual[1, 17] = np.nan
    got = lo.linear(X[0], WEIGHT, residual=residual, nonlinearity=nonlinearity)
    assert np.array_equal(np.isnan(got), np.isnan(residual))


def test_a_residual_may_have_any_strides():
    random = np.random.default_rng(12)
    weight = random_weight(random, "fp32", (70, 8)).packed
    x = random.normal(size=(3, 700, 8)).astype(np.float32)  # two waves of tokens
    room = random.normal(size=(3, 701, 72)).astype(np.float32)
    for residual in (
        room[:, 1:, 2:],
        room[::-1, :700, 69::-1],
        np.asfortranarray(room[:, 1:, 2:]),
        np.broadcast_to(room[0, 1:, 2:], (3, 700, 70)),
        np.broadcast_to(room[:, 1:, :1], (3, 700, 70)),
    ):
        assert same_bits(lo.linear(x, weight, residual=residual), lo.linear(x, weight) + residual)


@pytest.mark.parametrize("source", ["fp32", "bf16", "q4_0"])
def test_a_very_long_sum_keeps_its_bound(level, source):
    random = np.random.default_rng(1)
    weight = random_weight(random, source, (20, 2**17))
    for tokens in (1, 65):
        x = random.normal(size=(tokens, 2**17)).astype(np.float32)
        got = lo.linear(x, weight.packed, activations="exact")
        assert error_of(got, x.astype(np.float64) @ weight.values.T) < EXACT_ERRORS["fp32"]


@pytest.mark.parametrize("source", GGUF)
def test_integer_sums_at_their_largest_do_not_overflow(level, source):
    """Row r has r in each byte of its codes, so some row has each extreme code throughout."""
    blocks = random_blocks(np.random.default_rng(2), source, (256, 512))
    codes = {
        "q4_k": slice(4, None),
        "q5_k": slice(4, None),
        "q6_k": slice(208),
        "mxfp4": slice(1, None),
    }
    blocks[..., codes.get(source, slice(2, None))] = np.arange(256)[:, None, None]
    weight = from_gguf(source, blocks)
    signs = np.array([[1, 1], [-1, -1], [1, -1]], np.float32)
    for tokens in (1, 2, 21):
        x = np.tile(signs, (7, 256))[:tokens]
        for each in (x, -x):
            difference = lo.linear(each, weight.packed) - each.astype(np.float64) @ weight.values.T
            assert np.all(np.abs(difference) <= 1e-5 * np.abs(weight.values).sum(1))


def test_every_fp16_scale(level):
    blocks = random_blocks(np.random.default_rng(3), "q8_0", (2**16, 32))
    blocks[:, 0, :2] = np.arange(2**16, dtype=np.uint16)[:, None].view(np.uint8)
    weight = from_gguf("q8_0", blocks)
    x = np.ones((1, 32), np.float32)
    is_finite = np.isfinite(weight.values).all(1)
    values = weight.values[is_finite].astype(np.float64)
    for activations in ("exact", "int8"):
        got = lo.linear(x, weight.packed, activations=activations)[0]
        assert np.array_equal(np.isfinite(got), is_finite)
        assert np.all(np.abs(got[is_finite] - values.sum(1)) <= 1e-5 * np.abs(values).sum(1))


def test_every_e8m0_scale(level):
    blocks = random_blocks(np.random.default_rng(4), "mxfp4", (253, 32))  # Larger ones overflow.
    blocks[:, 0, 0] = np.arange(253)
    weight = from_gguf("mxfp4", blocks)
    values = weight.values.astype(np.float64)
    for size, rows in ((2.0**-20, slice(64, None)), (2.0**20, slice(64))):
        got = lo.linear(np.full((1, 32), size, np.float32), weight.packed)[0] / np.float64(size)
        assert np.all((np.abs(got - values.sum(1)) <= 1e-5 * np.abs(values).sum(1))[rows])


def test_every_fp8_code(level):
    codes = np.zeros((256, 200), np.uint8)
    codes[np.arange(256), np.arange(256) % 200] = np.arange(256)
    scales = np.array([[1, 2], [4, 8]], np.float32)
    weight = from_scaled("fp8_block", codes.view(ml_dtypes.float8_e4m3fn), scales)
    for tokens, dtype in product((1, 9, 70), (np.float32, TYPES["bf16"])):
        got = lo.linear(np.ones((tokens, 200), dtype), weight.packed)
        np.testing.assert_array_equal(got[-1].astype(np.float32), weight.values.sum(1))


def test_each_fp8_code_among_ordinary_ones(level):
    """Blocks without a zero, a subnormal number or NaN take a shorter way."""
    codes = np.full((256 * 32, 32), 0x08, np.uint8)
    codes[np.arange(256) * 32 + 3, np.arange(256) % 32] = np.arange(256)
    weight = from_scaled(
        "fp8_block", codes.view(ml_dtypes.float8_e4m3fn), np.ones((64, 1), np.float32)
    )
    np.testing.assert_array_equal(weight.packed.unpack(), weight.values)
    for tokens in (1, 4, 5, 70):
        got = lo.linear(np.ones((tokens, 32), np.float32), weight.packed)
        np.testing.assert_array_equal(got[-1], weight.values.sum(1))


@pytest.mark.parametrize("source", ["bf16", "fp8_block", "q4_0", "q4_k", "q6_k"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_or_infinity_spoils_only_its_row(level, source, bad):
    random = np.random.default_rng(5)
    weight = random_weight(random, source, (50, 256)).packed
    for tokens in (3, 20, 70):
        x = random.normal(size=(tokens, 256)).astype(np.float32)
        spoilt = x.copy()
        spoilt[1, 100] = bad
        for activations in ("exact", "int8"):
            got, clean = (lo.linear(each, weight, activations=activations) for each in (spoilt, x))
            assert not np.isfinite(got[1]).any()
            assert same_bits(np.delete(got, 1, 0), np.delete(clean, 1, 0))


@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_rounding_follows_the_size_of_x(level, size):
    random = np.random.default_rng(6)
    weight = random_weight(random, "q4_k", (40, 256))
    x = (random.normal(size=(2, 256)) * size).astype(np.float32)
    got = lo.linear(x, weight.packed)
    assert (
        error_of(got, x.astype(np.float64) @ weight.values.T) < INT8_ERROR
        if size
        else not got.any()
    )


@pytest.mark.parametrize("source", SOURCES)
def test_int8_bits_do_not_depend_on_the_batch(level, source):
    random = np.random.default_rng(7)
    weight = random_weight(random, source, (70, 512)).packed
    x = random.normal(size=(135, 512)).astype(np.float32)
    whole = lo.linear(x, weight, activations="int8")
    for part in (slice(1), slice(7, 10), slice(20, 36), slice(134, None)):
        assert same_bits(lo.linear(x[part], weight, activations="int8"), whole[part])


@pytest.mark.parametrize("source", ["bf16", "q4_k"])
def test_any_axes_and_strides_give_the_same_bits(source):
    random = np.random.default_rng(8)
    weight = random_weight(random, source, (37, 256)).packed
    x = random.normal(size=(256, 3, 1400)).astype(np.float32).T[::-1]  # three waves of tokens
    bias = random.normal(size=74).astype(np.float32)[::2]
    room = np.zeros((1400, 3, 40), np.float32)
    out = room[..., 1:38]
    assert lo.linear(x, weight, bias, out=out) is out
    dense = lo.linear(x.reshape(-1, 256).copy(), weight, bias.copy())
    assert same_bits(out.reshape(-1, 37), dense)
    assert not room[..., [0, 38, 39]].any()
    assert (
        error_of(dense, x.reshape(-1, 256) @ weight.unpack().T.astype(np.float64) + bias)
        < INT8_ERROR
    )
    assert lo.linear(x[0, 0], weight).shape == (37,)


@pytest.mark.parametrize("format", ["fp16", "q8_0"])
def test_empty_sizes(format):
    def result(tokens, rows, columns):
        weight = lo.PackedWeight.pack(np.ones((rows, columns), np.float32), format)
        return lo.linear(np.ones((tokens, columns), np.float32), weight, np.ones(rows, np.float32))

    assert result(0, 5, 32).shape == (0, 5)
    assert result(3, 0, 32).shape == (3, 0)
    assert result(3, 5, 0).tolist() == result(9, 5, 0)[:3].tolist() == [[1] * 5] * 3


@pytest.mark.parametrize("source", SOURCES)
def test_both_absorptions_from_one_packed_weight(level, source):
    random = np.random.default_rng(9)
    for tokens, heads, nope, value, rank, is_stacked in (
        (1, 4, 128, 128, 512, True),
        (5, 3, 24, 45, 256, True),
        (17, 2, 192, 20, 768, False),
        (140, 2, 7, 70, 256, True),
    ):
        shape = (heads * (nope + value), rank) if is_stacked else (heads, nope + value, rank)
        weight = random_weight(random, source, shape)
        keys, values = np.split(
            weight.values.reshape(heads, -1, rank).astype(np.float64), [nope], 1
        )
        q = random.normal(size=(heads, tokens, nope)).astype(np.float32).swapaxes(0, 1)
        absorbed = lo.head_linear(q, weight.packed, transposed=True)
        assert error_of(absorbed, np.einsum("thn,hnr->thr", q, keys)) < EXACT_ERRORS["fp32"]
        latent = random.normal(size=(tokens, heads, rank)).astype(np.float32)
        used = rounded(latent) if source in WITH_CODES else latent
        expanded = lo.head_linear(latent, weight.packed, first_row=nope)
        assert error_of(expanded, np.einsum("thr,hvr->thv", used, values)) < EXACT_ERRORS["fp32"]
        back = lo.head_linear(expanded, weight.packed, first_row=nope, transposed=True)
        assert error_of(back, np.einsum("thv,hvr->thr", expanded, values)) < EXACT_ERRORS["fp32"]


def test_a_nan_in_a_neighbouring_row_does_not_reach_a_head():
    values = np.ones((2, 10, 8), np.float32)
    values[:, [0, 1, 9]] = np.nan
    weight = lo.PackedWeight.pack(values.reshape(20, 8))
    got = lo.head_linear(np.ones((1, 2, 7), np.float32), weight, first_row=2, transposed=True)
    assert (got == 7).all()
    assert (lo.head_linear(got, weight, first_row=2, rows=7) == 56).all()


WEIGHT = lo.PackedWeight.pack(np.ones((24, 64), np.float32), "q4_0")
X = np.ones((2, 3, 64), np.float32)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: lo.linear(X[..., :63], WEIGHT), ValueError, "x: expected a last axis of 64"),
        (lambda: lo.linear(X[0, 0, 0, ...], WEIGHT), ValueError, "x: expected a last axis of 64"),
        (lambda: lo.linear(X.astype(np.float64), WEIGHT), TypeError, "x: expected a tensor of"),
        (lambda: lo.linear(X, X[0, 0]), TypeError, "weight: expected a PackedWeight"),
        (lambda: lo.linear(X, lo.PackedWeight.pack(X)), ValueError, "weight: expected one matrix"),
        (lambda: lo.linear(X, WEIGHT, X[0, 0]), ValueError, r"bias: expected shape \[24\]"),
        (lambda: lo.linear(X, WEIGHT, activations="fp8"), ValueError, "activations: expected"),
        (lambda: lo.linear(X, WEIGHT, residual=X), ValueError, r"residual: .* \[2, 3, 24\]"),
        (
            lambda: lo.linear(X, WEIGHT, residual=X[..., :24].astype(np.float16)),
            TypeError,
            "residual: expected",
        ),
        (lambda: lo.linear(X, WEIGHT, nonlinearity="tanh"), ValueError, "nonlinearity: expected"),
        (lambda: lo.linear(X, WEIGHT, out=X[..., :24]), ValueError, "out: expected no byte shared"),
        (lambda: lo.head_linear(X[0, 0], WEIGHT), ValueError, r"x: expected shape \[..., H"),
        (lambda: lo.head_linear(X[:, [0] * 5], WEIGHT), ValueError, "weight: .* x's 5 heads"),
        (lambda: lo.head_linear(X, lo.PackedWeight.pack(X[:1])), ValueError, "weight: .* 3 heads"),
        (lambda: lo.head_linear(X, WEIGHT, first_row=9), ValueError, "first_row: expected 0 to 8"),
        (lambda: lo.head_linear(X, WEIGHT, first_row="1"), TypeError, "first_row: expected"),
        (lambda: lo.head_linear(X, WEIGHT, first_row=2, rows=7), ValueError, "rows: .* 0 to 6"),
        (lambda: lo.head_linear(X, WEIGHT, transposed=True), ValueError, "rows: .* 0 to 8"),
        (lambda: lo.head_linear(X, WEIGHT, rows=8, transposed=True), ValueError, "x: .* of 8"),
        (
            lambda: lo.head_linear(X[..., :8], WEIGHT, transposed=True, activations="int8"),
            ValueError,
            "activations: expected",
        ),
    ],
)
def test_bad_arguments_are_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_torch_ops_checks_the_bytes_against_the_format():
    x = torch.ones(2, 64)
    data, format, rows, columns = WEIGHT.arguments(x)
    assert torch.equal(
        torch.ops.latentops.linear(x, data, format, rows, columns), lo.linear(x, WEIGHT)
    )
    with pytest.raises(ValueError, match=r"weight: expected shape .* for 24 x 64 in q8_0"):
        torch.ops.latentops.linear(x, data, "q8_0", rows, columns)
    with pytest.raises(ValueError, match="weight: expected at most"):
        torch.ops.latentops.linear(x, data, format, -1, columns)


def test_a_layer_compiles_whole_for_any_number_of_tokens():
    random = np.random.default_rng(10)
    shapes = [(8, 64), (4, 64, 64), (4, 64, 32), (64, 64), (64, 32), (64, 32)]
    router, gate_up, down, shared_up, shared_down, heads = (
        random_weight(random, "q4_0", shape).packed for shape in shapes
    )

    def layer(x):
        ids, weights = lo.route(lo.linear(x, router)[:, :4], 2, normalize=True)
        x = lo.moe(x, gate_up, down, ids, weights) + lo.gated_mlp(
            x, shared_up, shared_down, limit=7
        )
        absorbed = lo.head_linear(x.view(-1, 4, 16), heads, transposed=True)
        return lo.head_linear(absorbed, heads, first_row=3)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    x = torch.randn(9, 64)
    assert torch.equal(compiled(x[:5].clone()), layer(x[:5]))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(x), layer(x))

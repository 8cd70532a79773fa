"""Products with float tensors that are read in place, and embeddings."""

from itertools import product

import numpy as np
import pytest
import torch

import latentops as lo
from weight_cases import (
    EXACT_ERRORS,
    SOURCES,
    TYPES,
    error_of,
    random_weight,
    rounded,
    same_bits,
    step_of,
)


@pytest.mark.parametrize(("weight_type", "x_type"), list(product(TYPES, TYPES)))
def test_linear_reads_any_rows_in_place(isa, weight_type, x_type):
    random = np.random.default_rng(0)
    for tokens in (1, 2, 3, 4, 7, 32, 33, 200):
        rows, columns = int(random.integers(20, 150)), int(random.integers(1, 700))
        memory = np.full((2 * rows, columns + 9), np.nan, TYPES[weight_type])
        weight = memory[::2, 3 : 3 + columns]
        weight[...] = random.normal(size=weight.shape)
        x = random.normal(size=(tokens, columns)).astype(TYPES[x_type])
        expected = x.astype(np.float64) @ weight.astype(np.float64).T
        assert error_of(lo.linear(x, weight), expected) < EXACT_ERRORS[x_type]


@pytest.mark.parametrize("weight_type", TYPES)
def test_linear_reads_a_weight_at_any_address(isa, weight_type):
    random = np.random.default_rng(2)
    values = random.normal(size=(70, 45)).astype(TYPES[weight_type])
    moved = np.frombuffer(b"-" + values.tobytes(), values.dtype, offset=1).reshape(values.shape)
    for weight, tokens in product((moved, moved.T), (1, 40)):
        x = random.normal(size=(tokens, weight.shape[1])).astype(np.float32)
        expected = x.astype(np.float64) @ weight.astype(np.float64).T
        assert error_of(lo.linear(x, weight), expected) < EXACT_ERRORS["fp32"]


@pytest.mark.parametrize(("weight_type", "x_type"), list(product(TYPES, TYPES)))
def test_linear_reads_a_transposed_weight_in_place(isa, weight_type, x_type):
    random = np.random.default_rng(1)
    shapes = [(1, 6500, 11), (2, 1, 70), (3, 40, 2), (32, 500, 45), (33, 1, 9), (200, 150, 301)]
    shapes += [(tokens, *random.integers(20, 400, 2)) for tokens in (1, 4, 5, 33)]
    for tokens, rows, columns in shapes:
        memory = np.full((2 * columns, rows + 9), np.nan, TYPES[weight_type])
        weight = memory[::2, 3 : 3 + rows].T
        weight[...] = random.normal(size=weight.shape)
        x, bias, residual = (
            random.normal(size=shape).astype(TYPES[x_type])
            for shape in [(tokens, columns), rows, (tokens, rows)]
        )
        sums = x.astype(np.float64) @ weight.astype(np.float64).T
        sums += bias.astype(np.float64) + residual.astype(np.float64)
        got = lo.linear(x, weight, bias, residual=residual, nonlinearity="relu")
        assert error_of(got, np.maximum(sums, 0)) < EXACT_ERRORS[x_type]


def test_a_very_long_sum_down_a_transposed_weight_keeps_its_bound(isa):
    random = np.random.default_rng(2)
    x, weight = (random.standard_normal(s, np.float32) for s in [(1, 2**17), (2**17, 20)])
    assert error_of(lo.linear(x, weight.T), x.astype(np.float64) @ weight) < EXACT_ERRORS["fp32"]


def test_a_transposed_weight_takes_rounded_x(isa):
    random = np.random.default_rng(3)
    x, weight = (random.standard_normal(s, np.float32) for s in [(3, 64), (64, 50)])
    got = lo.linear(x, weight.T, activations="int8")
    assert error_of(got, rounded(x) @ weight.astype(np.float64)) < EXACT_ERRORS["fp32"]


@pytest.mark.parametrize("format", ["fp32", "bf16", "q8_0"])
@pytest.mark.parametrize("name", TYPES)
def test_a_transposed_weight_packs_as_its_dense_copy(format, name):
    weight = np.random.default_rng(4).normal(size=(2, 288, 37)).astype(TYPES[name]).swapaxes(1, 2)
    got, expected = (lo.PackedWeight.pack(each, format) for each in (weight, weight.copy()))
    assert same_bits(got.unpack(), expected.unpack())


@pytest.mark.parametrize("name", ["fp32", "bf16"])
def test_x_gives_the_same_bits_in_place_as_copied(isa, name):
    """Two waves of tokens, and a result that is large enough to be prefetched."""
    random = np.random.default_rng(5)
    weight = random.normal(size=(1030, 32)).astype(TYPES[name])
    memory = np.full((2101, 40), np.nan, TYPES[name])
    x = memory[::-1, 3:35]
    x[...] = random.normal(size=x.shape)
    got = lo.linear(x, weight)
    assert same_bits(got, lo.linear(np.asfortranarray(x), weight))
    assert error_of(got, x.astype(np.float64) @ weight.astype(np.float64).T) < EXACT_ERRORS[name]


def test_only_linear_takes_a_transposed_weight():
    weight = np.zeros((8, 4), np.float32).T
    with pytest.raises(ValueError, match=r"\[head_linear\] weight: expected a dense last axis"):
        lo.head_linear(np.zeros((1, 1, 8), np.float32), weight)


def test_experts_and_heads_give_what_packed_ones_do(isa):
    random = np.random.default_rng(0)
    gate_up, down = (
        random.normal(0, 0.2, s).astype(np.float32) for s in [(3, 42, 50), (3, 50, 21)]
    )
    packed = [lo.PackedWeight.pack(each) for each in (gate_up, down)]
    for tokens in (1, 5, 90):
        x = random.normal(size=(tokens, 3, 50)).astype(np.float32)
        routing = random.integers(0, 3, (tokens, 2)), np.ones((tokens, 2), np.float32)
        got, expected = (lo.moe(x[:, 0], *each, *routing) for each in ((gate_up, down), packed))
        assert error_of(got, expected) < 1e-5
        assert error_of(lo.head_linear(x, gate_up), np.einsum("thk,hnk->thn", x, gate_up)) < 1e-5
        turned = lo.head_linear(x, down, transposed=True)
        assert error_of(turned, np.einsum("thn,hnk->thk", x, down)) < 1e-5


def test_a_parameter_gives_a_result_that_refuses_backward():
    layer = torch.nn.Linear(8, 4)
    out = lo.linear(torch.ones(2, 8), layer.weight, layer.bias)
    torch.testing.assert_close(out, layer(torch.ones(2, 8)))
    with pytest.raises(RuntimeError, match="has no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("weight", "error", "message"),
    [
        (np.zeros((4, 16), np.float32)[:, ::2], ValueError, "dense rows or dense columns"),
        (np.zeros((4, 8), np.float32)[::-1], ValueError, "no negative stride"),
        (np.zeros((4, 8), np.uint8), TypeError, "fp16, bf16 or fp32"),
        (np.zeros((4, 8)), TypeError, ""),
        (np.zeros((1, 1, 4, 8), np.float32), ValueError, r"shape \[N, K\] or \[E, N, K\]"),
        (np.zeros((2, 4, 8), np.float32), ValueError, "one matrix"),
    ],
)
def test_a_weight_that_cannot_be_read_in_place(weight, error, message):
    with pytest.raises(error, match=rf"\[linear\] weight: expected .*{message}"):
        lo.linear(np.zeros((2, 8), np.float32), weight)


@pytest.mark.parametrize("source", SOURCES)
def test_an_embedding_is_the_decoded_row(isa, source):
    weight = random_weight(np.random.default_rng(0), source, (37, 768 + step_of(source) % 32))
    ids = np.array([36, 0, 17, 17])
    np.testing.assert_allclose(
        lo.embedding(ids, weight.packed), weight.values[ids], rtol=1e-6, atol=1e-8
    )
    assert same_bits(
        lo.embedding(ids, weight.values, dtype="fp16"), weight.values[ids].astype(np.float16)
    )


@pytest.mark.parametrize("id", [-1, 4])
def test_an_id_outside_the_table(id):
    with pytest.raises(IndexError, match=rf"\[embedding\] ids: expected .* 4 rows, got {id}"):
        lo.embedding(np.array([0, id]), np.zeros((4, 8), np.float32))

"""Products with float tensors that are read in place, and embeddings."""

from itertools import product

import numpy as np
import pytest
import torch

import latentops as lo
from weight_cases import EXACT_ERRORS, SOURCES, TYPES, error_of, random_weight, same_bits, step_of


@pytest.mark.parametrize(("weight_type", "x_type"), list(product(TYPES, TYPES)))
def test_linear_reads_any_rows_in_place(isa, weight_type, x_type):
    random = np.random.default_rng(0)
    for tokens in (1, 2, 3, 4, 7, 32, 33, 100):
        rows, columns = int(random.integers(20, 150)), int(random.integers(1, 700))
        memory = np.full((2 * rows, columns + 9), np.nan, TYPES[weight_type])
        weight = memory[::2, 3 : 3 + columns]
        weight[...] = random.normal(size=weight.shape)
        x = random.normal(size=(tokens, columns)).astype(TYPES[x_type])
        expected = x.astype(np.float64) @ weight.astype(np.float64).T
        assert error_of(lo.linear(x, weight), expected) < EXACT_ERRORS[x_type]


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
        (np.zeros((8, 4), np.float32).T, ValueError, "a dense last axis"),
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

"""torch_npu's indexer and sparse attention: layouts, modes and refusals."""

from itertools import accumulate

import pytest
import torch

from latentops import torch_npu
from npu_definitions import (
    assert_close,
    attention,
    causal,
    in_pages,
    ints,
    refused,
    scores_of,
    seeded,  # noqa: F401
)

INDEXER, ATTEND = torch_npu.npu_lightning_indexer, torch_npu.npu_sparse_flash_attention
NEW, LENGTHS, HEADS, WIDTH, ROTARY, TOP_K = [3, 1, 2], [11, 0, 4], 4, 32, 16, 5
TABLE = ints([[4, 0, 2], [-1, -1, -1], [1, -1, -1]])
LAYOUTS = [("TND", "PA_BSND"), ("BSND", "PA_BSND"), ("TND", "TND"), ("BSND", "BSND")]


def laid_out(sequences, layout, filler=0):
    if layout == "PA_BSND":
        return in_pages(sequences, TABLE, 4)
    if layout == "TND":
        return torch.cat(sequences)
    return torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=filler)


def batch(of_query, of_key, suffix):
    return {
        "actual_seq_lengths_query": ints([*accumulate(NEW)] if of_query == "TND" else NEW),
        f"actual_seq_lengths_{suffix}": ints(
            [*accumulate(LENGTHS)] if of_key == "TND" else LENGTHS
        ),
        "block_table": TABLE if of_key == "PA_BSND" else None,
        "layout_query": of_query,
        f"layout_{suffix}": of_key,
    }


def indexer_case(of_query="TND", of_key="PA_BSND"):
    q, k = [torch.randn(n, 16, WIDTH) for n in NEW], [torch.randn(n, 1, WIDTH) for n in LENGTHS]
    weights = [torch.randn(n, 16) for n in NEW]
    call = {"query": laid_out(q, of_query), "key": laid_out(k, of_key), "sparse_count": TOP_K}
    call |= {"weights": laid_out(weights, of_query), **batch(of_query, of_key, "key")}
    return call, zip(q, k, weights, strict=True)


@pytest.mark.parametrize("mode", [0, 3])
@pytest.mark.parametrize(("of_query", "of_key"), LAYOUTS)
def test_the_indexer(of_query, of_key, mode):
    call, sequences = indexer_case(of_query, of_key)
    values, positions = [], []
    for q, k, weights in sequences:
        scores = (scores_of(q, k, 1).relu() * weights[..., None]).sum(1)
        scores = scores.masked_fill(~causal(len(q), len(k)) & (mode == 3), -torch.inf)
        best = torch.nn.functional.pad(scores, (0, TOP_K), value=-torch.inf)[:, None].topk(TOP_K)
        values.append(best.values.float())
        positions.append(best.indices.masked_fill(best.values.isinf(), -1).int())
    chosen, unwanted = INDEXER(**call, sparse_mode=mode)
    torch.testing.assert_close(chosen, laid_out(positions, of_query, -1))
    assert unwanted.shape == (0,)
    _, scores = INDEXER(**call, sparse_mode=mode, return_value=True)
    torch.testing.assert_close(scores, laid_out(values, of_query, -torch.inf), atol=1e-4, rtol=1e-5)


def attention_case(of_query="TND", of_key="PA_BSND", dtype=torch.float32):
    q = [torch.randn(n, HEADS, WIDTH + ROTARY).to(dtype) for n in NEW]
    k = [torch.randn(n, 1, WIDTH + ROTARY).to(dtype) for n in LENGTHS]
    # Some entries lie past the sequence's end, and each list stops before its last entry.
    listed = [torch.stack([torch.randperm(12)[:7] for _ in range(n)])[:, None].int() for n in NEW]
    for each in listed:
        each[..., 5] = -1
    call = dict(zip(("query", "query_rope"), laid_out(q, of_query).split(WIDTH, -1), strict=True))
    call |= dict(zip(("key", "key_rope"), laid_out(k, of_key).split(WIDTH, -1), strict=True))
    call |= {"value": call["key"], "sparse_indices": laid_out(listed, of_query), "scale_value": 0.2}
    return call | {"attention_mode": 2, **batch(of_query, of_key, "kv")}, zip(
        q, k, listed, strict=True
    )


@pytest.mark.parametrize(
    ("mode", "block", "dtype"),
    [(0, 1, torch.float32), (3, 1, torch.bfloat16), (3, 2, torch.float32)],
)
@pytest.mark.parametrize(("of_query", "of_key"), LAYOUTS)
def test_sparse_attention(of_query, of_key, mode, block, dtype):
    call, sequences = attention_case(of_query, of_key, dtype)
    outs, maxima, sums = [], [], []
    for q, k, listed in sequences:
        seen = (listed[..., :5].mT == torch.arange(len(k)) // block).any(1)
        seen &= causal(len(q), len(k)) | (mode == 0)
        outs.append(attention(q, k, k[..., :WIDTH], 0.2, seen)[0])
        scores = torch.nn.functional.pad(scores_of(q, k, 0.2, seen), (0, 1), value=-torch.inf)
        maxima.append(scores.amax(-1).float())
        sums.append((scores - maxima[-1][..., None]).exp().nan_to_num().sum(-1).float())
    call |= {"sparse_mode": mode, "sparse_block_size": block}
    out, *unwanted = ATTEND(**call | {"value": call["key"].clone()})
    assert_close(out, laid_out(outs, of_query))
    assert [each.shape for each in unwanted] == [(0,), (0,)]
    _, largest, total = ATTEND(**call, return_softmax_lse=True)
    for got, exact, filler in ((largest, maxima, -torch.inf), (total, sums, 0)):
        exact = laid_out(exact, of_query, filler).unsqueeze(-3)
        torch.testing.assert_close(got, exact, atol=1e-4, rtol=1e-2)


def test_sparse_attention_in_several_pieces(monkeypatch):
    call, _ = attention_case("BSND")
    whole = ATTEND(**call, return_softmax_lse=True)
    monkeypatch.setattr("latentops._sequences._SLOTS_AT_ONCE", 14)
    torch.testing.assert_close(ATTEND(**call, return_softmax_lse=True), whole)


@pytest.mark.parametrize(("op", "filler"), [(INDEXER, -1), (ATTEND, 0)])
def test_tokens_after_the_last_sequence_are_padding(op, filler):
    call, _ = indexer_case() if op is INDEXER else attention_case()
    whole, out = op(**call)[0], op(**call | {"actual_seq_lengths_query": ints([3, 4])})[0]
    assert torch.equal(out[:4], whole[:4])
    assert (out[4:] == filler).all()


def test_value_may_differ_from_key_in_rows_that_are_not_selected():
    call, _ = attention_case()
    value = call["key"].clone()
    value[3] = 5  # No sequence has this page.
    assert torch.equal(ATTEND(**call | {"value": value})[0], ATTEND(**call)[0])


def test_sinks_join_the_softmax():
    (call, _), sinks = attention_case(), torch.randn(HEADS)
    plain, largest, total = (x.double() for x in ATTEND(**call, return_softmax_lse=True))
    out, with_sink, total_with_sink = ATTEND(**call, return_softmax_lse=True, sinks=sinks)
    keys = largest.exp() * total
    assert_close(out, plain * (keys / (keys + sinks.exp()))[0, ..., None])
    assert_close(with_sink, largest.maximum(sinks))
    assert_close(with_sink.exp() * total_with_sink, keys + sinks.exp())


@pytest.mark.parametrize(
    ("op", "name", "value", "kind"),
    [
        *(
            (op, name, 7, ValueError)
            for op in (INDEXER, ATTEND)
            for name in ("pre_tokens", "next_tokens", "sparse_mode")
        ),
        *((op, "block_table", TABLE + 2, IndexError) for op in (INDEXER, ATTEND)),
        *((op, "block_table", None, TypeError) for op in (INDEXER, ATTEND)),
        *((op, "actual_seq_lengths_query", ints(NEW), ValueError) for op in (INDEXER, ATTEND)),
        *((op, "key", torch.zeros(6, 4, 2, WIDTH), ValueError) for op in (INDEXER, ATTEND)),
        (INDEXER, "layout_query", "BNSD", ValueError),
        (INDEXER, "layout_key", "BSND", ValueError),
        (INDEXER, "actual_seq_lengths_key", None, TypeError),
        (INDEXER, "sparse_count", 0, ValueError),
        (INDEXER, "weights", torch.zeros(6), ValueError),
        (ATTEND, "layout_kv", "BSND", ValueError),
        (ATTEND, "actual_seq_lengths_kv", ints([13, 0, 4]), IndexError),
        (ATTEND, "attention_mode", 0, ValueError),
        (ATTEND, "value", torch.zeros(6, 4, 1, WIDTH), ValueError),
        (ATTEND, "query_rope", None, TypeError),
        (ATTEND, "sparse_indices", torch.zeros(6, 7, dtype=torch.int32), ValueError),
        (ATTEND, "sparse_block_size", 0, ValueError),
        (ATTEND, "sparse_block_size", 129, ValueError),
        (ATTEND, "sinks", torch.zeros(HEADS + 1), ValueError),
    ],
)
def test_bad_calls(op, name, value, kind):
    call, _ = indexer_case() if op is INDEXER else attention_case()
    with refused(op, name, kind):
        op(**call | {name: value})

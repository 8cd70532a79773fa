"""The attention operators and the indexer against float64, and what they refuse."""

import mindspore as ms
import numpy as np
import pytest
from definitions import (
    BF16,
    FORMS,
    assert_close,
    attend,
    call,
    causal,
    dynamic,
    eager,
    joined,
    normal,
    step_of,
    tensor,
    tokens_of,
    ways,
)

import latentops.mindspore as ms_custom_ops
from support import wide

TABLE = np.int32([[4, 1, 6], [0, -1, 99], [5, 2, 99]])  # Unused entries may hold anything.
QUERIES, CONTEXTS = np.int32([3, 1, 2]), np.int32([40, 5, 17])
STARTS = [0, 3, 4, 6]


def mla_call(dtype=np.float16, heads=4):
    random = np.random.default_rng(0)
    return {
        "q_nope": normal(random, 6, heads, 64, dtype=dtype),
        "q_rope": normal(random, 6, heads, 32, dtype=dtype),
        "ctkv": normal(random, 7, 16, 1, 64, dtype=dtype),
        "k_rope": normal(random, 7, 16, 1, 32, dtype=dtype),
        "block_tables": TABLE,
        "q_seq_lens": QUERIES,
        "context_lens": CONTEXTS,
        "head_num": heads,
        "scale_value": 0.1,
    }


def exact_mla(given, is_causal):
    q, parts = joined(given["q_nope"], given["q_rope"]), []
    for b, length in enumerate(CONTEXTS):
        latent, rope = (tokens_of(given[name], TABLE[b], length) for name in ("ctkv", "k_rope"))
        is_visible = causal(QUERIES[b], length) | (not is_causal)
        parts.append(
            attend(q[STARTS[b] : STARTS[b + 1]], joined(latent, rope), latent, 0.1, is_visible)
        )
    return [np.concatenate(each) for each in zip(*parts, strict=True)]


def mask_of_tokens(dtype=np.float16, hidden=-10000):
    mask = np.zeros((6, 40), dtype)
    for b, length in enumerate(CONTEXTS):
        mask[STARTS[b] : STARTS[b + 1], :length] = hidden * ~causal(QUERIES[b], length)
    return mask


def in_form(given, form):
    number, convert = FORMS[form]
    return (
        given
        | {name: convert(given[name]) for name in ("ctkv", "k_rope")}
        | {"input_format": number}
    )


@pytest.mark.parametrize(
    ("wrap", "form", "dtype"),
    ways(("nz columns", BF16), ("nd", np.float32), ("nz rows", np.float16), ("nz heads", BF16)),
)
def test_mla_in_each_layout(wrap, form, dtype):
    given = mla_call(dtype)
    out, lse = call(wrap, "mla", in_form(given, form))
    exact_out, exact_lse = exact_mla(given, is_causal=False)
    assert_close(out, exact_out, dtype)
    assert_close(lse, exact_lse[..., None], dtype)


FIXED_MASK = np.triu(np.full((131, 128), -10000, np.float16), -1)


@pytest.mark.parametrize(
    ("mask_type", "mask"),
    [(1, mask_of_tokens()), (3, mask_of_tokens(BF16, 1)), (2, FIXED_MASK), (4, FIXED_MASK)],
)
def test_mla_masks(mask_type, mask):
    given = mla_call() | {"attn_mask": mask, "mask_type": mask_type}
    assert_close(call(eager, "mla", given)[0], exact_mla(given, is_causal=True)[0], np.float16)


def test_mla_with_128_heads_is_causal_without_a_mask():
    given = mla_call(heads=128)
    assert_close(call(eager, "mla", given)[0], exact_mla(given, is_causal=True)[0], np.float16)


@pytest.mark.parametrize(("wrap", "dtype"), ways((np.float16,), (BF16,)))
def test_mla_in_int8(wrap, dtype):
    random, given = np.random.default_rng(1), mla_call(dtype)
    for name in ("q_nope", "ctkv"):
        given[name] = random.integers(-128, 128, given[name].shape, np.int8)
    qk, pv = np.float32([1, 2, 3, -2]) / 10000, np.float32([1, 5, -2, 3]) / 100
    out, _ = call(wrap, "mla", in_form(given, "nz rows") | {"deq_scale_qk": qk, "deq_scale_pv": pv})
    exact, _ = exact_mla(given | {"q_nope": wide(given["q_nope"]) * qk[:, None]}, is_causal=False)
    assert_close(out, exact * pv[:, None], dtype)


RING_QUERIES, RING_CONTEXTS = np.int32([5, 3, 0, 6, 2]), np.int32([5, 7, 2, 4, 0])


def ring_call(dtype=np.float16):
    random = np.random.default_rng(2)
    shapes = {"query": (16, 4, 32), "query_rope": (16, 4, 16), "o_prev": (16, 4, 24)}
    shapes |= {"key": (18, 2, 32), "key_rope": (18, 2, 16), "value": (18, 2, 24)}
    return {name: normal(random, *shape, dtype=dtype) for name, shape in shapes.items()} | {
        "lse_prev": normal(random, 4, 16, dtype=np.float32),
        "q_seq_lens": RING_QUERIES,
        "context_lens": RING_CONTEXTS,
        "head_num": 4,
        "scale_value": 0.15,
        "kv_head_num": 2,
    }


@pytest.mark.parametrize(
    ("wrap", "mask_type", "calc_type", "dtype"),
    ways((1, 0, BF16), (0, 0, np.float16), (0, 1, BF16), (1, 1, np.float32)),
)
def test_ring_mla(wrap, mask_type, calc_type, dtype):
    given = ring_call(dtype)
    if mask_type:
        given["mask"] = np.triu(np.full((4, 4), 1 if dtype == BF16 else -np.inf), 1).astype(dtype)
    out, lse = call(wrap, "ring_mla", given | {"mask_type": mask_type, "calc_type": calc_type})
    (of_query, query_place), (of_key, key_place) = (
        np.array([(b, i) for b, length in enumerate(lengths) for i in range(length)]).T
        for lengths in (RING_QUERIES, RING_CONTEXTS)
    )
    is_visible = of_query[:, None] == of_key
    if mask_type:
        is_visible &= key_place <= query_place[:, None]
    q, k = joined(given["query"], given["query_rope"]), joined(given["key"], given["key_rope"])
    exact_out, exact_lse = attend(q, k, given["value"], 0.15, is_visible)
    if calc_type == 0:
        new, old = np.exp(exact_lse)[..., None], np.exp(wide(given["lse_prev"]).T)[..., None]
        exact_out = (new * exact_out + old * wide(given["o_prev"])) / (new + old)
        exact_lse = np.log(new + old)[..., 0]
    assert_close(out, exact_out, dtype)
    assert lse.dtype == np.float32
    np.testing.assert_allclose(lse, exact_lse.T, atol=1e-2)


def update_call():
    random = np.random.default_rng(3)
    lse, outs = normal(random, 3, 10, dtype=np.float32), normal(random, 3, 10, 8, dtype=np.float32)
    return {"lse": lse + 200, "local_out": outs, "sp": 3}  # exp(200) is beyond fp32.


def test_fa_update(wrap):
    given = update_call()
    weights = np.exp(wide(given["lse"]))[..., None]
    exact = (weights * given["local_out"]).sum(0) / weights.sum(0)
    assert_close(call(wrap, "fa_update", given), exact, np.float32)


def test_fa_update_with_dynamic_shapes():
    def step(lse, local_out):
        return ms_custom_ops.fa_update(lse, local_out, 0, 3)

    given = update_call()
    compiled = dynamic(step, [tensor(given["lse"]), tensor(given["local_out"])])
    for rows in (10, 4):
        parts = tensor(given["lse"][:, :rows]), tensor(given["local_out"][:, :rows])
        assert np.array_equal(compiled(*parts).asnumpy(), call(eager, "fa_update", given)[:rows])


def padded(packed, fill):
    """TND as BSND."""
    batch = np.full((3, 3, *packed.shape[1:]), fill, packed.dtype)
    for b, count in enumerate(QUERIES):
        batch[b, :count] = packed[STARTS[b] : STARTS[b + 1]]
    return batch


def as_bsnd(given, *names):
    changes = {"layout_query": 0, "actual_seq_lengths_query": QUERIES}
    return given | {name: padded(given[name], 1) for name in names} | changes


def visible_counts(sparse_mode):
    """The sequence of each query, and how many of its tokens the query may see."""
    return [
        (b, CONTEXTS[b] - (count - 1 - i if sparse_mode else 0))
        for b, count in enumerate(QUERIES)
        for i in range(count)
    ]


def indexer_call():
    random = np.random.default_rng(4)
    return {
        "query": normal(random, 6, 8, 32, dtype=BF16),
        "key": normal(random, 7, 16, 1, 32, dtype=BF16),
        "weights": normal(random, 6, 8, 1, dtype=BF16),
        "actual_seq_lengths_query": np.int32(STARTS[1:]),
        "actual_seq_lengths_key": CONTEXTS,
        "block_table": TABLE,
        "layout_query": 1,
        "sparse_count": 16,
    }


@pytest.mark.parametrize(
    ("wrap", "is_packed", "sparse_mode"), ways((False, 3), (True, 3), (True, 0))
)
def test_lightning_indexer(wrap, is_packed, sparse_mode):
    given = indexer_call() | {"sparse_mode": sparse_mode}
    exact = np.full((6, 1, 16), -1, np.int32)
    for t, (b, count) in enumerate(visible_counts(sparse_mode)):
        keys = wide(tokens_of(given["key"], TABLE[b], count))[:, 0]
        scores = (wide(given["weights"][t]) * np.maximum(wide(given["query"][t]) @ keys.T, 0)).sum(
            0
        )
        exact[t, 0, :count] = np.argsort(-scores, kind="stable")[:16]
    if not is_packed:
        given, exact = as_bsnd(given, "query", "weights"), padded(exact, -1)
    np.testing.assert_array_equal(call(wrap, "lightning_indexer", given), exact, strict=True)


def sparse_call():
    dense = mla_call()
    # Among them: a repeat, tokens after the query's own and past the end, and entries after a -1.
    indices = [
        [38, 2, 2, 9],
        [39, 0, 12, 38],
        [39, 7, -1, 3],
        [1, 4, 5, 30],
        [16, 5, 1, 0],
        [-1] * 4,
    ]
    return {
        "query": dense["q_nope"],
        "key": dense["ctkv"],
        "value": dense["ctkv"],
        "sparse_indices": np.int32(indices)[:, None],
        "block_table": TABLE,
        "actual_seq_lengths_query": np.int32(STARTS[1:]),
        "actual_seq_lengths_kv": CONTEXTS,
        "query_rope": dense["q_rope"],
        "key_rope": dense["k_rope"],
        "scale_value": 0.1,
        "layout_query": 1,
        "layout_kv": 1,
    }


@pytest.mark.parametrize(
    ("wrap", "layouts", "sparse_mode", "size"),
    ways(("BSND", 3, 1), ("BSND, paged", 3, 3), ("TND, paged", 3, 1), ("TND, paged", 0, 1)),
)
def test_sparse_flash_attention(wrap, layouts, sparse_mode, size):
    given = sparse_call() | {"sparse_mode": sparse_mode, "sparse_block_size": size}
    q, exact = joined(given["query"], given["query_rope"]), np.zeros((6, 4, 64))
    for t, (b, count) in enumerate(visible_counts(sparse_mode)):
        listed = [*given["sparse_indices"][t, 0], -1]
        places = [block * size + i for block in listed[: listed.index(-1)] for i in range(size)]
        places = [place for place in places if place < count]
        latent, rope = (tokens_of(given[n], TABLE[b], count)[places] for n in ("key", "key_rope"))
        is_visible = np.ones((1, len(places)))
        exact[t] = attend(q[t : t + 1], joined(latent, rope), latent, 0.1, is_visible)[0]
    if "BSND" in layouts:
        given, exact = as_bsnd(given, "query", "query_rope", "sparse_indices"), padded(exact, 0)
    if "paged" not in layouts:
        for name in ("key", "value", "key_rope"):
            given[name] = given[name][TABLE % 7].reshape(3, 48, 1, -1)
        given |= {"block_table": None, "layout_kv": 0}
    assert_close(call(wrap, "sparse_flash_attention", given), exact, np.float16)


def test_sparse_flash_attention_in_several_pieces(monkeypatch):
    whole = call(eager, "sparse_flash_attention", sparse_call())
    monkeypatch.setattr("latentops._sequences._SLOTS_AT_ONCE", 8)
    assert np.array_equal(call(eager, "sparse_flash_attention", sparse_call()), whole)


@pytest.mark.parametrize(
    ("name", "make", "filler"),
    [("lightning_indexer", indexer_call, -1), ("sparse_flash_attention", sparse_call, 0)],
)
def test_tokens_after_the_last_sequence_are_padding(name, make, filler):
    last = STARTS[-2]
    totals = {"actual_seq_lengths_query": np.int32([*STARTS[1:-1], last])}
    whole, out = call(eager, name, make()), call(eager, name, make() | totals)
    assert np.array_equal(out[:last], whole[:last])
    assert (out[last:] == filler).all()


CALLS = {
    "mla": mla_call,
    "ring_mla": ring_call,
    "fa_update": update_call,
    "lightning_indexer": indexer_call,
    "sparse_flash_attention": sparse_call,
}
ONES = np.ones(4, np.float32)
RESERVED = "alibi_coeff deq_scale_qk deq_offset_qk deq_scale_pv deq_offset_pv quant_p log_n"

# The operator, the error, and a change whose first key is the argument that the error must name.
REFUSALS = [
    ("mla", ValueError, {"is_ring": 1}),
    ("mla", ValueError, {"kv_head_num": 2}),
    ("mla", ValueError, {"head_num": 32}),
    ("mla", TypeError, {"head_num": 4.0}),
    ("mla", ValueError, {"mask_type": 5}),
    ("mla", ValueError, {"input_format": 2}),
    ("mla", ValueError, {"scale_value": 0.0}),
    ("mla", ValueError, {"scale_value": np.inf}),
    ("mla", ValueError, {"deq_scale_pv": ONES}),
    ("mla", TypeError, {"q_nope": None}),
    ("mla", TypeError, {"context_lens": None}),
    ("mla", TypeError, {"context_lens": [40, 5, 17]}),
    ("mla", ValueError, {"attn_mask": mask_of_tokens()}),
    ("mla", TypeError, {"attn_mask": None, "mask_type": 3}),
    ("mla", TypeError, {"ctkv": np.zeros((7, 16, 1, 64), BF16)}),
    ("mla", ValueError, {"ctkv": np.zeros((7, 16, 2, 32), np.float16)}),
    ("mla", ValueError, {"k_rope": np.zeros((7, 8, 1, 32), np.float16)}),
    ("mla", ValueError, {"attn_mask": mask_of_tokens() * 0, "mask_type": 3}),
    ("mla", ValueError, {"attn_mask": mask_of_tokens(hidden=1), "mask_type": 3}),
    ("mla", ValueError, {"attn_mask": mask_of_tokens()[:, :39], "mask_type": 3}),
    ("mla", ValueError, {"attn_mask": FIXED_MASK[::-1], "mask_type": 4}),
    ("mla", ValueError, {"q_seq_lens": np.int32([3, 4, 6])}),
    ("mla", ValueError, {"context_lens": np.int32([40, -5, 17])}),
    ("mla", IndexError, {"context_lens": np.int32([49, 5, 17])}),
    ("mla", IndexError, {"block_tables": TABLE + 1}),
    ("mla", ValueError, {"block_tables": TABLE[:2]}),
    *(("ring_mla", ValueError, {name: ONES}) for name in RESERVED.split()),
    ("ring_mla", ValueError, {"calc_type": 2}),
    ("ring_mla", ValueError, {"mask_type": 2}),
    ("ring_mla", ValueError, {"head_num": 0}),
    ("ring_mla", ValueError, {"kv_head_num": 0}),
    ("ring_mla", ValueError, {"mask": np.zeros((4, 4), np.float16), "mask_type": 1}),
    ("ring_mla", ValueError, {"mask": np.zeros((4, 4), np.float16)}),
    ("ring_mla", TypeError, {"o_prev": None}),
    ("ring_mla", ValueError, {"lse_prev": np.zeros((16, 4), np.float32)}),
    ("ring_mla", ValueError, {"context_lens": RING_CONTEXTS + 1}),
    ("fa_update", ValueError, {"fa_update_type": 1}),
    ("fa_update", ValueError, {"sp": 2}),
    ("lightning_indexer", ValueError, {"layout_query": 2}),
    ("lightning_indexer", ValueError, {"layout_key": 1}),
    ("lightning_indexer", ValueError, {"sparse_mode": 2}),
    ("lightning_indexer", ValueError, {"sparse_count": -1}),
    ("lightning_indexer", TypeError, {"block_table": None}),
    ("lightning_indexer", ValueError, {"actual_seq_lengths_query": QUERIES}),
    ("sparse_flash_attention", ValueError, {"layout_kv": 2}),
    ("sparse_flash_attention", ValueError, {"sparse_mode": 4}),
    ("sparse_flash_attention", ValueError, {"sparse_block_size": 0}),
    ("sparse_flash_attention", ValueError, {"sparse_block_size": 129}),
    ("sparse_flash_attention", ValueError, {"block_table": TABLE, "layout_kv": 0}),
    ("sparse_flash_attention", ValueError, {"value": -sparse_call()["key"]}),
    ("sparse_flash_attention", TypeError, {"key_rope": None}),
    ("sparse_flash_attention", IndexError, {"block_table": TABLE - 1}),
]


@pytest.mark.parametrize(("name", "error", "change"), REFUSALS)
def test_a_refusal_names_its_argument(name, error, change):
    with pytest.raises(error, match=rf"^\[{name}\] {next(iter(change))}: expected .*, got "):
        call(eager, name, CALLS[name]() | change)


@pytest.mark.parametrize(
    ("name", "error", "change"),
    [
        ("mla", ValueError, {"is_ring": 1}),
        ("mla", TypeError, {"q_nope": None}),
        ("mla", TypeError, {"head_num": ms.mutable(4)}),
        ("ring_mla", ValueError, {"log_n": ONES}),
        ("lightning_indexer", ValueError, {"sparse_count": -1}),
    ],
)
def test_a_refusal_in_compiled_code(name, error, change):
    with pytest.raises(error, match=rf"\[{name}\] {next(iter(change))}: expected .*, got "):
        call(ms.jit, name, CALLS[name]() | change)


def test_a_gradient_is_refused(wrap):
    update, given = step_of("fa_update"), update_call()

    def loss(lse, local_out):
        return update(lse=lse, local_out=local_out, sp=3).sum()

    with pytest.raises(RuntimeError, match=r"^\[fa_update\] has no backward pass"):
        ms.grad(wrap(loss))(tensor(given["lse"]), tensor(given["local_out"]))

"""A prefill, a chunk after cached context and a decode step, written in the vendor's names."""

import mindspore as ms
import numpy as np
import pytest
from definitions import assert_close, attend, causal, dynamic, joined, normal, tensor

import latentops.mindspore as ms_custom_ops
from latentops.mindspore import _paging
from support import wide

HEADS, LATENT, ROPE, HEAD, PAGE, TOP, SCALE = 4, 64, 16, 32, 16, 8, 0.125
TABLE = np.int32([[5, 0, 3], [2, 4, 1]])
# The tokens of two sequences in each step.
PREFILL, CHUNK, DECODE = [(0, 19), (0, 7)], [(19, 33), (7, 12)], [(33, 34), (12, 13)]


def launcher(way):
    """Return a function that calls a step on tensors, compiling it once."""
    compiled = {}

    def run(step, *arguments):
        tensors = [tensor(each) for each in arguments]
        if way == "eager":
            return step(*tensors).asnumpy()
        if step not in compiled:
            compiled[step] = ms.jit(step) if way == "jit" else dynamic(step, tensors)
        return compiled[step](*tensors).asnumpy()

    return run


def packed(array, step):
    return np.concatenate([array[b, start:end] for b, (start, end) in enumerate(step)])


def plan(step):
    """Return the step's slots, and each sequence's new tokens and all its tokens."""
    slots = (TABLE[:, :, None] * PAGE + np.arange(PAGE, dtype=np.int32)).reshape(2, -1)
    starts, ends = np.int32(step).T
    return packed(slots, step), ends - starts, ends


def empty_cache(*row):
    return tensor(np.full((6, PAGE, *row), np.nan, np.float32))


def expand(latent, rope, w_uk, w_uv):
    key = ms.ops.matmul(latent, w_uk).reshape(-1, HEADS, HEAD)
    value = ms.ops.matmul(latent, w_uv).reshape(-1, HEADS, HEAD)
    return key, ms.ops.tile(rope.reshape(-1, 1, ROPE), (1, HEADS, 1)), value


def dense_steps(nz):
    def own_tokens(q, q_rope, latent, rope, w_uk, w_uv, mask, new):
        key, key_rope, value = expand(latent, rope, w_uk, w_uv)
        return ms_custom_ops.ring_mla(
            *(q, q_rope, key, key_rope, value, mask),
            q_seq_lens=new,
            context_lens=new,
            head_num=HEADS,
            scale_value=SCALE,
            mask_type=1,
            calc_type=1,
        )

    def prefill(q, q_rope, latent, rope, w_uk, w_uv, mask, ctkv, k_rope, slots, new):
        ms_custom_ops.reshape_and_cache(latent, rope, ctkv, k_rope, slots, nz, 1)
        return own_tokens(q, q_rope, latent, rope, w_uk, w_uv, mask, new)[0]

    def chunk(q, q_rope, latent, rope, w_uk, w_uv, mask, ctkv, k_rope, slots, new, old, table):
        ms_custom_ops.reshape_and_cache(latent, rope, ctkv, k_rope, slots, nz, 1)
        out, lse = own_tokens(q, q_rope, latent, rope, w_uk, w_uv, mask, new)
        cached, cached_rope = ms_custom_ops.paged_cache_load(ctkv, k_rope, table, old, None, nz)
        key, key_rope, value = expand(cached, cached_rope, w_uk, w_uv)
        return ms_custom_ops.ring_mla(
            *(q, q_rope, key, key_rope, value),
            o_prev=out,
            lse_prev=lse,
            q_seq_lens=new,
            context_lens=old,
            head_num=HEADS,
            scale_value=SCALE,
        )[0]

    def decode(q, q_rope, latent, rope, ctkv, k_rope, slots, new, lengths, table):
        ms_custom_ops.reshape_and_cache(latent, rope, ctkv, k_rope, slots, nz, 1)
        return ms_custom_ops.mla(
            *(q, q_rope, ctkv, k_rope, table, None, None, None, new, lengths, HEADS, SCALE),
            input_format=nz,
        )[0]

    return prefill, chunk, decode


@pytest.mark.parametrize(("way", "nz"), [("eager", 0), ("eager", 1), ("jit", 1), ("dynamic", 0)])
def test_a_dense_layer_copies_no_cache(way, nz, addresses):
    launch, random = launcher(way), np.random.default_rng(0)
    rows = [(HEADS, HEAD), (HEADS, ROPE), (LATENT,), (ROPE,)]
    q, q_rope, latent, rope = inputs = [normal(random, 2, 34, *r, dtype=np.float32) for r in rows]
    weights = [normal(random, LATENT, HEADS * HEAD, dtype=np.float32) / 8 for _ in range(2)]
    w_uk, w_uv = (wide(each).reshape(LATENT, HEADS, HEAD) for each in weights)
    k, v = (np.einsum("btc,chd->bthd", wide(latent), each) for each in (w_uk, w_uv))
    k = joined(k, np.repeat(rope[:, :, None], HEADS, 2))
    exact = np.stack(
        [attend(joined(q[b], q_rope[b]), k[b], v[b], SCALE, causal(34, 34))[0] for b in range(2)]
    )

    prefill, chunk, decode = dense_steps(nz)
    caches = empty_cache(LATENT), empty_cache(ROPE)
    if way == "jit":
        caches = ms.Parameter(caches[0], name="ctkv"), caches[1]
    shared = (*weights, np.triu(np.full((8, 8), -10000, np.float32), 1), *caches)
    slots, new, _ = plan(PREFILL)
    out = launch(prefill, *(packed(each, PREFILL) for each in inputs), *shared, slots, new)
    assert_close(out, packed(exact, PREFILL), np.float32)

    slots, new, lengths = plan(CHUNK)
    tokens = [packed(each, CHUNK) for each in inputs]
    out = launch(chunk, *tokens, *shared, slots, new, lengths - new, TABLE)
    assert_close(out, packed(exact, CHUNK), np.float32)

    tokens = [packed(each, DECODE) for each in inputs]
    absorbed = np.einsum("thd,chd->thc", tokens[0], w_uk).astype(np.float32)
    out = launch(decode, absorbed, *tokens[1:], *caches, *plan(DECODE), TABLE)
    out = np.einsum("thc,chd->thd", out, w_uv).astype(np.float32)
    assert_close(out, packed(exact, DECODE), np.float32)
    assert addresses == {cache.data_ptr() for cache in caches}


def sparse_step(
    q, q_rope, latent, rope, index_q, index_k, weights, ctkv, k_rope, keys, slots, ends, lens, table
):
    ms_custom_ops.reshape_and_cache(latent, rope, ctkv, k_rope, slots)
    ms_custom_ops.reshape_and_cache(index_k, None, keys, None, slots)
    best = ms_custom_ops.lightning_indexer(index_q, keys, weights, ends, lens, table, 1, 0, TOP)
    return ms_custom_ops.sparse_flash_attention(
        q, ctkv, ctkv, best, table, ends, lens, q_rope, k_rope, SCALE, 1, 1, 1
    )


def sparse_inputs():
    random = np.random.default_rng(1)
    rows = [(HEADS, LATENT), (HEADS, ROPE), (1, LATENT), (1, ROPE), (8, HEAD), (HEAD,), (8, 1)]
    return [normal(random, 2, 34, *row, dtype=np.float32) for row in rows]


def run_sparse(launch, inputs, caches, step):
    slots, new, lengths = plan(step)
    tokens, totals = [packed(each, step) for each in inputs], np.cumsum(new, dtype=np.int32)
    return launch(sparse_step, *tokens, *caches, slots, totals, lengths, TABLE)


@pytest.fixture
def addresses(monkeypatch):
    """Where the caches lie that our kernels are given."""
    seen, rows_of = set(), _paging.rows_of

    def spy(*arguments):
        rows = rows_of(*arguments)
        seen.add(rows.ctypes.data)
        return rows

    monkeypatch.setattr(_paging, "rows_of", spy)
    return seen


@pytest.mark.parametrize("way", ["eager", "jit", "dynamic"])
def test_a_sparse_layer_copies_no_cache(way, addresses):
    launch, inputs, exact = launcher(way), sparse_inputs(), []
    for b in range(2):
        q, q_rope, latent, rope, index_q, index_k, weights = (wide(each[b]) for each in inputs)
        scores = (weights * np.maximum(index_q @ index_k.T, 0)).sum(1)
        order = np.argsort(np.where(causal(34, 34), -scores, np.inf), kind="stable")
        is_visible = (np.argsort(order) < TOP) & causal(34, 34)
        exact.append(attend(joined(q, q_rope), joined(latent, rope), latent, SCALE, is_visible)[0])
    caches = [empty_cache(1, width) for width in (LATENT, ROPE, HEAD)]
    for step in (PREFILL, CHUNK, DECODE):
        out = run_sparse(launch, inputs, caches, step)
        assert_close(out, packed(np.stack(exact), step), np.float32)
    assert addresses == {cache.data_ptr() for cache in caches}

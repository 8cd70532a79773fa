"""Attention from Python, against torch in float64: eager, compiled and exported."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.nn.functional import scaled_dot_product_attention

import latentops as lo

TOLERANCES = {torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.float32: 1e-5}
FORMATS = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp8_ds_mla": torch.bfloat16,
    "int8_tiled": torch.float16,
}
SCALE = 576**-0.5


@pytest.fixture(autouse=True)
def _start_afresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def assert_close(got, exact):
    assert got.shape == exact.shape
    assert (got.double() - exact).norm() <= TOLERANCES[got.dtype] * exact.norm()


def filled_cache(pages, format, layout="nd"):
    cache = lo.LatentCache.allocate(pages, 16, format=format, layout=layout, like=torch.empty(0))
    lo.cache_write(cache, torch.randn(pages * 16, 576), None, None, None, torch.arange(pages * 16))
    return cache


def exact_mla(q, cache, slots):
    rows = torch.cat(lo.cache_read(cache, slots), 1).double()
    scores = q.double() @ rows.T * SCALE
    return scores.softmax(-1) @ rows[:, :512], scores.logsumexp(-1)


def slots_of(table, length):
    return (table[:, None] * 16 + torch.arange(16)).flatten()[:length]


def attend(q, cache, table, lengths, **options):
    return lo.mla_attention(
        q[..., :512], q[..., 512:], cache, table, lengths, scale=SCALE, **options
    )


@pytest.mark.parametrize("format", FORMATS)
def test_decode_at_deepseeks_sizes(backend, format):
    cache, table = filled_cache(160, format), torch.randperm(160).view(2, 80)
    q, lengths = torch.randn(2, 128, 576).to(FORMATS[format]), torch.tensor([1275, 3])
    out, lse = attend(q, cache, table, lengths)
    for b in range(2):
        exact, exact_lse = exact_mla(q[b], cache, slots_of(table[b], lengths[b]))
        assert_close(out[b], exact)
        assert (lse[b] - exact_lse).abs().max() < 1e-2


def test_merging_the_halves_of_a_context_gives_the_whole(backend):
    cache, q = filled_cache(8, "fp32"), torch.randn(1, 4, 576)
    tables = torch.arange(8).view(2, 1, 4)
    parts = [
        attend(q, cache, table, torch.tensor([n]))
        for table, n in zip([*tables, tables[0]], (64, 50, 0), strict=True)
    ]
    out, lse = lo.merge_attention(*map(torch.stack, zip(*parts, strict=True)))
    for got, exact in zip((out, lse), exact_mla(q, cache, torch.arange(114)), strict=True):
        assert_close(got, exact)


def test_merging_hides_a_nan_only_in_a_part_with_no_share(backend):
    outs = torch.tensor([[1.0, 1], [torch.nan, torch.nan]]).view(2, 2, 1, 1)
    out, _ = lo.merge_attention(outs, torch.tensor([[0, 0], [-110, -torch.inf]]).view(2, 2, 1))
    assert out[0].isnan()
    assert out[1] == 1


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_attention_matches_sdpa(isa, dtype):
    q, k, v = (
        torch.randn(2, n, h, d).to(dtype)
        for n, h, d in ((70, 4, 192), (200, 2, 192), (200, 2, 128))
    )
    mask = torch.rand(2, 1, 70, 200) > 0.3
    seen = mask & torch.ones(70, 200, dtype=torch.bool).tril(130)
    heads_first = (t.double().transpose(1, 2) for t in (q, k, v))
    exact = scaled_dot_product_attention(*heads_first, seen, enable_gqa=True).transpose(1, 2)
    assert_close(lo.attention(q, k, v, causal=True, mask=mask), exact)


@pytest.mark.parametrize(
    ("isa", "below"), [("avx512_bf16", "avx512"), ("amx", "avx512_bf16")], indirect=["isa"]
)
def test_a_bf16_level_has_products_of_its_own(isa, below):
    q, k, v = torch.randn(3, 1, 100, 2, 64).bfloat16()
    own = lo.attention(q, k, v, return_lse=True)
    lo.set_max_isa(below)
    assert not all(map(torch.equal, own, lo.attention(q, k, v, return_lse=True)))


def test_the_indexer_selects_the_best_of_real_scores(backend):
    keys, q, weights = torch.randn(5000, 128), torch.randn(1, 64, 128), torch.randn(1, 64)
    best = lo.lightning_indexer(
        q, weights, keys[None], torch.zeros(1, 1).int(), torch.tensor([5000])
    )
    scores = weights[0].double() @ (q[0].double() @ keys.double().T).relu()
    assert best.dtype == torch.int32
    assert len(best.unique()) == 2048
    torch.testing.assert_close(scores[best[0]], scores.topk(2048).values, rtol=0, atol=1e-3)


def test_out_takes_one_tensor_or_both():
    call = (torch.randn(1, 2, 576), filled_cache(1, "fp32"), torch.tensor([[0]]), torch.tensor([9]))
    expected, targets = attend(*call), (torch.empty(1, 2, 512), torch.empty(1, 2))
    for given in (targets[0], targets):
        results = attend(*call, out=given)
        assert results[0] is targets[0]
        assert all(map(torch.equal, results, expected))
    assert results[1] is targets[1]


def test_a_scale_is_a_finite_number():
    q = torch.ones(1, 1, 1, 4)
    for scale in (float("nan"), float("inf"), 1e39):
        with pytest.raises(ValueError, match=r"\[attention\] scale: expected a"):
            lo.attention(q, q, q, scale=scale)


def test_a_gradient_is_refused_not_dropped():
    q = torch.ones(1, 1, 1, 4, requires_grad=True)
    for result in lo.attention(q, q, q, return_lse=True):
        with pytest.raises(RuntimeError, match=r"\[attention\] has no backward pass"):
            result.sum().backward()
    index = (q[0], q[0, 0, :, :1], q[0].detach(), torch.tensor([[0]]), torch.tensor([1]), 2)
    assert torch.ops.latentops.lightning_indexer(*index).tolist() == [[0, -1]]


def decode_step(cache, spare, keys, kv, q, table, lengths):
    """Every operator on the cache, with each write's result read only through the cache."""
    last = lengths - 1
    slots = table.gather(1, last[:, None] // 16)[:, 0] * 16 + last % 16
    lo.cache_write(cache, kv, None, None, None, slots)
    lo.indexer_cache_write(keys, kv[:, :128], slots)
    lo.cache_copy(cache, slots, spare, slots, reorder="pairs_to_halves")
    best = lo.lightning_indexer(
        q[..., :128], q[..., 0], keys, table, lengths, top_k=7, return_slots=True
    )
    sparse = lo.sparse_mla_attention(q[..., :512], q[..., 512:], cache, best, scale=SCALE)
    dense = attend(q, cache, table, lengths, out=torch.empty_like(sparse[0]))
    merged = lo.merge_attention(*map(torch.stack, zip(sparse, dense, strict=True)))
    plain = lo.attention(q[None], q[None], q[None, ..., :8], causal=True)
    return *merged, best, plain, *lo.cache_read(spare, slots, dtype="fp16")


def step_inputs(batch, format, layout="nd"):
    torch.manual_seed(batch)
    pages = 3 * batch
    caches = filled_cache(pages, format, layout), filled_cache(pages, "int8_tiled")
    kv, q = torch.randn(batch, 576).bfloat16(), torch.randn(batch, 4, 576).bfloat16()
    table, lengths = torch.randperm(pages).view(batch, 3), torch.randint(1, 49, (batch,))
    return *caches, torch.zeros(pages, 16, 132, dtype=torch.uint8), kv, q, table, lengths


@pytest.mark.parametrize(("format", "layout"), [("fp8_ds_mla", "nd"), ("bf16", "nz")])
def test_a_compiled_step_takes_caches_of_any_size_and_writes_them_in_place(format, layout):
    compiled = torch.compile(decode_step, fullgraph=True, dynamic=True)
    for batch in (5, 7):
        ours, eager = step_inputs(batch, format, layout), step_inputs(batch, format, layout)
        with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
            assert all(map(torch.equal, compiled(*ours), decode_step(*eager)))
        stored = ([*c.tensors, *s.tensors, k] for c, s, k, *_ in (ours, eager))
        assert all(map(torch.equal, *stored))


def test_compiled_code_does_not_copy_a_cache():
    with torch.no_grad():
        compiled = torch.compile(decode_step, fullgraph=True)
        _, (code,) = run_and_get_code(compiled, *step_inputs(40, "bf16"))
    assert "empty_strided_cpu((120, 16" not in code
    assert "empty_strided_cpu((40, 4, 512)" in code


def test_a_compiled_read_follows_the_caches_width():
    def read(rows, slots):
        cache = lo.LatentCache.from_rows(rows, 8, dequant_scale=0.5)
        return torch.cat(lo.cache_read(cache, slots, out=(torch.empty(len(slots), 8), None)), 1) + 1

    compiled = torch.compile(read, fullgraph=True, dynamic=True)
    for width in (12, 14):
        rows = torch.randint(-9, 9, (2, 3, width), dtype=torch.int8)
        assert torch.equal(compiled(rows, torch.arange(6)), rows.flatten(0, 1) / 2 + 1)


def test_a_layer_that_owns_its_cache_is_exported():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(1, 16, 656, dtype=torch.uint8))

        def forward(self, kv, q, length):
            cache = lo.LatentCache.from_rows(self.rows, format="fp8_ds_mla")
            lo.cache_write(cache, kv, None, None, None, length - 1)
            return attend(q, cache, length.new_zeros(1, 1), length)[0]

    steps = [(torch.randn(1, 576), torch.randn(1, 2, 576), torch.tensor([n])) for n in (1, 2, 3)]
    exported, eager = torch.export.export(Layer(), steps[0]).module(), Layer()
    for step in steps:
        assert torch.equal(exported(*step), eager(*step))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_compiled_write_serves_the_columns_of_every_layer_of_a_pool(mode):
    write = torch.compile(lo.cache_write, fullgraph=True, dynamic=True)
    with mode():
        pool, kv = torch.zeros(12, 3, 4, 10), torch.randn(12, 2, 10)
        for layer, rows in zip(pool, kv, strict=True):
            cache = lo.LatentCache(layer[..., :8], layer[..., 8:])
            write(cache, rows, None, None, None, torch.tensor([5, 6]))
    expected = torch.zeros_like(pool)
    expected[:, 1, 1:3] = kv
    assert torch.equal(pool, expected)


def test_a_cache_of_bytes_warns_that_it_drops_a_gradient():
    cache, kv = filled_cache(1, "fp8_ds_mla"), torch.ones(1, 576, requires_grad=True)
    with pytest.warns(UserWarning, match=r"\[cache_write\] cache_latent: .*gradients will lack"):
        lo.cache_write(cache, kv, None, None, None, torch.tensor([0]))


@pytest.mark.parametrize("compiled", [False, True])
def test_sinks_and_windows_by_every_route(compiled):
    """The same keys as a window of a cache, as two lists of slots, as a tensor, and in parts."""
    cache, table, window = filled_cache(8, "fp32"), torch.randperm(8)[None], 37
    q, sinks, seen = torch.randn(1, 4, 576), torch.randn(4) + 3, slots_of(table[0], 120)[-window:]
    rows = torch.cat(lo.cache_read(cache, slots_of(table[0], 120)), 1)[None, :, None]
    table[0, : (120 - window) // 16] = -1

    def results(q, sinks):
        parts, options = (q[..., :512], q[..., 512:], cache), {"scale": SCALE, "sinks": sinks}
        paged = lo.mla_attention(*parts, table, torch.tensor([120]), window=window, **options)
        extra = {"extra_cache": cache, "extra_slots": seen[None, 10:]}
        listed = lo.sparse_mla_attention(*parts, seen[None, :10], **extra, **options)
        dense = lo.attention(
            q[None], rows, rows[..., :512], causal=True, window=window, return_lse=True, **options
        )
        halves = [
            lo.sparse_mla_attention(*parts, each[None], scale=SCALE) for each in seen.split(20)
        ]
        merged = lo.merge_attention(*map(torch.stack, zip(*halves, strict=True)), sinks=sinks)
        return paged, listed, [each[0] for each in dense], merged

    scores = q.double() @ rows[0, -window:, 0].double().T * SCALE
    weights = torch.cat([scores, sinks.double()[None, :, None]], -1).softmax(-1)[..., :-1]
    run = torch.compile(results, fullgraph=True, backend="aot_eager") if compiled else results
    for out, lse in run(q, sinks):
        assert_close(out, weights @ rows[0, -window:, 0, :512].double())
        assert_close(lse, scores.logsumexp(-1))

"""torch_npu's fused attention and its merge: layouts, masks, caches, int8 and refusals."""

import inspect
from itertools import accumulate

import pytest
import torch

import latentops as lo
from latentops import torch_npu
from npu_definitions import (
    CAUSAL_MASK,
    UNWRITABLE,
    assert_close,
    attention,
    causal,
    in_pages,
    ints,
    refused,
    seeded,  # noqa: F401
    to_nz,
)

V1, V2 = torch_npu.npu_fused_infer_attention_score, torch_npu.npu_fused_infer_attention_score_v2
V2_NAMES = {
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
    "softmax_lse_flag": "return_softmax_lse",
}
HEADS, WIDTH, ROTARY, PAGE, SCALE = 4, 32, 16, 4, 0.2
TABLE = ints([[4, 0, 2], [-1, -1, -1], [1, 3, -1]])
MASKED = {"sparse_mode": 3, "atten_mask": CAUSAL_MASK}


def run(op, call):
    return op(**{V2_NAMES.get(k, k) if op is V2 else k: v for k, v in call.items()})


def laid_out(sequences, layout, filler=torch.nan):
    """Sequences [length, N, D], as one tensor."""
    if "T" in layout:
        return torch.einsum(f"TND->{layout}", torch.cat(sequences)).contiguous()
    padded = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=filler)
    return padded.flatten(2) if layout == "BSH" else torch.einsum(f"BSND->{layout}", padded)


class Case:
    """Three sequences, of which the second has no keys. One key head is also the value."""

    def __init__(self, layout="TND", cache=None, key_heads=1, new=(3, 1, 2), dtype=torch.float32):
        self.layout, lengths = layout, [11, 0, 6]
        layout = layout.partition("_")[0]
        self.q = [torch.randn(n, HEADS, WIDTH + ROTARY).to(dtype) for n in new]
        self.k = [torch.randn(n, key_heads, WIDTH + ROTARY).to(dtype) for n in lengths]
        self.v = [
            k[..., :WIDTH] if key_heads == 1 else torch.randn_like(k[..., :16]) for k in self.k
        ]

        def stored(sequences):
            if cache is None:
                return laid_out(sequences, layout)
            pages = in_pages(sequences, TABLE, PAGE)
            return {"PH": pages.flatten(2), "NPD": pages.transpose(1, 2), "NZ": to_nz(pages)}[cache]

        key, is_packed = stored([k[..., :WIDTH] for k in self.k]), "T" in layout
        self.call = {
            "query": laid_out([q[..., :WIDTH] for q in self.q], layout),
            "query_rope": laid_out([q[..., WIDTH:] for q in self.q], layout),
            "key": key,
            "key_rope": stored([k[..., WIDTH:] for k in self.k]),
            "value": key if key_heads == 1 else stored(self.v),
            "actual_seq_lengths": list(accumulate(new) if is_packed else new),
            "actual_seq_lengths_kv": list(
                accumulate(lengths) if is_packed and not cache else lengths
            ),
            "num_heads": HEADS,
            "num_key_value_heads": key_heads,
            "scale": SCALE,
            "input_layout": self.layout,
            "softmax_lse_flag": True,
            **({"block_table": TABLE, "block_size": PAGE} if cache else {}),
        }

    def check(self, results, seen=lambda b, queries, keys: None):
        outs, lses = zip(
            *(
                attention(q, k, v, SCALE, seen(b, len(q), len(k)))
                for b, (q, k, v) in enumerate(zip(self.q, self.k, self.v, strict=True))
            ),
            strict=True,
        )
        assert_close(results[0], laid_out(outs, self.layout.rpartition("_")[2], 0))
        lse = laid_out(
            [x[..., None] for x in lses], "TND" if "T" in self.layout else "BNSD", -torch.inf
        )
        torch.testing.assert_close(results[1], lse.float(), atol=1e-2, rtol=0)


def is_causal(b, queries, keys):
    return causal(queries, keys)


LAYOUTS = [
    *("BSH", "BSND", "BNSD", "TND", "NTD", "TND_NTD", "NTD_TND"),
    *("BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"),
]


@pytest.mark.parametrize("key_heads", [1, 2])
@pytest.mark.parametrize("cache", [None, "PH", "NPD", "NZ"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, cache, key_heads):
    case = Case(layout, cache, key_heads)
    case.check(run(V1, case.call))
    case.check(run(V2, case.call | MASKED), is_causal)


@pytest.mark.parametrize("key_heads", [1, 4])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_types(dtype, key_heads):
    case = Case("TND_NTD", "NZ", key_heads, dtype=dtype)
    case.check(run(V2, case.call | MASKED), is_causal)


def test_one_sequence_with_no_rotary_part_and_no_lengths():
    q, k, v = torch.randn(3, HEADS, 5, WIDTH)
    out, lse = V1(q, k, v, num_heads=HEADS, input_layout="NSD")
    assert_close(out, attention(*(x.transpose(0, 1) for x in (q, k, v)), 1)[0].transpose(0, 1))
    assert (lse.shape, lse.dtype) == ((0,), torch.float32)


@pytest.mark.parametrize("cache", ["PH", "NPD", "NZ"])
def test_a_latent_cache_is_read_where_it_lies(monkeypatch, cache):
    call, real, read = Case("TND", cache).call, lo.mla_attention, []
    monkeypatch.setattr(lo, "mla_attention", lambda *a, **k: read.append(a[2]) or real(*a, **k))
    run(V2, call)
    assert [x.data_ptr() for x in read[0].tensors] == [
        call[n].data_ptr() for n in ("key", "key_rope")
    ]


@pytest.mark.parametrize("options", [{}, MASKED])
def test_only_a_band_reads_the_reach_of_a_query(options):
    case = Case("TND", "NPD")
    results = run(V1, case.call | options | {"pre_tokens": 1, "next_tokens": 0})
    case.check(results, *[is_causal] * bool(options))


@pytest.mark.parametrize("key_heads", [1, 2])
def test_a_band_is_a_window(key_heads):
    case = Case("TND", "NPD", key_heads)
    results = run(V1, case.call | MASKED | {"sparse_mode": 4, "pre_tokens": 2, "next_tokens": 0})
    case.check(results, lambda b, queries, keys: causal(queries, keys).triu(keys - queries - 2))


@pytest.mark.parametrize(
    ("new", "shape", "mode"),
    [
        ((3, 1, 2), (3, 1, 4, 16), 0),
        ((3, 1, 2), (3, 3, 11), 1),
        ((3, 1, 2), (3, 11), 0),
        ((1, 1, 1), (3, 12), 0),
    ],
)
def test_a_whole_mask_hides_where_it_is_set(new, shape, mode):
    case, mask = Case("BSND", "NPD", new=new), torch.rand(shape) < 0.4
    each = mask[:, None] if max(new) == 1 else mask.squeeze(1).expand(3, -1, -1)
    results = run(V1, case.call | {"atten_mask": mask, "sparse_mode": mode})
    case.check(results, lambda b, queries, keys: ~each[b, :queries, :keys])


@pytest.mark.parametrize("key_heads", [1, 2])
def test_a_sink_takes_its_share_of_the_softmax(key_heads):
    call, sinks = Case("TND", None, key_heads).call, torch.randn(HEADS).bfloat16()
    plain, plain_lse = (x.double() for x in run(V2, call))
    out, lse = run(V2, call | {"learnable_sink": sinks})
    total = plain_lse.exp() + sinks.double().exp()[:, None]
    assert_close(out, plain * plain_lse.exp() / total)
    assert_close(lse, total.log())


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("layout", ["TND_NTD", "BSND_NBSD", "BNSD"])
def test_int8_queries_over_an_int8_cache(layout, is_shared):
    case, inputs = Case(layout, "NZ", dtype=torch.bfloat16), layout.partition("_")[0]
    q, k = ([(30 * x[..., :WIDTH]).to(torch.int8) for x in xs] for xs in (case.q, case.k))
    of_q, of_k, of_v = [torch.rand(len(x), HEADS, 1) / 30 + 0.01 for x in q], 0.03, 0.05
    q_rope = [(x[..., WIDTH:] / s / of_k).bfloat16() for x, s in zip(case.q, of_q, strict=True)]
    cache = to_nz(in_pages(k, TABLE, PAGE))
    call = (
        case.call
        | MASKED
        | {
            "query": laid_out(q, inputs, 0),
            "query_rope": laid_out(q_rope, inputs),
            "key": cache,
            "value": cache if is_shared else cache.clone(),
            "query_quant_mode": 3,
            "dequant_scale_query": laid_out(of_q, inputs)[..., 0],
            "dequant_scale_key": torch.tensor([of_k]),
            "dequant_scale_value": torch.tensor([of_v]),
        }
    )
    case.q = [torch.cat([a * s, b * s * of_k], -1) for a, b, s in zip(q, q_rope, of_q, strict=True)]
    case.k = [torch.cat([a * of_k, b[..., WIDTH:]], -1) for a, b in zip(k, case.k, strict=True)]
    case.v = [x * of_v for x in k]
    results = run(V2, call)
    assert results[0].dtype == torch.bfloat16
    case.check(results, is_causal)
    for name in ("dequant_scale_query", "dequant_scale_key", "dequant_scale_value"):
        with refused(V2, name):
            run(V2, call | {name: torch.ones(2)})


def test_the_out_overload():
    case = Case()
    out = [torch.empty(6, HEADS, WIDTH), torch.zeros(6, HEADS, 1)]
    V1.out(**case.call, workspace=torch.empty(0), out=out)
    case.check(out)
    untouched = torch.zeros_like(out[0])
    with refused(V1, r"out\[1\]"):
        V1.out(**case.call, out=[untouched, torch.zeros(6)])
    assert not untouched.any()


@pytest.mark.parametrize("op", [V1, V2])
@pytest.mark.parametrize(("spoil", "kind"), UNWRITABLE)
def test_the_out_overload_checks_both_tensors_first(op, spoil, kind):
    call = {V2_NAMES.get(k, k) if op is V2 else k: v for k, v in Case().call.items()}
    out = torch.zeros(6, HEADS, WIDTH)
    for lse, error in ((spoil(torch.zeros(6, HEADS, 1)), kind), (out[..., :1], ValueError)):
        with refused(op, r"out\[1\]", error):
            op.out(**call, out=[out, lse])
    assert not out.any()


IMPLEMENTED = {
    *Case(cache="NZ").call,
    *V2_NAMES.values(),
    *("atten_mask", "sparse_mode", "pre_tokens", "next_tokens", "inner_precise", "learnable_sink"),
}


@pytest.mark.parametrize("op", [V1, V2])
def test_every_other_option_is_refused_by_name(op):
    call = Case().call
    for name in inspect.signature(op).parameters.keys() - IMPLEMENTED:
        with refused(op, name):
            run(op, call | {name: 1 if name.endswith(("_mode", "dtype")) else torch.ones(1)})


def with_a_hole():
    mask = CAUSAL_MASK.clone()
    mask[2000, 7] = 1
    return mask


WHOLE = {"atten_mask": torch.zeros(3, 11, dtype=torch.bool)}


@pytest.mark.parametrize("op", [V1, V2])
@pytest.mark.parametrize(
    ("layout", "name", "change", "kind"),
    [
        ("TND", "atten_mask", MASKED | {"atten_mask": with_a_hole()}, ValueError),
        ("TND", "atten_mask", MASKED | {"atten_mask": CAUSAL_MASK.T}, ValueError),
        ("TND", "atten_mask", MASKED | {"atten_mask": CAUSAL_MASK.triu(2)}, ValueError),
        ("TND", "atten_mask", MASKED | {"atten_mask": CAUSAL_MASK[:16, :16]}, ValueError),
        ("TND", "atten_mask", MASKED | {"atten_mask": None}, ValueError),
        ("TND", "atten_mask", MASKED | {"atten_mask": CAUSAL_MASK.half()}, TypeError),
        ("TND", "sparse_mode", MASKED | {"sparse_mode": 2}, ValueError),
        ("TND", "sparse_mode", MASKED | {"sparse_mode": 0}, ValueError),
        ("TND", "next_tokens", MASKED | {"sparse_mode": 4}, ValueError),
        ("BSND", "next_tokens", WHOLE | {"next_tokens": 0}, ValueError),
        ("BSND", "pre_tokens", WHOLE | {"pre_tokens": 1}, ValueError),
        ("BSND", "atten_mask", {"atten_mask": WHOLE["atten_mask"][:, :10]}, ValueError),
        ("TND", "input_layout", {"input_layout": "SBH"}, ValueError),
        ("TND", "inner_precise", {"inner_precise": 4}, ValueError),
        ("TND", "actual_seq_lengths", {"actual_seq_lengths": [3, 1, 2]}, ValueError),
        ("TND", "actual_seq_lengths", {"actual_seq_lengths": [3, 4, 7]}, ValueError),
        ("TND", "actual_seq_lengths", {"actual_seq_lengths": [3, 4, 5]}, ValueError),
        ("NTD", "actual_seq_lengths", {"actual_seq_lengths": []}, ValueError),
        ("TND", "actual_seq_lengths", {"actual_seq_lengths": None}, TypeError),
        ("BSND", "actual_seq_lengths", {"actual_seq_lengths": [3, 4, 6]}, IndexError),
        ("TND", "actual_seq_lengths_kv", {"actual_seq_lengths_kv": [13, 0, 6]}, IndexError),
        ("TND", "actual_seq_lengths_kv", {"actual_seq_lengths_kv": [11, 0]}, ValueError),
        ("TND", "block_table", {"actual_seq_lengths_kv": [11, 1, 6]}, IndexError),
        ("TND", "block_table", {"block_table": TABLE + 2}, IndexError),
        ("TND", "block_size", {"block_size": 128}, ValueError),
        ("TND", "num_heads", {"num_heads": 0}, ValueError),
        ("TND", "num_key_value_heads", {"num_key_value_heads": 3}, ValueError),
        ("TND", "query", {"num_heads": 2}, ValueError),
        ("TND", "key", {"key": torch.zeros(6, PAGE, 1, WIDTH)}, ValueError),
        ("TND", "key_rope", {"key_rope": None}, TypeError),
        ("TND", "key_rope", {"key_rope": torch.zeros(6, 1, 2, PAGE, 8)}, ValueError),
        ("TND", "scale", {"scale": "1"}, TypeError),
    ],
)
def test_bad_calls(op, layout, name, change, kind):
    with refused(op, V2_NAMES.get(name, name) if op is V2 else name, kind):
        run(op, Case(layout, "NPD").call | change)


def test_attention_update():
    update, lses, outs = torch_npu.npu_attention_update, 5 * torch.randn(3, 6), torch.randn(3, 6, 8)
    lses[1, 2], outs[1, 2] = -torch.inf, 0
    exact = (lses.double().softmax(0)[..., None] * outs).sum(0)
    lses[1, 2], total = torch.inf, lses.double().logsumexp(0)  # Either infinity marks no keys.
    out, lse = update(lses.unbind(), outs.unbind(), 1)
    assert_close(out, exact)
    assert_close(lse, total)
    assert update(list(lses), list(outs.bfloat16()), 0)[1] is None
    for name, arguments in (
        ("update_type", (lses, outs, 2)),
        ("lse", (lses[:2], outs, 0)),
        ("lse", (lses[:, :5], outs, 0)),
        ("local_out", ([], [], 0)),
    ):
        with refused(update, name):
            update(*arguments)

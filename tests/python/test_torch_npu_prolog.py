"""torch_npu's MLA prologue: its versions, cache modes, int8 modes and refusals."""

import inspect

import pytest
import torch

from latentops import torch_npu
from npu_definitions import (
    UNWRITABLE,
    assert_close,
    attention,
    interleaved,
    ints,
    norm,
    refused,
    seeded,  # noqa: F401
    to_nz,
)

V1, V2, V3 = torch_npu.npu_mla_prolog, torch_npu.npu_mla_prolog_v2, torch_npu.npu_mla_prolog_v3
FUNCTIONAL = torch_npu.npu_mla_prolog_v3_functional
HIDDEN, RANK, HEADS, HEAD, LATENT, ROTARY, PAGES, PAGE = 64, 48, 2, 16, 256, 32, 5, 4
SLOTS = [9, 3, -1, 19, 0, 8, 12, 13, 14, 5]
BOUND = 1.5e-2  # a few roundings to bf16, or to int8


def make_call(weights=0, caches=0, tokens=(10,), dtype=torch.bfloat16):
    """The arguments of v3, in those two modes of quantisation."""
    shapes = {
        "token_x": (*tokens, HIDDEN),
        "weight_dq": (HIDDEN, RANK),
        "weight_uq_qr": (RANK, HEADS * (HEAD + ROTARY)),
        "weight_uk": (HEADS, HEAD, LATENT),
        "weight_dkv_kr": (HIDDEN, LATENT + ROTARY),
        "rmsnorm_gamma_cq": (RANK,),
        "rmsnorm_gamma_ckv": (LATENT,),
        "rope_sin": (*tokens, ROTARY),
        "rope_cos": (*tokens, ROTARY),
    }
    call = {name: (torch.randn(shape) / 4).to(dtype) for name, shape in shapes.items()}
    for name in ["weight_uq_qr", "weight_dq", "weight_dkv_kr", "token_x"][: (0, 1, 4)[weights]]:
        call[name] = torch.randint(-128, 128, shapes[name], dtype=torch.int8)
        shape = (torch.Size(tokens).numel(), 1) if name == "token_x" else (1, shapes[name][1])
        call[scale_of(name)] = (torch.rand(shape) + 0.5) / 300
    row = LATENT + (2 * ROTARY + 8) * (caches == 3)
    call["kv_cache"] = torch.zeros(PAGES, PAGE, 1, row, dtype=torch.int8 if caches else dtype)
    call["kr_cache"] = torch.zeros(
        PAGES, PAGE, 1, ROTARY, dtype=torch.int8 if caches == 2 else dtype
    )
    call |= {
        "cache_index": torch.tensor(SLOTS).view(tokens),
        "rmsnorm_epsilon_cq": 0.1,
        "rmsnorm_epsilon_ckv": 0.2,
    }
    call |= {"smooth_scales_cq": torch.rand(1, RANK) + 0.5} if weights else {}
    call |= [
        {},
        {"quant_scale_ckv": torch.tensor([90.0]), "query_quant_mode": 1},
        {
            "quant_scale_ckv": 60 + 30 * torch.rand(1, LATENT),
            "quant_scale_ckr": 90 + 30 * torch.rand(1, ROTARY),
        },
        {
            "k_nope_clip_alpha": torch.tensor([0.8]),
            "ckvkr_repo_mode": 1,
            "quant_scale_repo_mode": 1,
        },
    ][caches]
    return call | {"weight_quant_mode": weights, "kv_cache_quant_mode": caches}


def scale_of(name):
    return "dequant_scale_" + name.replace("weight", "w").replace("token_", "")


def exact(call):
    """Return query, query_rope, query_norm, latents and rotated keys, with nothing rounded."""
    x, down, up, to_kv = (
        call[name].double().flatten(0, -2) * call.get(scale_of(name), 1)
        for name in ("token_x", "weight_dq", "weight_uq_qr", "weight_dkv_kr")
    )
    cos, sin = (call[name].flatten(0, -2) for name in ("rope_cos", "rope_sin"))
    c = norm(x @ down, call["rmsnorm_gamma_cq"], 0.1) * call.get("qc_qr_scale", 1)
    c = c * call.get("smooth_scales_cq", 1)
    q, kv = (c @ up).view(len(x), HEADS, -1), x @ to_kv
    return (
        torch.einsum("thd,hdc->thc", q[..., :HEAD], call["weight_uk"].double()),
        interleaved(q[..., HEAD:], cos[:, None], sin[:, None]),
        c,
        norm(kv[:, :LATENT], call["rmsnorm_gamma_ckv"], 0.2) * call.get("kc_scale", 1),
        interleaved(kv[:, LATENT:], cos, sin),
    )


def stored(rows, slots=SLOTS):
    cache = rows.new_zeros(PAGES * PAGE + 1, rows.shape[-1])  # Slot -1 is the spare row.
    cache[slots] = rows
    return cache[:-1].view(PAGES, PAGE, 1, -1)


def run(op, call):
    return op(**{k: v for k, v in call.items() if k in inspect.signature(op).parameters})


@pytest.mark.parametrize("tokens", [(10,), (2, 5)])
@pytest.mark.parametrize(
    ("op", "weights", "caches"),
    [
        *((op, *modes) for op in (V1, V2, V3) for modes in ((0, 0), (1, 0), (1, 2))),
        *((op, 2, caches) for op in (V2, V3) for caches in (0, 1)),
    ],
)
def test_versions_and_quantisation(op, weights, caches, tokens):
    call = make_call(weights, caches, tokens)
    query, query_rope, _, latents, keys = exact(call)
    got, got_rope, *others = run(op, call)
    if op is V3:
        scales = others[0]
        assert [each.shape for each in others[1:]] == [(0,), (0,)]
    else:
        assert others[0] is call["kv_cache"]
        assert others[1] is call["kr_cache"]
        assert len(others) == (2 if op is V1 else 3)
        scales = others[-1]
    if caches == 1:
        assert (got.dtype, got_rope.dtype, scales.shape) == (
            torch.int8,
            torch.bfloat16,
            (10, HEADS, 1),
        )
        assert (got.abs().amax(-1) == 127).all()
        scales = scales.view(*tokens, HEADS, 1)
        got, got_rope = got * scales, got_rope * scales / call["quant_scale_ckv"]
    elif op is not V1:
        assert scales.shape == ((0,) if op is V3 else (1,))
    assert_close(got, query.unflatten(0, tokens), BOUND)
    assert_close(got_rope, query_rope.unflatten(0, tokens), BOUND)
    for name, rows, scale in (
        ("kv_cache", latents, "quant_scale_ckv"),
        ("kr_cache", keys, "quant_scale_ckr"),
    ):
        if scale in call:  # Every value is within one step.
            assert (call[name] - stored(rows * call[scale]).clamp(-128, 127)).abs().max() <= 1
        else:
            assert_close(call[name], stored(rows), BOUND)


@pytest.mark.parametrize("weights", [0, 1, 2])
def test_the_query_norm_and_the_two_factors(weights):
    call = make_call(weights, tokens=(2, 5), dtype=torch.float32) | {
        "qc_qr_scale": 3,
        "kc_scale": 0.5,
    }
    query, _, c, latents, _ = exact(call)
    got, _, _, got_c, scales = V3(**call, query_norm_flag=True)
    assert (got_c.shape, scales.shape) == ((2, 5, RANK), (10, 1) if weights else (0,))
    assert_close(got_c.view(10, -1) * (scales if weights else 1), c, BOUND if weights else None)
    assert_close(got.flatten(0, 1), query, BOUND if weights else None)
    assert_close(call["kv_cache"], stored(latents))


BY_ROW = {"cache_index": torch.tensor([[3, 0], [1, 4]])}, [12, 13, 14, 15, 0, 4, 5, 6, 7, 16]
BY_TOTALS = (
    {"cache_index": torch.tensor([3, 0, 1, 4]), "actual_seq_len": ints([6, 6, 7, 10])},
    [12, 13, 14, 15, 0, 1, 4, 16, 17, 18],
)


@pytest.mark.parametrize(
    ("mode", "tokens", "index", "slots"),
    [
        ("PA_NZ", (10,), {}, SLOTS),
        *((mode, (2, 5), *BY_ROW) for mode in ("PA_BLK_BSND", "PA_BLK_NZ")),
        *((mode, (10,), *BY_TOTALS) for mode in ("PA_BLK_BSND", "PA_BLK_NZ")),
    ],
)
def test_paged_cache_modes(mode, tokens, index, slots):
    call = make_call(tokens=tokens, dtype=torch.float32) | index
    V3(**call, cache_mode=mode)
    for name, rows in zip(("kv_cache", "kr_cache"), exact(call)[3:], strict=True):
        cache = stored(rows.float(), slots)
        assert_close(call[name], to_nz(cache).view(cache.shape) if "NZ" in mode else cache)


@pytest.mark.parametrize(("mode", "tokens"), [("TND", (10,)), ("BSND", (2, 5))])
def test_unpaged_cache_modes(mode, tokens):
    call = make_call(tokens=tokens, dtype=torch.float32) | {"cache_index": None}
    call |= {
        "kv_cache": torch.zeros(*tokens, 1, LATENT),
        "kr_cache": torch.zeros(*tokens, 1, ROTARY),
    }
    V3(**call, cache_mode=mode)
    for name, rows in zip(("kv_cache", "kr_cache"), exact(call)[3:], strict=True):
        assert_close(call[name].view(10, -1), rows)


@pytest.mark.parametrize("weights", [1, 2])
def test_tiled_rows_are_latents_then_the_rotary_part_then_scales(weights):
    call = make_call(weights, 3) | {"kr_cache": torch.empty(0, dtype=torch.bfloat16)}
    V3(**call)
    *_, latents, keys = exact(call)
    tiles = latents.view(10, 2, 128)
    limits = 0.8 * tiles.abs().amax(-1, keepdim=True)
    values, ropes, scales = (
        x.contiguous() for x in call["kv_cache"].split([LATENT, 2 * ROTARY, 8], -1)
    )
    assert_close(values, stored((127 * tiles / limits).clamp(-127, 127).flatten(1)), BOUND)
    assert_close(ropes.view(torch.bfloat16), stored(keys))
    assert_close(scales.view(torch.float32), stored(limits.flatten(1) / 127), BOUND)


def test_under_torch_compile_the_caches_are_written():
    call = make_call(dtype=torch.float32)
    query, _, _, latents, _ = exact(call)
    doubled = torch.compile(lambda: 2 * V3(**call)[0], backend="aot_eager")
    assert_close(doubled(), 2 * query)
    assert_close(call["kv_cache"], stored(latents))


def test_the_functional_form_writes_copies():
    call = make_call()
    results = FUNCTIONAL(*list(call.values())[:11], **dict(list(call.items())[11:]))
    assert not call["kv_cache"].any()
    assert not call["kr_cache"].any()
    torch.testing.assert_close(
        results, (*V3(**call), call["kv_cache"], call["kr_cache"]), atol=0, rtol=0
    )


@pytest.mark.parametrize(("weights", "caches"), [(0, 0), (2, 1), (1, 3)])
def test_no_tokens(weights, caches):
    call = make_call(weights, caches)
    for name in {"token_x", "rope_sin", "rope_cos", "cache_index", "dequant_scale_x"} & call.keys():
        call[name] = call[name][:0]
    assert V3(**call)[0].shape == (0, HEADS, LATENT)
    assert not call["kv_cache"].any()


def test_an_int8_decode_step_from_the_prologue_to_attention():
    """As vllm-ascend's: an NZ cache, whose one scale comes as a whole row."""
    call = make_call(2, 1) | {"cache_index": torch.arange(10), "cache_mode": "PA_NZ"}
    call["quant_scale_ckv"] = torch.full((1, LATENT), 90.0)
    q, q_rope, latents, ropes, scales = run(V2, call)
    latents, ropes = latents.view(PAGES, 1, -1, PAGE, 32), ropes.view(PAGES, 1, -1, PAGE, 16)
    out, _ = torch_npu.npu_fused_infer_attention_score_v2(
        q[-1:, None],
        latents,
        latents,
        query_rope=q_rope[-1:, None],
        key_rope=ropes,
        num_query_heads=HEADS,
        num_key_value_heads=1,
        input_layout="BSND_NBSD",
        softmax_scale=0.5,
        block_table=ints([[0, 1, 2]]),
        block_size=PAGE,
        actual_seq_kvlen=[10],
        query_quant_mode=3,
        dequant_scale_query=scales[-1:].view(1, 1, HEADS),
        dequant_scale_key=torch.tensor([1 / 90]),
        dequant_scale_value=torch.tensor([1 / 90]),
    )
    query, query_rope, _, values, keys = exact(call)
    rows = torch.cat([values, keys], -1)[:, None]
    expected, _ = attention(torch.cat([query, query_rope], -1)[-1:], rows, values[:, None], 0.5)
    assert_close(out, expected.view(HEADS, 1, 1, LATENT), 2 * BOUND)


ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("op", "modes", "name", "value", "kind"),
    [
        (V1, (2, 0), "token_x", torch.zeros(10, HIDDEN, dtype=torch.int8), TypeError),
        (V2, (0, 0), "cache_mode", "TND", ValueError),
        (V2, (0, 0), "kv_cache", torch.zeros(PAGES, PAGE, 1, LATENT, dtype=torch.int8), TypeError),
        (V3, (0, 0), "cache_mode", "BSND", ValueError),
        (V3, (1, 3), "cache_mode", "PA_NZ", ValueError),
        (V3, (0, 0), "weight_quant_mode", 3, ValueError),
        (V3, (0, 0), "kv_cache_quant_mode", 1, ValueError),
        (V3, (2, 1), "query_quant_mode", 0, ValueError),
        (V3, (0, 0), "ckvkr_repo_mode", 1, ValueError),
        (V3, (1, 3), "quant_scale_repo_mode", 0, ValueError),
        (V3, (1, 3), "tile_size", 64, ValueError),
        (FUNCTIONAL, (0, 0), "kv_cache_dtype", 290, ValueError),
        (V3, (0, 0), "smooth_scales_cq", ONE, ValueError),
        (V3, (1, 0), "dequant_scale_x", ONE, ValueError),
        (V3, (2, 1), "quant_scale_ckr", ONE, ValueError),
        (V3, (2, 0), "k_nope_clip_alpha", ONE, ValueError),
        (V3, (0, 0), "actual_seq_len", ints([10]), ValueError),
        (V3, (2, 0), "dequant_scale_w_dq", None, TypeError),
        (V3, (1, 0), "dequant_scale_w_uq_qr", ONE, ValueError),
        (V3, (0, 0), "weight_dq", torch.zeros(RANK, HIDDEN).bfloat16(), ValueError),
        (V3, (0, 0), "rope_cos", torch.zeros(1, ROTARY), ValueError),
        (V3, (0, 0), "rmsnorm_epsilon_ckv", -1, ValueError),
        (V3, (0, 0), "kr_cache", torch.zeros(PAGES - 1, PAGE, 1, ROTARY).bfloat16(), ValueError),
        (V3, (0, 0), "kr_cache", ONE.bfloat16().expand(PAGES, PAGE, 1, ROTARY), ValueError),
        (V3, (0, 0), "cache_index", None, TypeError),
        (V3, (0, 0), "cache_index", torch.arange(11, 21), IndexError),
        (V3, (1, 3), "cache_index", torch.arange(11, 21), IndexError),
    ],
)
def test_a_bad_call_writes_nothing(op, modes, name, value, kind):
    call = make_call(*modes) | {name: value}
    with refused(op, name, kind):
        run(op, call)
    assert not call["kv_cache"].any()


@pytest.mark.parametrize(("spoil", "kind"), UNWRITABLE)
def test_a_cache_that_cannot_be_written_is_refused_first(spoil, kind):
    call = make_call()
    with refused(V3, "kr_cache", kind):
        V3(**call | {"kr_cache": spoil(call["kr_cache"])})
    assert not call["kv_cache"].any()
    if spoil is not torch.nn.Parameter:  # int8 cannot require grad.
        tiled = make_call(1, 3)
        with refused(V3, "kv_cache", kind):
            V3(**tiled | {"kv_cache": spoil(tiled["kv_cache"])})


def test_caches_that_overlap_are_refused():
    call = make_call()
    with refused(V3, "kr_cache"):
        V3(**call | {"kr_cache": call["kv_cache"][..., :ROTARY]})
    assert not call["kv_cache"].any()

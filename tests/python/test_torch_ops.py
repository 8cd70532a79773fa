"""torch.ops.latentops: opcheck, meta tensors, and everything that watches the dispatcher."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import latentops as lo
from support import BUILT_INS, assert_rounded, exact_norm, is_untouched, run_python
from torch_support import assert_tensors_written, to_numpy, torch_call

OPS = torch.ops.latentops


def sample(*shape):
    return torch.randn(shape, generator=torch.manual_seed(sum(shape)))


def trained(*shape):
    return sample(*shape).requires_grad_()


def write_call(**changes):
    return torch_call(5, latent=32, rotary=16) | changes


def atb_call():
    x, slots, cache = sample(3, 1, 8), torch.tensor([5, -1, 2]), sample(2, 4, 1, 12)
    return x, sample(8), sample(3, 4), sample(3, 4), sample(3, 4), slots, cache


INT8 = {"k_cache": torch.zeros(4, 16, 1, 16, dtype=torch.int8), "k_rope_scale": torch.ones(16)}
WITH_V = {
    "v": sample(5, 1, 1, 32).half(),
    "gamma": sample(48),
    "k_cache": torch.zeros(4, 16, 1, 48).half(),
    "is_output_kv": True,
}
TARGETS = {"k_rope": sample(5, 1, 1, 16).half(), "c_kv": sample(5, 1, 1, 32).half()}
ROWS = lo.LatentCache.from_rows(sample(2, 4, 12), 8).fields
SPLIT = lo.LatentCache(sample(2, 4, 8).half(), sample(2, 4, 4).half()).fields
SLOTS = torch.tensor([5, -1, 2])
QUERIES = (sample(3, 2, 8), sample(3, 2, 4), *ROWS)
PAGED = (torch.tensor([[1], [0], [1]]), torch.tensor([4, 1, 2]))


def packed(*shape):
    return lo.PackedWeight.pack(sample(*shape)).arguments(sample(1))


CALLS = [
    (OPS.cache_write.default, (*SPLIT, sample(3, 12), None, None, None, SLOTS), {}),
    (OPS.cache_read.default, (*ROWS, SLOTS, "bf16"), {}),
    (OPS.cache_copy.default, (*SPLIT, SLOTS, *ROWS, SLOTS), {}),
    (OPS.mla_attention.default, (*QUERIES, *PAGED, 0.5), {}),
    (OPS.sparse_mla_attention.default, (*QUERIES, SLOTS.expand(3, 3), 0.5), {}),
    (OPS.attention.default, (sample(1, 3, 2, 4), sample(1, 5, 1, 4), sample(1, 5, 1, 6)), {}),
    (OPS.merge_attention.default, (sample(2, 3, 1, 4).half(), sample(2, 3, 1)), {}),
    (OPS.mla_attention.default, (*QUERIES, *PAGED, 0.5), {"sinks": sample(2), "window": 2}),
    (
        OPS.sparse_mla_attention.default,
        (*QUERIES, SLOTS[:, None], 0.5, None, *ROWS, SLOTS[:, None]),
        {},
    ),
    (OPS.compress.default, (sample(3, 4), sample(3, 4), sample(2, 4), sample(2, 4, 8), *PAGED), {}),
    (OPS.rope.default, (trained(2, 3, 8), sample(3, 8), trained(8)), {"inverse": True}),
    (OPS.indexer_cache_write.default, (sample(2, 4, 8), sample(3, 8), SLOTS), {}),
    (
        OPS.lightning_indexer.default,
        (sample(3, 2, 8), sample(3, 2), sample(2, 4, 8), *PAGED, 3),
        {},
    ),
    (OPS.kv_rmsnorm_rope_cache.default, (), write_call()),
    (OPS.kv_rmsnorm_rope_cache.default, (), write_call(**INT8, is_output_kv=True)),
    (OPS.kv_rmsnorm_rope_cache.default, (), write_call(**WITH_V, cache_mode="PA_NZ")),
    (OPS.kv_rmsnorm_rope_cache.out, (), write_call(**TARGETS, is_output_kv=True)),
    (OPS.norm_rope_reshape.default, atb_call(), {"rotary_coeff": 4}),
    (OPS.rms_norm.default, (sample(8, 3).T, sample(8)), {"epsilon": 0.5}),
    (OPS.rms_norm.out, (sample(3, 8), sample(8)), {"out": sample(3, 8)}),
    (OPS.rope.default, (sample(2, 3, 8), sample(3, 8), sample(8), "pairs"), {}),
    (OPS.rope.out, (sample(3, 8), sample(8), sample(8)), {"out": sample(3, 8)}),
    (OPS.rms_norm.default, (trained(3, 8), trained(8)), {}),
    (OPS.rms_norm_backward.default, (sample(3, 8), sample(3, 8), sample(8)), {"wants_x": False}),
    (OPS.rope.default, (trained(2, 3, 8), sample(3, 8), trained(8)), {}),
    (OPS.rope_backward.default, (sample(3, 8), sample(3, 8), sample(8), sample(1, 8)), {}),
    (
        OPS.rope.default,
        (sample(3, 2, 8), sample(5, 8), sample(5, 8)),
        {"positions": torch.tensor([4, 0, 4])},
    ),
    (OPS.sigmoid.default, (trained(3, 8),), {}),
    (OPS.sigmoid_backward.default, (trained(3, 8), trained(3, 8)), {}),
    (OPS.add_rms_norm.default, (trained(3, 8), trained(3, 8), trained(8)), {}),
    (OPS.add_rms_norm_backward.default, (sample(3, 8), sample(3, 8), sample(8), sample(3, 8)), {}),
    (OPS.pack_conv2d_3x3.default, (sample(2, 4, 3, 3),), {}),
    (OPS.conv2d_3x3.default, (sample(2, 5, 6, 4), sample(2, 4, 3, 3), sample(2), 0), {}),
    (OPS.pack_weight.default, (sample(2, 5, 32), "q4_0"), {}),
    (OPS.pack_blocks.default, (torch.ones(5, 68, dtype=torch.uint8), "q8_0"), {}),
    (
        OPS.pack_scaled.default,
        (torch.ones(5, 4, dtype=torch.int32), sample(5, 1).float(), "int4_g32_fp32"),
        {},
    ),
    (OPS.unpack_weight.default, packed(2, 5, 8), {}),
    (OPS.linear.default, (sample(2, 3, 8), *packed(5, 8), sample(5)), {}),
    (OPS.linear.out, (sample(3, 8), *packed(5, 8)), {"out": sample(3, 5)}),
    (OPS.head_linear.default, (sample(3, 2, 4), *packed(10, 8), 1, 4, True), {}),
    (OPS.gated_mlp.default, (sample(3, 8), *packed(10, 8), *packed(8, 5)), {"limit": 2.0}),
    (
        OPS.moe.default,
        (sample(3, 8), *packed(2, 10, 8), *packed(2, 8, 5), torch.ones(3, 2).long(), sample(3, 2)),
        {},
    ),
    (OPS.linear.default, (sample(3, 8), sample(5, 8), "plain", 5, 8), {}),
    (OPS.embedding.default, (torch.tensor([4, 0]), *packed(5, 8), "bf16"), {}),
    (
        OPS.mla_prolog.default,
        (
            *(sample(3, 6), *ROWS, SLOTS, sample(3, 4), sample(3, 4), *packed(5, 6), sample(5)),
            *(*packed(14, 5), *packed(12, 6), sample(8), *packed(10, 8), 2),
        ),
        {},
    ),
    (OPS.mla_epilog.default, (sample(3, 2, 8), *packed(10, 8), *packed(6, 4)), {}),
    (OPS.route.default, (sample(3, 8), 2, sample(8), "sigmoid"), {}),
]
for name, rest in {
    **dict.fromkeys(["silu", "gelu"], ()),
    **dict.fromkeys(["layer_norm", "layer_norm_gelu"], (sample(8), None)),
    **dict.fromkeys(["group_norm", "group_norm_silu"], (2, None, sample(8))),
}.items():
    CALLS.append((getattr(OPS, name).default, (trained(2, 3, 8), *rest), {}))
    tensors_first = sorted(rest, key=lambda value: isinstance(value, int))
    backward = getattr(OPS, f"{name}_backward").default
    CALLS.append((backward, (*[sample(2, 3, 8)] * 2, *tensors_first), {}))


def test_every_operator_has_a_sample_call():
    assert {op.overloadpacket.__name__ for op, _, _ in CALLS} == BUILT_INS


@pytest.mark.parametrize(("op", "args", "options"), CALLS, ids=[str(call[0]) for call in CALLS])
def test_opcheck(op, args, options):
    assert set(torch.library.opcheck(op, args, options).values()) == {"SUCCESS"}


@pytest.mark.parametrize("imports", ["latentops, torch", "torch, latentops"])
def test_the_operators_are_there_in_either_order_of_import(imports):
    run_python(f"""
        import importlib.util, sys
        import {imports.replace(", ", "; importlib.util.find_spec('torch'); import ")}
        assert torch.ops.latentops.rms_norm(torch.ones(1), torch.ones(1), 3.0).item() == 0.5
        assert "torch._dynamo" not in sys.modules
    """)


@pytest.mark.parametrize("write", [lo.kv_rmsnorm_rope_cache, OPS.kv_rmsnorm_rope_cache])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_write_bumps_the_caches_versions_alone(write, mode):
    call = write_call()
    with mode():
        write(**call)
    assert_tensors_written(call)
    bumped = {name for name, value in call.items() if getattr(value, "_version", 0) > 0}
    assert bumped == {"k_cache", "c_kv_cache"}


def on_meta(call):
    return {name: v.to("meta") if isinstance(v, torch.Tensor) else v for name, v in call.items()}


def test_meta_tensors_get_shapes_and_errors():
    call = on_meta(write_call(cache_mode=1))
    assert lo.kv_rmsnorm_rope_cache(**call) == (None, None)
    assert call["k_cache"]._version > 0
    k_rope, c_kv = lo.kv_rmsnorm_rope_cache(**call, is_output_kv=True)
    assert (k_rope.shape, c_kv.shape) == ((5, 1, 1, 16), (5, 1, 1, 32))
    assert (c_kv.device.type, c_kv.dtype) == ("meta", torch.float16)
    with pytest.raises(ValueError, match="index: expected 5 elements"):
        lo.kv_rmsnorm_rope_cache(**call | {"index": call["index"][1:]})
    with pytest.raises(ValueError, match="c_kv: expected shape"):
        lo.kv_rmsnorm_rope_cache(**call, is_output_kv=True, out=(k_rope, k_rope))
    with pytest.raises(ValueError, match="is_output_kv: expected true or false"):
        lo.kv_rmsnorm_rope_cache(**call, is_output_kv=2)
    with pytest.raises(ValueError, match="cache_mode: expected"):
        lo.kv_rmsnorm_rope_cache(**call | {"cache_mode": 6})


def test_a_meta_input_cannot_swallow_a_real_write():
    call = write_call()
    with pytest.raises(TypeError, match="gamma: expected device cpu, as kv, got meta"):
        lo.kv_rmsnorm_rope_cache(**call | {"gamma": call["gamma"].to("meta")})


TRANSFORMS = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "symbolic": lambda f, x: make_fx(f, tracing_mode="symbolic")(x),
    "functionalize": lambda f, x: torch.func.functionalize(f),
    "vmap": lambda f, x: torch.vmap(f),
    "subclass": lambda f, x: lambda y: f(TwoTensor(y, y.clone())).b,
    **({"jit.trace": torch.jit.trace} if hasattr(torch.jit, "trace") else {}),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_tracer_or_transform_sees_the_call(transform):
    def norm(x):
        return lo.rms_norm(x, torch.full((8,), 2.0))

    x = sample(3, 8)
    got = transform(norm, torch.zeros(3, 8))(x)
    assert_rounded(to_numpy(got), exact_norm(x, [2.0]))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["kv", "k_cache"])
def test_a_negated_view_is_refused(mode, name):
    with mode():
        call = write_call()
        call[name] = torch._neg_view(call[name])
        with pytest.raises(ValueError, match=f"{name}: .*negated view"):
            OPS.kv_rmsnorm_rope_cache(**call)
    assert is_untouched(to_numpy(call["c_kv_cache"]))


def merged(outs):
    return OPS.merge_attention(outs, sample(2, 3, 1))[0].sum()


def test_a_gradient_transform_fails_without_a_backward_pass():
    with pytest.raises(RuntimeError, match=r"\[merge_attention\] has no backward pass"):
        torch.func.grad(merged)(sample(2, 3, 1, 4))


def test_backward_through_the_registered_operator_fails_without_one():
    with pytest.raises(RuntimeError, match=r"\[merge_attention\] has no backward pass"):
        merged(sample(2, 3, 1, 4).requires_grad_()).backward()

"""torch_npu's copies, norms, rotations and products."""

import pytest
import torch

from latentops import torch_npu
from npu_definitions import (
    UNWRITABLE,
    assert_close,
    in_pages,
    ints,
    norm,
    refused,
    seeded,  # noqa: F401
    to_nz,
    turned,
)

GATHER, SCATTER = torch_npu.npu_gather_pa_kv_cache, torch_npu.npu_scatter_pa_kv_cache
UPDATE, MATMUL = torch_npu.npu_scatter_nd_update_, torch_npu.npu_transpose_batchmatmul
TABLE = ints([[4, 0, 2], [1, 3, -1]])


def cached(sequences, is_nz):
    cache = in_pages(sequences, TABLE, 4).nan_to_num()
    return to_nz(cache).flatten(1, 2) if is_nz else cache


def sequences(width, dtype):
    return [torch.randint(-99, 99, (length, 2, width)).to(dtype) for length in (11, 6)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.float32])
@pytest.mark.parametrize("mode", ["PA_NZ", "Norm", None])
def test_scatter_and_gather(mode, dtype):
    keys, values = sequences(64, dtype), sequences(32, dtype)
    exact = [cached(each, mode == "PA_NZ") for each in (keys, values)]
    caches = [torch.zeros_like(each) for each in exact]
    # The first two tokens leave no trace: one is skipped, and a later one takes the other's slot.
    slots = ints([-1, 9, 16, 17, 18, 19, 0, 1, 2, 3, 8, 9, 10, 4, 5, 6, 7, 12, 13])
    rows = [torch.cat([each[1][:2], *each]) for each in (keys, values)]
    assert SCATTER(*rows, *caches, slots, cache_mode=mode) is None
    torch.testing.assert_close(caches, exact, atol=0, rtol=0)

    for lengths, options, spans in (
        ([11, 5], {}, (slice(11), slice(5))),
        (
            [0, 5, 7],
            {"seq_offset": ints([4, 4]), "is_seq_lens_cumsum": True},
            (slice(4, 9), slice(4, 6)),
        ),
    ):
        out = [torch.ones_like(each) for each in rows]
        GATHER(*exact, TABLE, ints(lengths), *out, **options)
        for got, (first, second) in zip(out, (keys, values), strict=True):
            wanted = torch.cat([first[spans[0]], second[spans[1]]])
            assert torch.equal(got[: len(wanted)], wanted)
            assert (got[len(wanted) :] == 1).all()


def test_scatter_nd_update():
    cache, updates = torch.zeros(3, 4, 2), torch.arange(1.0, 9).view(2, 2, 2)
    view = cache.transpose(0, 1)
    assert UPDATE(view, ints([[[3, 1], [-1, 2]], [[0, 2], [3, 1]]]), updates) is view
    exact = torch.zeros(3, 4, 2)
    exact[2, 0], exact[1, 3] = updates[1]
    assert torch.equal(cache, exact)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("axes", [1, 2])
def test_norms(dtype, axes):
    x1, x2 = torch.randn(2, 3, 4, 8).to(dtype).transpose(1, 2)
    gamma = torch.randn(x1.shape[-axes:]).to(dtype)
    y, rstd, total = torch_npu.npu_add_rms_norm(x1, x2, gamma, 0.5)
    assert_close(total, x1.double() + x2)
    for x, results in ((total, (y, rstd)), (x1, torch_npu.npu_rms_norm(x1, gamma, 0.5))):
        assert_close(results[0], norm(x.flatten(-axes), gamma.flatten(), 0.5).view(x.shape))
        assert_close(results[1], (x.double().square().mean([-1, -2][:axes], True) + 0.5) ** -0.5)


def test_a_norm_has_its_gradient():
    x, gamma = torch.randn(3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    ours, exact = torch_npu.npu_rms_norm(x, gamma)[0], norm(x, gamma, 1e-6)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, gamma)) for y in (ours, exact)))


def test_rotary_mul():
    x, (cos, sin) = torch.randn(2, 3, 4, 8), torch.randn(2, 1, 3, 1, 8)
    halves = turned(*x.chunk(2, -1), cos, sin)
    assert_close(torch_npu.npu_rotary_mul(x, cos, sin), halves)
    swapped = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2).double()
    assert_close(torch_npu.npu_rotary_mul(x, cos, sin, "interleave"), x * cos + swapped * sin)
    matrix = torch.diag(torch.ones(4), 4) - torch.diag(torch.ones(4), -4)
    assert_close(torch_npu.npu_rotary_mul(x, cos, sin, rotate=matrix), halves)


def test_transpose_batchmatmul():
    x, weight = torch.randn(4, 3, 8), torch.randn(4, 8, 5)
    exact = torch.einsum("bmk,bkn->mbn", x.double(), weight.double())
    assert_close(MATMUL(x, weight), exact)
    assert_close(MATMUL(x.transpose(0, 1), weight.mT, perm_x1=(1, 0, 2), perm_x2=[0, 2, 1]), exact)
    assert_close(MATMUL(x, weight, batch_split_factor=2), torch.stack(exact.flatten(1).chunk(2, 1)))


def test_dynamic_quant():
    x, smooth = torch.tensor([[1.0, -127, 2.5], [0, 0, 0]]), torch.tensor([6.0, 2, 2])
    values, scales = torch_npu.npu_dynamic_quant(x, smooth_scales=smooth)
    assert (values.dtype, values.tolist()) == (torch.int8, [[3, -127, 2], [0, 0, 0]])
    assert scales.tolist() == [2, 0]


def test_format_cast_keeps_shape_and_values():
    weight = torch.randn(4, 8).T
    assert_close(torch_npu.npu_format_cast(weight, 29), weight)


def test_the_operators_without_an_index_compile_whole():
    def step(x, gamma, cos, weight):
        y, rstd, total = torch_npu.npu_add_rms_norm(x, x, gamma)
        y = torch_npu.npu_rotary_mul(torch_npu.npu_rms_norm(y, gamma)[0], cos, cos)
        y = MATMUL(torch_npu.npu_interleave_rope(y, cos, cos), weight, perm_y=(1, 0, 2))
        return torch_npu.npu_attention_update([rstd.flatten()], [total.flatten(0, 1)], 1), y

    inputs = torch.randn(2, 3, 8), torch.randn(8), torch.randn(8), torch.randn(2, 8, 4)
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), step(*inputs))


def valid_call(op):
    ones, zeros = torch.ones, torch.zeros
    rows, caches = (
        {"key": ones(3, 1, 8), "value": ones(3, 1, 16)},
        {"key_cache": zeros(5, 4, 1, 8), "value_cache": zeros(5, 4, 1, 16)},
    )
    return {
        SCATTER: {**rows, **caches, "slot_mapping": ints([0, 1, 2]), "cache_mode": "Norm"},
        GATHER: {**rows, **caches, "block_tables": TABLE, "seq_lens": ints([2, 1])},
        UPDATE: {"self": zeros(4, 2), "indices": ints([[0], [3]]), "updates": ones(2, 2)},
        MATMUL: {"input": ones(4, 3, 8), "weight": ones(4, 8, 5)},
        torch_npu.npu_rms_norm: {"self": ones(2, 8), "gamma": ones(8)},
        torch_npu.npu_add_rms_norm: {"x1": ones(2, 8), "x2": ones(2, 8), "gamma": ones(8)},
        torch_npu.npu_rotary_mul: {"self": ones(2, 8), "r1": ones(8), "r2": ones(8)},
        torch_npu.npu_dynamic_quant: {"input": ones(2, 8)},
        torch_npu.npu_format_cast: {"self": ones(2, 8)},
    }[op]


@pytest.mark.parametrize(
    ("op", "name", "change", "kind"),
    [
        *(
            (SCATTER, name, ints([1]), ValueError)
            for name in ("compress_lens", "compress_seq_offsets", "seq_lens")
        ),
        (SCATTER, "cache_mode", "PA", ValueError),
        (SCATTER, "key_cache", {"cache_mode": "PA_NZ"}, ValueError),
        (SCATTER, "value_cache", torch.zeros(4, 4, 1, 16), ValueError),
        (SCATTER, "value_cache", torch.zeros(5, 4, 1, 16).half(), TypeError),
        (SCATTER, "slot_mapping", ints([0, 1, 20]), IndexError),
        (GATHER, "seq_lens", ints([2, 2]), ValueError),
        (GATHER, "seq_lens", {"is_seq_lens_cumsum": True}, ValueError),
        (GATHER, "seq_lens", {"seq_offset": ints([12, 0])}, IndexError),
        (GATHER, "seq_offset", ints([0, 1]), ValueError),
        (GATHER, "block_tables", {"seq_offset": ints([0, 8])}, IndexError),
        (UPDATE, "indices", ints([[0], [4]]), IndexError),
        (UPDATE, "indices", ints([0, 3]), ValueError),
        (UPDATE, "updates", torch.ones(1, 2), ValueError),
        (UPDATE, "updates", torch.ones(2, 2).half(), TypeError),
        *((MATMUL, name, torch.ones(20), ValueError) for name in ("bias", "scale", "weight")),
        *((MATMUL, name, [2, 1, 0], ValueError) for name in ("perm_x1", "perm_x2", "perm_y")),
        (MATMUL, "batch_split_factor", 3, ValueError),
        (torch_npu.npu_rms_norm, "gamma", torch.ones(4), ValueError),
        (torch_npu.npu_rms_norm, "self", ints([[1] * 8]), TypeError),
        (torch_npu.npu_add_rms_norm, "x2", torch.ones(2, 8).half(), TypeError),
        (torch_npu.npu_rotary_mul, "rotary_mode", "quarter", ValueError),
        (torch_npu.npu_rotary_mul, "r2", torch.ones(3, 8), ValueError),
        (
            torch_npu.npu_rotary_mul,
            "r1",
            {"r1": torch.ones(3, 8), "rotate": torch.eye(8)},
            ValueError,
        ),
        (torch_npu.npu_dynamic_quant, "dst_type", torch.float8_e4m3fn, ValueError),
        (torch_npu.npu_dynamic_quant, "quant_mode", "pertensor", ValueError),
        (torch_npu.npu_format_cast, "acl_format", 3, ValueError),
    ],
)
def test_a_bad_call_writes_nothing(op, name, change, kind):
    change, call = change if isinstance(change, dict) else {name: change}, valid_call(op)
    with refused(op, name, kind):
        op(**call | change)
    for key, before in valid_call(op).items():
        assert not isinstance(before, torch.Tensor) or torch.equal(call[key], before)


@pytest.mark.parametrize(("spoil", "kind"), UNWRITABLE)
@pytest.mark.parametrize(
    ("op", "name"),
    [(SCATTER, "key_cache"), (SCATTER, "value_cache"), (GATHER, "value"), (UPDATE, "self")],
)
def test_a_tensor_that_cannot_be_written_is_refused_first(op, name, spoil, kind):
    call = valid_call(op)
    with refused(op, name, kind):
        op(**call | {name: spoil(call[name])})
    for key, before in valid_call(op).items():
        assert not isinstance(before, torch.Tensor) or torch.equal(call[key], before)


@pytest.mark.parametrize(
    ("op", "first", "second"), [(SCATTER, "key_cache", "value_cache"), (GATHER, "key", "value")]
)
def test_written_tensors_may_interleave_but_not_overlap(op, first, second):
    call = valid_call(op)
    pool = torch.full((*call[first].shape[:-1], 24), 7.0)
    with refused(op, second):
        op(**call | {first: pool[..., :8], second: pool[..., 7:23]})
    assert (pool == 7).all()
    op(**call | {first: pool[..., :8], second: pool[..., 8:]})
    assert (pool.view(-1, 24)[:3] == (op is SCATTER)).all()


@pytest.mark.parametrize(
    ("mode", "make"), [(torch.no_grad, torch.nn.Parameter), (torch.inference_mode, torch.clone)]
)
def test_such_caches_are_written_in_the_mode_that_allows_it(mode, make):
    call = valid_call(SCATTER)
    with mode():
        cache = make(call["value_cache"])
        SCATTER(**call | {"value_cache": cache})
    assert torch.equal(cache[0, :3], call["value"])


def test_a_copy_reads_everything_before_it_writes():
    keys, values = torch.zeros(2, 1, 2, 1, 8)
    SCATTER(torch.ones(2, 1, 8), keys[0], keys, values, ints([0, 1]), cache_mode="Norm")
    assert keys.all()
    assert not values.any()
    value = torch.ones(2, 1, 8)
    GATHER(keys, values, ints([[0]]), ints([2]), values[0], value)
    assert not value.any()

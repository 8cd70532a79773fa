"""Backward passes and mixed precision, in torch."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import latentops as lo
from latentops.torch import define_backward
from support import STYLES, run_python
from torch_support import torch_call

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def trained(*shape, dtype=torch.float64):
    values = torch.randn(shape, generator=torch.manual_seed(sum(shape)))
    return values.to(dtype).requires_grad_()


def test_sigmoid_has_first_and_second_derivatives():
    assert gradcheck(lo.sigmoid, trained(3, 5))
    assert gradgradcheck(lo.sigmoid, trained(3, 5))


def test_rms_norm_has_a_first_derivative_and_refuses_a_second():
    x, gamma = trained(2, 3, 5), trained(5)
    assert gradcheck(lo.rms_norm, (x, gamma))
    assert gradcheck(lo.rms_norm, (x.detach(), gamma))
    (first,) = torch.autograd.grad(lo.rms_norm(x, gamma).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"\[rms_norm_backward\] has no backward pass"):
        first.sum().backward()


@pytest.mark.parametrize("style", STYLES)
def test_rope_has_a_derivative_for_its_angles_too(style):
    inputs = trained(2, 3, 2, 6), trained(3, 1, 6), trained(6)
    assert gradcheck(lambda *given: lo.rope(*given, rope=style), inputs)


def ours(x, gamma):
    return lo.sigmoid(lo.rms_norm(x, gamma)).square().sum()


def theirs(x, gamma):
    return torch.rms_norm(x, gamma.shape, gamma, 1e-5).sigmoid().square().sum()


def by_autograd(loss):
    return lambda *inputs: torch.autograd.grad(loss(*inputs), inputs)


@pytest.mark.parametrize(
    "differentiate",
    [
        by_autograd,
        lambda loss: by_autograd(torch.compile(loss, fullgraph=True, dynamic=True)),
        lambda loss: torch.func.grad(loss, (0, 1)),
        lambda loss: torch.vmap(torch.func.grad(loss, (0, 1)), (0, None)),
    ],
    ids=["eager", "compiled", "func.grad", "per sample"],
)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gradients_are_torchs(differentiate):
    inputs = trained(4, 24, dtype=FP32), trained(24, dtype=FP32)
    torch.testing.assert_close(differentiate(ours)(*inputs), differentiate(theirs)(*inputs))


def test_nested_transforms_give_the_second_derivative():
    second = [torch.func.grad(torch.func.grad(f))(trained()) for f in (lo.sigmoid, torch.sigmoid)]
    torch.testing.assert_close(*second)


def test_what_autograd_cannot_follow_is_refused():
    x = trained(4)
    with pytest.raises(ValueError, match=r"\[sigmoid\] out: expected none, as an input requires"):
        lo.sigmoid(x, out=torch.empty(4, dtype=x.dtype))
    with pytest.raises(TypeError, match="gamma: expected a torch tensor"):
        lo.rms_norm(x, x.detach().numpy())
    y = lo.sigmoid(x)
    y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("inverse", [False, True])
def test_the_gradients_of_rotary_tables_sum_over_each_position(inverse):
    generator = torch.Generator().manual_seed(0)
    x, grad = torch.randn(2, 2, 3, 400, 64, generator=generator)
    cos, sin = torch.randn(2, 500, 64, generator=generator)
    positions = torch.randint(450, (2, 1, 400), generator=generator)
    ours = [each.clone().requires_grad_() for each in (x, cos, sin)]
    lo.rope(*ours, rope="halves", inverse=inverse, positions=positions).backward(grad)

    x, cos, sin = exact = [each.double().requires_grad_() for each in (x, cos, sin)]
    first, second = (x * sin[positions] if inverse else x).chunk(2, -1)
    turned = torch.cat([-second, first], -1)
    (x * cos[positions] + (-turned if inverse else turned * sin[positions])).backward(grad.double())
    for got, expected in zip(ours, exact, strict=True):
        torch.testing.assert_close(got.grad, expected.grad.float())


def test_a_formula_in_torch_gives_an_operator_a_gradient():
    run_python("""
        import torch, latentops as lo
        from latentops.torch import define_backward
        define_backward("rope", lambda grad, x, cos, sin, style: (3 * grad, None, None))
        x = torch.ones(2, requires_grad=True)
        lo.rope(x, x, x).sum().backward()
        assert x.grad.tolist() == [3, 3]

        # A formula may also take the arguments that are newer than the operator.
        for inverse in (False, True):
            define_backward("rope", lambda g, x, c, s, style, back: ((4 + back) * g, None, None))
            (grad,) = torch.autograd.grad(lo.rope(x, x, x, inverse=inverse).sum(), x)
            assert grad.tolist() == [4 + inverse] * 2

        def of_release_0_1(grad, grad_lse, *given):
            outs, lses = given
            return 2 * grad[None], None

        define_backward("merge_attention", of_release_0_1)
        out, _ = lo.merge_attention(x.view(1, 1, 1, 2), torch.zeros(1, 1, 1))
        assert torch.autograd.grad(out.sum(), x)[0].tolist() == [2, 2]
    """)
    with pytest.raises(ValueError, match="expected one that updates no tensor"):
        define_backward("cache_write", print)


@pytest.fixture(params=[BF16, FP16], ids=str)
def low(request):
    with torch.autocast("cpu", request.param):
        yield request.param


def test_attention_takes_the_low_type_and_its_lse_stays_fp32(low):
    q = trained(1, 5, 2, 8, dtype=FP32).detach()
    out, lse = lo.attention(q, q.to(low), q, return_lse=True)
    assert (out.dtype, lse.dtype) == (low, FP32)
    assert torch.equal(out, lo.attention(*[q.to(low)] * 3))
    assert torch.compile(lo.attention, backend="aot_eager", fullgraph=True)(q, q, q).dtype == low
    assert lo.attention(q, q, q, out=torch.empty_like(q)).dtype == FP32
    assert lo.attention(*[q.numpy()] * 3).dtype == "float32"


@pytest.mark.parametrize("format", ["fp32", "bf16", "fp16", "int8_tiled"])
def test_a_cache_is_never_cast_and_queries_follow_it(low, format):
    kv = trained(3, 136, dtype=FP32).detach()
    cache = lo.LatentCache.allocate(1, 4, 128, 8, format=format, like=kv)
    lo.cache_write(cache, kv, None, None, None, torch.arange(3))
    q, slots = kv[:, None], torch.arange(3)[:, None]
    out, _ = lo.sparse_mla_attention(q[..., :128], q[..., 128:], cache, slots, scale=1.0)
    assert out.dtype == {"fp32": FP32, "bf16": BF16, "fp16": FP16}.get(format, low)
    torch.testing.assert_close(out[:, 0].float(), kv[:, :128], atol=0.04, rtol=0)


def test_a_write_casts_its_rows_to_the_callers_cache(low):
    call, plain = torch_call(), torch_call()
    lo.kv_rmsnorm_rope_cache(**plain)
    lo.kv_rmsnorm_rope_cache(**call | {"kv": call["kv"].float()})
    assert torch.equal(call["c_kv_cache"], plain["c_kv_cache"])


@pytest.mark.parametrize("x_type", [FP32, BF16, FP16, torch.float64])
@pytest.mark.parametrize("gamma_type", [FP32, BF16])
def test_a_norm_keeps_its_type_and_its_weights_precision(low, x_type, gamma_type):
    x, gamma = trained(3, 8, dtype=x_type), trained(8, dtype=gamma_type)
    got = lo.rms_norm(x, gamma)
    got.sum().backward()
    assert (got.dtype, gamma.grad.dtype) == (x_type, gamma_type)
    assert torch.equal(got, lo.rms_norm(x, gamma.float()))


def test_an_fp16_training_loop_learns_after_its_scale_has_overflowed():
    torch.manual_seed(0)
    first, last = torch.nn.Linear(8, 32), torch.nn.Linear(32, 1)
    gamma = torch.nn.Parameter(torch.ones(32))
    x, angles = torch.randn(64, 8), torch.randn(16).repeat(2)
    optimiser = torch.optim.Adam([gamma, *first.parameters(), *last.parameters()], 0.02)
    scaler, losses = torch.amp.GradScaler("cpu", init_scale=2.0**24), []
    for _ in range(150):
        optimiser.zero_grad()
        with torch.autocast("cpu", FP16):
            hidden = lo.sigmoid(lo.rope(lo.rms_norm(first(x), gamma), angles.cos(), angles.sin()))
            loss = torch.nn.functional.mse_loss(last(hidden), x[:, :1] * x[:, 1:2])
        assert hidden.dtype == FP16
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        losses.append(loss.item())
    assert scaler.get_scale() < 2.0**24
    assert losses[-1] < losses[0] / 5


def test_torchs_disk_cache_does_not_keep_an_old_gradient(tmp_path):
    for factor in (2, 3):
        source = f"""
            import torch, latentops as lo
            from latentops.torch import define_backward
            define_backward("sigmoid", lambda grad, x: lo.sigmoid_backward(grad, x / {factor}))
            x = torch.ones((), requires_grad=True)
            torch.compile(lo.sigmoid)(x).backward()
            assert abs(x.grad - 1 / {factor} * (1 - 1 / {factor})) < 1e-6
        """
        run_python(source, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))

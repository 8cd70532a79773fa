"""torch tensors: no copies, torch's threads, and no silently wrong gradient."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import latentops as lo
from support import BF16, BYTES, FLOATS, paged_call, run_python, sentinels
from torch_support import same_bits, to_torch, torch_call


@pytest.mark.parametrize("cache_type", [None, *BYTES])
@pytest.mark.parametrize("dtype", FLOATS)
def test_torch_and_numpy_get_the_same_bits(dtype, cache_type):
    arrays = paged_call(1000, dtype, pages=64) | {"is_output_kv": True}
    if cache_type is not None:
        arrays["c_kv_cache"] = sentinels((64, 16, 1, 512), cache_type)
        arrays["c_kv_scale"] = np.float32([20])
    tensors = {name: to_torch(value) for name, value in arrays.items()}
    ours, theirs = lo.kv_rmsnorm_rope_cache(**arrays), lo.kv_rmsnorm_rope_cache(**tensors)
    assert all(type(result) is torch.Tensor for result in theirs)
    assert all(map(same_bits, theirs, ours))
    assert all(same_bits(tensors[name], arrays[name]) for name in ("k_cache", "c_kv_cache"))


def test_rms_norm_agrees_with_torch_on_a_view():
    x = torch.randn(6, 2112, generator=torch.manual_seed(0))[1:, -576:-64]
    gamma = torch.linspace(0, 2, 512)
    torch.testing.assert_close(lo.rms_norm(x, gamma), torch.rms_norm(x, [512], gamma, 1e-5))


def test_a_result_is_of_the_first_tensors_kind():
    array, tensor = np.ones(4, BF16), torch.ones(4, dtype=torch.bfloat16)
    assert type(lo.rms_norm(array, tensor)) is np.ndarray
    assert type(lo.rms_norm(tensor, array)) is torch.Tensor


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_work_where_no_gradient_is_asked_for(mode):
    gamma = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    with mode():
        result = lo.rms_norm(torch.tensor([4.0, -4.0]), gamma, epsilon=0)
        lo.kv_rmsnorm_rope_cache(**torch_call())
    assert result.tolist() == [1, -2]
    assert not result.requires_grad


def test_backward_fails_through_a_result_and_through_a_cache():
    call = torch_call()
    call["gamma"] = torch.nn.Parameter(call["gamma"])
    _, c_kv = lo.kv_rmsnorm_rope_cache(**call, is_output_kv=True)
    for written in (c_kv, call["c_kv_cache"]):
        with pytest.raises(RuntimeError, match=r"\[kv_rmsnorm_rope_cache\] has no backward pass"):
            written.sum().backward()


def test_backward_notices_a_saved_cache_that_was_overwritten():
    call = torch_call()
    loss = (torch.ones(64, requires_grad=True) * call["k_cache"]).sum()
    lo.kv_rmsnorm_rope_cache(**call)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_leaf_that_requires_grad_is_refused_before_the_write():
    call = torch_call()
    before = call["c_kv_cache"].clone()
    call["k_cache"].requires_grad_()
    with pytest.raises(ValueError, match=r"k_cache: .*a leaf that requires grad"):
        lo.kv_rmsnorm_rope_cache(**call)
    assert torch.equal(call["c_kv_cache"], before)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_forward_mode_tangent_is_not_dropped():
    ones = torch.ones(4)
    with forward_ad.dual_level(), pytest.raises(ValueError, match=r"x: .*dual tensor"):
        lo.rms_norm(forward_ad.make_dual(ones, ones), ones)


@pytest.mark.parametrize(
    ("x", "error"),
    [
        (torch.ones(4, dtype=torch.complex64).conj().imag, ValueError),
        (torch.ones(4).to_sparse(), TypeError),
        (torch.ones(4, dtype=torch.int16), TypeError),
    ],
    ids=["negated", "sparse", "int16"],
)
def test_tensors_that_are_not_plain_memory_are_refused(x, error):
    with pytest.raises(error, match=r"^\[rms_norm\] x: expected"):
        lo.rms_norm(x, torch.ones(4))


@pytest.mark.skipif(torch.__version__ < "2.10", reason="this torch does not lend its pool")
def test_torch_tensors_start_no_second_pool():
    run_python("""
        import os, torch, latentops as lo
        torch.set_num_threads(3)
        x = torch.ones(4096, 512).exp()
        before = len(os.listdir("/proc/self/task"))
        assert lo.rms_norm(x, torch.ones(512), epsilon=0).allclose(torch.ones(()))
        assert len(os.listdir("/proc/self/task")) == before
    """)


@pytest.mark.parametrize("before_fork", ["import latentops as lo; lo.rms_norm(x, gamma)", ""])
def test_a_forked_child_finishes(before_fork):
    run_python(f"""
        import os, signal, torch
        torch.set_num_threads(2)
        x, gamma = torch.ones(4096, 512).exp(), torch.ones(512)
        {before_fork}
        if os.fork() == 0:
            signal.alarm(60)
            import latentops as lo
            os._exit(int(abs(lo.rms_norm(x, gamma).numpy() - 1).max() > 1e-5))
        assert os.wait()[1] == 0
    """)

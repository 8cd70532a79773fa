"""torch_npu's spellings: real values on the CPU, and forwarding to a stand-in for the vendor."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from latentops import torch_npu
from latentops.cli import main
from support import assert_rounded, exact_norm, exact_rope
from torch_support import assert_tensors_written, to_numpy, torch_call

V1, V2 = torch_npu.npu_kv_rmsnorm_rope_cache, torch_npu.npu_kv_rmsnorm_rope_cache_v2


def positional(call):
    return [value for value in call.values() if isinstance(value, torch.Tensor)]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("is_output_kv", [False, True])
@pytest.mark.parametrize("write", [V1, V2])
def test_the_write_on_the_cpu(write, is_output_kv, compiled):
    call = torch_call()
    run = torch.compile(write, backend="aot_eager", fullgraph=True) if compiled else write
    *caches, k_rope, c_kv = run(*positional(call), cache_mode="PA", is_output_kv=is_output_kv)
    assert_tensors_written(call)
    assert list(map(id, caches)) == [id(call["k_cache"]), id(call["c_kv_cache"])] * (write is V1)
    kv, gamma, cos, sin = map(to_numpy, positional(call)[:4])
    assert_rounded(to_numpy(c_kv), exact_norm(kv[..., :512], gamma))
    assert_rounded(to_numpy(k_rope), exact_rope(kv[..., 512:], cos, sin))


@pytest.mark.parametrize("write", [V1, V2])
def test_each_keyword_reaches_its_own_argument(write):
    ones, index = torch.ones(1, 1, 1, 2), torch.zeros(1, 1, dtype=torch.int64)
    caches = [torch.zeros(1, 1, 1, 2, dtype=torch.int8) for _ in range(2)]
    numbers = {"k_rope_scale": 20, "c_kv_scale": 3, "k_rope_offset": 5, "c_kv_offset": 7}
    options = {name: torch.tensor([[float(number)]]) for name, number in numbers.items()}
    write(ones, torch.ones(2), ones, 0 * ones, index, *caches, **options, v=4 * ones, epsilon=3.0)
    assert [cache.unique().item() for cache in caches] == [0.5 * 20 + 5, 4 * 3 + 7]


def test_interleave_rope():
    x = torch.tensor([[[[1.0, 2, 3, 4]]]])
    assert torch_npu.npu_interleave_rope(x, 0 * x, x / x).flatten().tolist() == [-2, -4, 1, 3]


def test_errors_use_the_vendors_names():
    *others, cache = positional(torch_call())
    with pytest.raises(ValueError, match=r"^\[npu_kv_rmsnorm_rope_cache\] ckv_cache: expected"):
        V1(*others, cache[1:], cache_mode="PA")
    with pytest.raises(ValueError, match="k_cache_dtype: expected None"):
        V2(*others, cache, cache_mode="PA", k_cache_dtype=torch.int8)


NPU = SimpleNamespace(type="npu", index=0)


def on_npu(*shape):
    return Mock(device=NPU, shape=shape)


@pytest.fixture
def vendor(monkeypatch):
    module = Mock(__name__="torch_npu")
    module.npu.get_device_name.return_value = "Ascend910B4"
    module.npu_kv_rmsnorm_rope_cache.return_value = ("k", "c", "k_rope", "c_kv")
    module.npu_kv_rmsnorm_rope_cache_v2.return_value = ("k_rope", "c_kv")
    monkeypatch.setitem(sys.modules, "torch_npu", module)
    return module


@pytest.mark.parametrize("write", [V1, V2])
@pytest.mark.parametrize("mode", ["PA_NZ", "pa_nz", 3])
def test_npu_tensors_are_forwarded(vendor, write, mode):
    tensors, scale = [on_npu(2, 1, 3, 64) for _ in range(7)], on_npu(64)
    results = write(*tensors, c_kv_scale=scale, epsilon=0.25, cache_mode=mode, is_output_kv=True)
    assert results == (*tensors[5:] * (write is V1), "k_rope", "c_kv")
    getattr(vendor, write.__name__).assert_called_once_with(
        *tensors, c_kv_scale=scale, epsilon=0.25, cache_mode="PA_NZ", is_output_kv=True
    )


def test_other_names_are_the_vendors(vendor, monkeypatch):
    assert torch_npu.npu_swiglu is vendor.npu_swiglu
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    with pytest.raises(AttributeError, match="npu_swiglu needs the vendor's torch_npu"):
        torch_npu.npu_swiglu()


def test_interleave_rope_is_forwarded(vendor):
    tensors = [on_npu() for _ in range(3)]
    assert torch_npu.npu_interleave_rope(*tensors) is vendor.npu_interleave_rope.return_value
    vendor.npu_interleave_rope.assert_called_once_with(*tensors)


A2, A3, A950 = "Ascend910B4", "Ascend910_9391", "Ascend950PR_9589"
OFFSET = {"c_kv_scale": on_npu(), "c_kv_offset": on_npu(), "cache_mode": "PA"}


@pytest.mark.parametrize(
    ("chip", "options", "rows", "refused"),
    [
        (A2, OFFSET, (3, 3), "c_kv_offset"),
        (A3, OFFSET, (3, 3), "c_kv_offset"),
        (A950, OFFSET, (3, 3), None),
        (A2, OFFSET | {"v": on_npu(2, 1, 3, 128)}, (3, 3), None),
        (A2, {"v": on_npu(2, 1, 3, 64)}, (3, 3), "v"),
        (A3, {"v": on_npu(2, 1, 3, 256)}, (3, 3), "v"),
        (A2, {"v": on_npu(2, 3, 128)}, (3, 3), "v"),
        (A2, {"v": on_npu(2, 1, 3, 128, 128)}, (3, 3), "v"),
        (A950, {"v": on_npu()}, (3, 3), "v"),
        (A950, {"is_output_kv": True}, (3, 3), "is_output_kv"),
        (A2, {"k_rope_scale": on_npu()}, (3, 3), "k_rope_scale"),
        (A2, {"cache_mode": "PA_NZ"}, (1, 3), "cos"),
        (A2, {"cache_mode": "PA_NZ"}, (3, 1), "sin"),
        (A2, {"cache_mode": "PA"}, (1, 1), None),
    ],
)
def test_what_a_chip_would_get_wrong_is_refused(vendor, chip, options, rows, refused):
    vendor.npu.get_device_name.return_value = chip
    tensors = [
        on_npu(2, 1, 3, 192 if "v" in options else 576),
        on_npu(),
        *(on_npu(2, 1, n, 64) for n in rows),
        *[on_npu()] * 3,
    ]
    if refused:
        with pytest.raises(ValueError, match=rf"\] {refused}: expected .* on {chip}"):
            V1(*tensors, **options)
    else:
        V1(*tensors, **options)
    assert vendor.npu_kv_rmsnorm_rope_cache.called == (not refused)


@pytest.mark.parametrize("write", [V1, V2])
def test_with_v_the_key_must_have_the_width_that_the_vendor_assumes(vendor, write):
    with pytest.raises(ValueError, match=r"kv: expected shape \[B, N, S, 192\] .* 256\]"):
        write(*[on_npu(2, 1, 3, 256)] * 7, v=on_npu(2, 1, 3, 128))
    assert not getattr(vendor, write.__name__).called


def test_a_cpu_cache_beside_npu_inputs_is_refused(vendor):
    with pytest.raises(TypeError, match=r"ckv_cache: expected device .* as kv, got cpu"):
        V1(*[on_npu()] * 6, torch.zeros(1))


def test_the_npu_selftest_runs_against_a_stand_in(vendor, monkeypatch, capsys):
    class OnNpu:
        device = NPU

        def __init__(self, tensor):
            self.shape, self.cpu = tensor.shape, lambda: tensor

    def on_cpu(function):
        def unwrap(value):
            return value.cpu() if isinstance(value, OnNpu) else value

        return lambda *a, **k: function(*map(unwrap, a), **{n: unwrap(v) for n, v in k.items()})

    monkeypatch.setattr(torch.Tensor, "npu", lambda tensor: OnNpu(tensor), raising=False)
    vendor.npu_kv_rmsnorm_rope_cache.side_effect = on_cpu(V1)
    vendor.npu_interleave_rope.side_effect = on_cpu(torch_npu.npu_interleave_rope)
    assert main(["selftest", "--device", "npu"]) == 0
    assert "21 ok, 1 skipped, 0 failed" in capsys.readouterr().out

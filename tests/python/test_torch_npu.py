"""torch_npu's spellings: real values on the CPU, and forwarding to a stand-in for the vendor."""

import copy
import inspect
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

from latentops import torch_npu
from latentops._devices import Cpu
from latentops.cli import main, selftest, selftest_torch_npu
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
    assert torch_npu._npu_reshape_and_cache is vendor._npu_reshape_and_cache
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    with pytest.raises(AttributeError, match="npu_swiglu needs the vendor's torch_npu"):
        torch_npu.npu_swiglu()
    assert not hasattr(torch_npu, "_npu_reshape_and_cache")


@pytest.mark.parametrize("name", sorted(set(torch_npu.__all__) - {V1.__name__, V2.__name__}))
def test_a_call_is_forwarded_as_it_was_written(vendor, name):
    """Even with the options that the CPU refuses, and with no default added."""
    ours, theirs = getattr(torch_npu, name), getattr(vendor, name)
    parameters = inspect.signature(ours).parameters.values()
    required = [on_npu() for each in parameters if each.default is each.empty]
    every = {each.name: on_npu() for each in parameters}
    for args, kwargs in ((required, {}), ([], every)):
        assert ours(*args, **kwargs) is theirs.return_value
        assert theirs.call_args == (tuple(args), kwargs)


def test_lists_and_numbers_beside_npu_tensors(vendor):
    torch_npu.npu_attention_update([on_npu()], (on_npu(),), 0)
    with pytest.raises(TypeError, match=r"local_out: expected device .* as lse, got cpu"):
        torch_npu.npu_attention_update([on_npu()], [on_npu(), torch.zeros(1, 1)], 0)
    assert vendor.npu_attention_update.call_count == 1
    tensors, options = [on_npu()] * 3, {"scale": np.float64(1), "actual_seq_lengths": torch.ones(1)}
    torch_npu.npu_fused_infer_attention_score(*tensors, **options)
    vendor.npu_fused_infer_attention_score.assert_called_once_with(*tensors, **options)


def test_the_out_overload_is_forwarded(vendor):
    tensors, options = [on_npu()] * 3, {"workspace": on_npu(), "out": [on_npu(), on_npu()]}
    torch_npu.npu_fused_infer_attention_score_v2.out(*tensors, **options)
    vendor.npu_fused_infer_attention_score_v2.out.assert_called_once_with(*tensors, **options)


def test_under_the_vendors_name_an_npu_call_does_not_recur(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    from torch_npu import npu_rms_norm

    assert npu_rms_norm(torch.ones(1, 4), torch.ones(4), 3.0)[0].tolist() == [[0.5] * 4]
    with pytest.raises(ImportError, match="NPU tensors need the vendor's torch_npu"):
        npu_rms_norm(on_npu(), on_npu())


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
            if isinstance(value, list):
                return [unwrap(each) for each in value]
            return value.cpu() if isinstance(value, OnNpu) else value

        return lambda *a, **k: function(*map(unwrap, a), **{n: unwrap(v) for n, v in k.items()})

    monkeypatch.setattr(torch.Tensor, "npu", lambda tensor: OnNpu(tensor), raising=False)
    for name in torch_npu.__all__:
        getattr(vendor, name).side_effect = on_cpu(getattr(torch_npu, name))
    vendor.npu_format_cast.side_effect = lambda tensor, format: tensor  # It stays on the NPU.
    monkeypatch.setattr(selftest_torch_npu, "HIDDEN", 64)
    assert main(["selftest", "--device", "npu"]) == 0
    passed = 21 + len(selftest_torch_npu.CASES)
    assert f"{passed} ok, 1 skipped, 0 failed" in capsys.readouterr().out
    unused = [name for name in torch_npu.__all__ if not getattr(vendor, name).called]
    assert unused == ["npu_kv_rmsnorm_rope_cache_v2"]


@pytest.mark.parametrize("case", selftest_torch_npu.CASES, ids=str)
def test_the_selftest_finds_an_operator_that_does_nothing(monkeypatch, case):
    """Its results have the right shapes, and it writes to copies of its arguments."""
    right = getattr(torch_npu, case.op)

    def idle(*args, **kwargs):
        results = right(*copy.deepcopy(args), **kwargs)
        return tree_map_only(torch.Tensor, torch.zeros_like, results)

    monkeypatch.setattr(torch_npu, case.op, idle)
    monkeypatch.setattr(selftest_torch_npu, "HIDDEN", 64)
    assert case.error(Cpu()) > 1


def test_without_torch_the_selftest_skips_these_rows(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(selftest, "CASES", [])
    assert main(["selftest"]) == 0
    assert f"0 ok, {len(selftest_torch_npu.CASES)} skipped" in capsys.readouterr().out

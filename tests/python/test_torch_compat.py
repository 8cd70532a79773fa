"""The workarounds for torch's compiler apply only where needed, and fail closed."""

import importlib
import runpy
import sys

import pytest
import torch
import torch._dynamo

import latentops as lo
from latentops.torch import _compat

functionalize = importlib.import_module("torch._higher_order_ops.auto_functionalize")


@pytest.fixture(autouse=True)
def _compile_afresh():
    torch.compiler.reset()


def compiled_write():
    return torch.compile(lambda x, out: lo.silu(x, out=out), backend="aot_eager", fullgraph=True)


def switch_off(monkeypatch):
    monkeypatch.setenv("LATENTOPS_TORCH_WORKAROUNDS", "0")
    fresh = runpy.run_path(_compat.__file__)
    monkeypatch.setattr(_compat, "_IS_ON", fresh["_IS_ON"])


def fail_to_load(monkeypatch):
    monkeypatch.delitem(sys.modules, "latentops.torch._compat._aliases")


def rename_torchs_module(monkeypatch):
    monkeypatch.delitem(sys.modules, "latentops.torch._compat._offsets", raising=False)
    monkeypatch.setitem(_compat._FOR_WRITES, "_offsets", "torch._inductor.no_longer_here")


@pytest.mark.parametrize("lose", [switch_off, fail_to_load, rename_torchs_module])
def test_without_a_workaround_only_whole_tensors_are_written(lose, monkeypatch):
    lose(monkeypatch)
    x, pool, whole = torch.ones(4), torch.zeros(2, 4), torch.zeros(4)
    for layer in pool:
        with pytest.raises(RuntimeError, match=r"\[silu\] out: expected a whole tensor"):
            compiled_write()(x, layer)
    assert not pool.any()
    compiled_write()(x, whole)
    lo.silu(x, out=pool[1])  # An eager call needs no workaround.
    torch.testing.assert_close([whole, pool[1]], [x.sigmoid()] * 2)


def test_the_switch_leaves_torch_alone(monkeypatch):
    switch_off(monkeypatch)
    loaded = []
    monkeypatch.setattr(_compat, "import_after", lambda *names: loaded.append(names))
    _compat.install()
    assert loaded == []


def test_the_back_end_is_refused_while_hooks_are_unguarded(monkeypatch):
    switch_off(monkeypatch)
    compiled = torch.compile(lambda x: x + 1, backend="latentops")
    with pytest.raises(RuntimeError, match="skip_nnmodule_hook_guards = False"):
        compiled(torch.ones(1))
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
        assert compiled(torch.ones(1)) == 2
        with (
            torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
            pytest.raises(RuntimeError, match="registered for all modules"),
        ):
            compiled(torch.ones(1))


def test_the_switch_takes_only_0_or_1(monkeypatch):
    monkeypatch.setenv("LATENTOPS_TORCH_WORKAROUNDS", "on")
    with pytest.raises(ValueError, match="LATENTOPS_TORCH_WORKAROUNDS: expected 0 or 1, got 'on'"):
        runpy.run_path(_compat.__file__)


@pytest.mark.parametrize(
    ("find", "is_replaced"),
    [
        (lambda base, view: (0, 1, 3), False),
        (lambda base, view: None, False),
        (lambda base, view: (0, view.storage_offset() // 3, view.storage_offset() // 3 + 2), True),
    ],
    ids=["mended", "by strides", "from the storage"],
)
def test_torchs_slicing_is_replaced_only_if_it_is_wrong(find, is_replaced, monkeypatch):
    monkeypatch.setattr(functionalize, "try_use_slice", find)
    runpy.run_path(_compat._slices.__file__)
    assert (functionalize.try_use_slice is not find) == is_replaced


def test_an_unknown_fault_in_slicing_fails_the_workaround(monkeypatch):
    monkeypatch.setattr(functionalize, "try_use_slice", lambda base, view: (1, 0, 3))
    with pytest.raises(ImportError, match="does not know"):
        runpy.run_path(_compat._slices.__file__)


def test_an_untested_torch_refuses_overlapping_arguments(monkeypatch):
    monkeypatch.setattr(_compat._aliases, "_GUARDS_ARE_TESTED", False)
    pool = torch.ones(2, 3, 8)
    with pytest.raises((RuntimeError, ValueError), match="overlaps no other argument"):
        compiled_write()(pool[1], pool[1])
    compiled_write()(torch.zeros(3, 8), pool[1])
    assert pool.sum((1, 2)).tolist() == [24, 0]

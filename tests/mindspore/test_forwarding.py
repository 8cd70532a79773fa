"""With Ascend as the device, calls go to a stand-in for the vendor's ms_custom_ops."""

import sys
from types import SimpleNamespace

import mindspore as ms
import pytest

import latentops.mindspore as ms_custom_ops
from latentops.mindspore import _context

TENSORS = [ms.Tensor([float(number)]) for number in range(11)]


def kv_rmsnorm_rope_cache(*arguments):
    return arguments[:7], arguments[7:]


def step(*arguments):
    return ms_custom_ops.kv_rmsnorm_rope_cache(*arguments)


@pytest.fixture
def chip(monkeypatch):
    """Only our module is told of an Ascend: MindSpore itself must go on using the CPU."""
    named = SimpleNamespace(name="ascend910b")
    context = SimpleNamespace(get_ascend_soc_version=lambda: named.name)
    monkeypatch.setattr(_context, "MSContext", SimpleNamespace(get_instance=lambda: context))
    monkeypatch.setattr(_context, "ms", SimpleNamespace(get_context=lambda _: "Ascend"))
    monkeypatch.setitem(sys.modules, "ms_custom_ops", sys.modules[__name__])
    return named


def test_all_fourteen_arguments_are_forwarded_in_order(chip):
    chip.name = "ascend950"
    first, rest = step(*TENSORS, 0.25, 3, True)
    assert [float(value) for value in (*first, *rest)] == [*range(11), 0.25, 3, 1]


def test_a_compiled_call_without_offsets_is_forwarded(chip):
    chip.name = "ascend950"
    first, rest = ms.jit(step)(*TENSORS[:9], None, None, 0.25, 3, True)
    given = [value if value is None else float(value) for value in (*first, *rest)]
    assert given == [*range(9), None, None, 0.25, 3, 1]


@pytest.mark.parametrize(
    ("offsets", "name"),
    [
        (TENSORS[9:], "k_rope_offset"),
        ([TENSORS[9], None], "k_rope_offset"),
        ([None, TENSORS[10]], "c_kv_offset"),
    ],
)
def test_offsets_are_refused_in_a_compiled_call(chip, offsets, name):
    chip.name = "ascend950"
    with pytest.raises(ValueError, match=f"{name}: expected None .*k_rope_offset for both"):
        ms.jit(step)(*TENSORS[:9], *offsets, 1e-5, 2, False)


def test_the_cache_is_forwarded_under_its_other_name(wrap, chip):
    def by_name(*tensors):
        return ms_custom_ops.kv_rmsnorm_rope_cache(*tensors[:6], ckv_cache=tensors[6])[0]

    assert [float(value) for value in wrap(by_name)(*TENSORS[:7])] == [*range(7)]


@pytest.mark.parametrize("name", ["ascend910b", "ascend910_93"])
def test_offsets_are_refused_on_atlas(wrap, chip, name):
    chip.name = name
    with pytest.raises(ValueError, match=f"c_kv_offset: expected None on {name}"):
        wrap(step)(*TENSORS[:9], None, TENSORS[10], 1e-5, 2, False)


def test_the_vendors_package_is_named_when_missing(chip, monkeypatch):
    monkeypatch.setitem(sys.modules, "ms_custom_ops", None)
    with pytest.raises(ImportError, match="needs the vendor's ms_custom_ops"):
        step(*TENSORS[:7])


def test_norm_rope_reshape_is_not_forwarded(chip):
    with pytest.raises(TypeError, match="device: expected CPU, got Ascend"):
        ms_custom_ops.norm_rope_reshape(*TENSORS[:7])


# Each operator's tensors and options, as the vendor's manual orders them.
SIGNATURES = {
    "mla": (10, [32, 0.0, 1, 0, 0, 0]),
    "ring_mla": (17, [0, 1.0, 0, 0, 0]),
    "fa_update": (2, [0, 1]),
    "reshape_and_cache": (5, [0, 0]),
    "paged_cache_load": (5, [0, False, False]),
    "lightning_indexer": (6, [0, 0, 2048, 3]),
    "sparse_flash_attention": (9, [1.0, 1, 0, 0, 3]),
}


def echo(*arguments):
    return arguments[:1], arguments[1:]


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_other_operators_are_forwarded_in_order(wrap, chip, monkeypatch, name):
    monkeypatch.setattr(sys.modules[__name__], name, echo, raising=False)
    operator, (count, defaults) = getattr(ms_custom_ops, name), SIGNATURES[name]

    def forward(*arguments):
        return operator(*arguments)

    tensors = [ms.Tensor([float(number)]) for number in range(count)]
    numbers = list(range(count + len(defaults)))  # The CPU would refuse such options.
    first, rest = wrap(forward)(*tensors, *numbers[count:])
    assert [float(value) for value in (*first, *rest)] == numbers
    assert list(operator(*tensors)[1][count - 1 :]) == defaults


def test_we_do_not_forward_to_ourselves(chip, monkeypatch):
    monkeypatch.setitem(sys.modules, "ms_custom_ops", ms_custom_ops)
    with pytest.raises(ImportError, match=r"\[fa_update\] on Ascend needs the vendor's"):
        ms_custom_ops.fa_update(*TENSORS[:2])

"""What is particular to CUDA tensors. The operators' own tests run on them through `backend`."""

import runpy
import sys
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import gpu
import latentops as lo
from latentops import _native
from latentops.cli import main, selftest
from latentops.cli.new_op import KINDS
from latentops.testing import check_op
from support import BUILT_INS, CPU_ONLY, ROOT, run_python

on_hardware = pytest.mark.skipif(gpu.IS_EMULATED, reason="it needs a real GPU")
under_emulation = pytest.mark.skipif(not gpu.IS_EMULATED, reason="it needs the CUDA emulator")


class Step:
    """A decode step of two sequences. Queries are zeros, so attention gives the rows' mean."""

    def __init__(self, device):
        self.kv = torch.ones(2, 576, dtype=torch.bfloat16, device=device)
        self.cache = lo.LatentCache.allocate(32, 64, like=self.kv)
        self.q = self.kv.new_zeros(2, 16, 576)
        self.table = torch.arange(32, device=device).view(2, 16)
        self.lengths = torch.tensor([1, 2], device=device)

    def __call__(self):
        slots = self.table[:, 0] * 64 + self.lengths - 1
        lo.cache_write(self.cache, self.kv, None, None, None, slots)
        q = self.q[..., :512], self.q[..., 512:]
        return lo.mla_attention(*q, self.cache, self.table, self.lengths, scale=1)[0][:, 0, 0]


def test_every_operator_but_those_for_the_cpu_alone_has_a_kernel():
    for name, backends in lo.list_ops().items():
        has_kernel = "cuda" in lo.info()["backends"] and name not in CPU_ONLY
        assert backends == ["cpu", "cuda"][: 1 + has_kernel]


def test_with_no_gpu_the_cpu_works_and_a_cuda_tensor_is_refused():
    printed = run_python(
        """
        import numpy as np, torch, gpu, latentops as lo
        print(lo.rms_norm(np.full(1, 3, np.float32), np.ones(1, np.float32), epsilon=0))
        x, gamma, out = (gpu.Foreign(torch.ones(1)) for _ in range(3))
        try:
            lo.rms_norm(x, gamma, out=out)
        except (TypeError, RuntimeError) as error:
            print(type(error).__name__, error)
        lo.check_device_errors()
        """,
        CUDA_VISIBLE_DEVICES="",
        LD_PRELOAD="",
    )
    refusal = (
        "RuntimeError [rms_norm] CUDA failed at finding the current device: "
        if "cuda" in lo.info()["backends"]
        else "TypeError [rms_norm] x: expected device cpu, as this build has no cuda kernel for it"
    )
    assert printed.startswith(f"[1.]\n{refusal}")


def test_the_selftest_passes_every_case(cuda, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    status, printed = main(["selftest", "--device", "cuda"]), capsys.readouterr().out
    assert f"{len(selftest.CASES)} ok, 0 skipped, 0 failed" in printed
    assert status == 0


def test_nothing_is_copied_between_devices_in_silence(cuda):
    q = torch.ones(1, 1, 1, 4, device=cuda)
    with pytest.raises(TypeError, match=r"q: expected device cpu, as .* no cuda kernel for it"):
        lo.attention(q, q, q)
    with pytest.raises(TypeError, match="gamma: expected device cuda:0, as x, got cpu"):
        lo.rms_norm(q, np.ones(4, np.float32))


def test_a_bad_index_is_skipped_and_raised_once(cuda):
    step = Step(cuda)
    lo.cache_write(step.cache, step.kv, None, None, None, torch.tensor([2048, 1], device=cuda))
    with pytest.raises(IndexError, match=r"\[cache_write\] slots: .* 2048 at position 0 on cuda:0"):
        lo.check_device_errors()
    assert step.cache.tensors[0].sum((0, 2)).tolist() == [0, 576] + [0] * 62


def test_another_producer_waits_for_the_default_stream_and_brings_its_outputs(cuda):
    step = Step(cuda)
    step()
    q, out, lse = step.q, torch.empty_like(step.q[..., :512]), torch.empty(2, 16, device=cuda)
    cache = lo.LatentCache.from_rows(gpu.Foreign(step.cache.tensors[0]))
    latent, rope, *indices = map(
        gpu.Foreign, (q[..., :512], q[..., 512:], step.table, step.lengths)
    )
    with pytest.raises(TypeError, match=r"out: expected a tensor to fill \(out=\)"):
        lo.mla_attention(latent, rope, cache, *indices, scale=1)
    lo.mla_attention(latent, rope, cache, *indices, scale=1, out=(gpu.Foreign(out), lse))
    assert out[:, 0, 0].tolist() == [1, 0.5]
    assert set(rope.streams) == {1}
    with pytest.raises(TypeError, match="like: expected a torch or CuPy array"):
        lo.LatentCache.allocate(1, 1, like=latent)
    with pytest.raises(TypeError, match="dequant_scale: expected a tensor on the rows' GPU"):
        lo.LatentCache.from_rows(latent, dequant_scale=0.5)


def test_managed_memory_is_taken_as_the_gpus(cuda):
    x = torch.full((4,), 3.0, device=cuda)
    gamma = gpu.Foreign(x, kind=13)
    assert lo.rms_norm(x, gamma, epsilon=0).tolist() == pytest.approx([3] * 4)
    assert gamma.streams == [1]


def test_another_librarys_temporary_is_held_until_its_kernel_has_ended(cuda, monkeypatch):
    has_ended, mark = False, _native.mark_stream

    def mark_a_slow_stream(*where):
        has_passed = mark(*where)
        return lambda: has_passed() and has_ended

    monkeypatch.setattr(_native, "mark_stream", mark_a_slow_stream)
    x = torch.ones(4, device=cuda)
    temporary = gpu.Foreign(x.clone())
    watched = weakref.ref(temporary)
    lo.rms_norm(x, temporary)
    del temporary
    lo.rms_norm(x, x).tolist()
    assert watched() is not None
    has_ended = True
    lo.rms_norm(x, x)
    assert watched() is None


@under_emulation
def test_the_launch_gets_torchs_current_stream(cuda, monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0x1000)
    gamma = gpu.Foreign(torch.ones(4))
    with pytest.raises(RuntimeError, match="a launch: invalid resource handle"):
        lo.rms_norm(torch.ones(4), gamma)
    assert gamma.streams == [0x1000]


@under_emulation
def test_a_stand_in_for_cupy_gives_its_stream_and_its_arrays(cuda, monkeypatch):
    class Array(gpu.Foreign):
        device = nullcontext()

    stream = SimpleNamespace(ptr=0)
    cupy = SimpleNamespace(
        ndarray=Array,
        empty=lambda shape, dtype: Array(torch.from_numpy(np.empty(shape, dtype))),
        cuda=SimpleNamespace(get_current_stream=lambda: stream),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    x = Array(torch.full((2,), 3.0))
    assert lo.rms_norm(x, x, epsilon=0).tensor.tolist() == pytest.approx([3, 3])
    stream.ptr = 0x1000
    with pytest.raises(RuntimeError, match="invalid resource handle"):
        lo.rms_norm(x, x)


@on_hardware
def test_cupy_arrays_give_cupy_arrays(cuda):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.full((4, 512), 3, cupy.float16)
        cache = lo.LatentCache.allocate(1, 4, 512, 0, format="fp16", like=x)
        lo.cache_write(cache, lo.rms_norm(x, x[0]), None, None, None, cupy.arange(4))
        assert bool((cache.tensors[0] == 3).all())


@on_hardware
def test_a_call_follows_slow_work_on_its_stream(cuda):
    step, stream = Step(cuda), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        step.kv.fill_(4)
        assert step().tolist() == [4, 2]


@on_hardware
def test_a_graph_follows_later_values_and_lengths(cuda):
    step, graph = Step(cuda), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        means = step()
    step.kv.fill_(2048)
    step.lengths.copy_(torch.tensor([1024, 4]))
    graph.replay()
    assert means.tolist() == [2, 512]


@on_hardware
def test_a_compiled_step_writes_the_callers_cache(cuda):
    step = Step(cuda)
    assert torch.compile(step.__call__, fullgraph=True)().tolist() == [1, 0.5]
    assert step.cache.tensors[0].sum(dtype=torch.float32) == 2 * 576


@pytest.mark.parametrize("kind", KINDS)
def test_a_scaffold_compiled_into_the_library_is_right(cuda, kind):
    if KINDS[kind] not in BUILT_INS:
        pytest.skip("only the emulator's build holds it")
    reference = runpy.run_path(ROOT / "python/latentops/scaffold" / kind / "reference.py")
    options = {"options": {"alpha": 0.7}, "sizes": [(0, 3), (5, 67)]}
    check_op(KINDS[kind], reference["reference"], backends=["cuda", "portable"], **options)

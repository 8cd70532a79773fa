import json
import sys

import numpy as np
import pytest

import latentops as lo
from latentops import _dispatch
from latentops._devices import Cpu
from latentops.cli import demo, main, selftest, selftest_cache, selftest_rows
from support import BUILT_INS, CPU_ONLY, run


def test_the_demo_checks_and_times_each_step(capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert all(
        words in printed
        for words in (
            lo.info()["isa"],
            "decode",
            "prefill",
            "fp8_ds_mla",
            "q4_0",
            "bandwidth",
            "OK",
        )
    )


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("kv_rmsnorm_rope_cache", {"epsilon": 0.01}),
        ("mla_attention", {"scale": 0.04}),
        ("linear", {"bias": np.ones(10944, np.float32)}),
    ],
)
def test_the_demo_fails_on_a_wrong_result(capsys, monkeypatch, name, fault):
    right = getattr(lo, name)
    monkeypatch.setattr(lo, name, lambda *tensors, **options: right(*tensors, **options | fault))
    monkeypatch.setattr(demo, "STEPS", demo.STEPS[:1])
    assert main(["demo"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_the_selftest_passes_every_case(capsys):
    assert main(["selftest", "--device", "cpu"]) == 0
    assert f"{len(selftest.cases_of('cpu'))} ok, 0 skipped, 0 failed" in capsys.readouterr().out


def test_the_selftest_calls_every_operator_that_has_a_cuda_kernel():
    with_cuda = BUILT_INS - CPU_ONLY
    if "cuda" in lo.info()["backends"]:
        assert with_cuda == {op for op in BUILT_INS if "cuda" in lo.list_ops()[op]}
    with lo.profile() as profile:
        for case in selftest.CASES:
            case.error(Cpu())
    assert with_cuda - {call.op for call in profile.calls} == set()


@pytest.mark.parametrize("case", selftest_rows.CASES, ids=str)
@pytest.mark.parametrize("suffix", ["", "_backward"])
def test_the_selftest_finds_a_wrong_result_or_gradient(monkeypatch, case, suffix):
    name, operator = case.op + suffix, _dispatch.operator

    def wrong(*values):
        results = operator(name)(*values)
        (results[-1] if isinstance(results, tuple) else results).flat[-1] += 1
        return results

    monkeypatch.setattr(_dispatch, "operator", lambda op: wrong if op == name else operator(op))
    assert case.error(Cpu()) > 1


@pytest.mark.parametrize("name", ["mla_attention", "lightning_indexer"])
def test_the_selftest_finds_packed_queries_that_see_later_tokens(monkeypatch, name):
    right = getattr(lo, name)
    monkeypatch.setattr(lo, name, lambda *given, **named: right(*given, **named, causal=False))
    assert selftest_cache.PackedQueriesCase("bfloat16").error(Cpu()) > 1


@pytest.mark.parametrize("fault", ["stray write", "NaN", "other style"])
def test_the_selftest_finds_a_fault(capsys, monkeypatch, fault):
    right = lo.kv_rmsnorm_rope_cache

    def wrong(*tensors, **options):
        right(*tensors, **options, rope="pairs" if fault == "other style" else "pairs_to_halves")
        latents = tensors[6]
        if fault != "other style":
            latents[latents == selftest.SENTINEL] = np.nan if fault == "NaN" else 99.0625

    monkeypatch.setattr(lo, "kv_rmsnorm_rope_cache", wrong)
    monkeypatch.setattr(selftest, "cases_of", lambda device: selftest.CASES[:1])
    assert main(["selftest"]) == 1
    assert "0 ok, 0 skipped, 1 failed" in capsys.readouterr().out


def test_the_selftest_names_what_an_npu_needs(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert main(["selftest", "--device", "npu"]) == 2
    assert "needs torch_npu" in capsys.readouterr().err


def test_the_selftest_names_what_a_gpu_needs():
    printed = run(
        sys.executable,
        "-m",
        "latentops",
        "selftest",
        "--device=cuda",
        status=2,
        CUDA_VISIBLE_DEVICES="",
    )
    assert ("finds no GPU" if "cuda" in lo.info()["backends"] else "LATENTOPS_CUDA=ON") in printed


@pytest.mark.parametrize("name", ["mla_attention", "sparse_mla_attention", "merge_attention"])
def test_the_selftest_finds_wrong_attention(capsys, monkeypatch, name):
    right = getattr(lo, name)

    def wrong(*tensors, **options):
        out, lse = right(*tensors, **options)
        return (out * 1.02).astype(out.dtype), lse

    monkeypatch.setattr(lo, name, wrong)
    monkeypatch.setattr(
        selftest, "cases_of", lambda device: [selftest_cache.AttentionCase("bf16", "bfloat16", 16)]
    )
    assert main(["selftest"]) == 1
    assert "0 ok, 0 skipped, 1 failed" in capsys.readouterr().out


def test_info(capsys):
    assert main(["info"]) == 0
    assert lo.info()["isa"] in capsys.readouterr().out
    assert main(["info", "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= lo.info().items()


def test_a_bad_variable_is_named_in_one_line():
    printed = run(sys.executable, "-m", "latentops", "info", status=2, LATENTOPS_ISA="mmx")
    assert printed.count("\n") == 1
    assert "LATENTOPS_ISA" in printed

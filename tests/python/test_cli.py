import json
import sys

import latentops as lo
from latentops.cli import demo, main
from support import run


def test_the_demo_checks_and_times_both_steps(capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in (lo.info()["isa"], "decode", "prefill", "OK"))


def test_the_demo_fails_on_a_wrong_result(capsys, monkeypatch):
    right = lo.kv_rmsnorm_rope_cache
    monkeypatch.setattr(lo, "kv_rmsnorm_rope_cache", lambda *a, **k: right(*a, **k, epsilon=0.01))
    monkeypatch.setattr(demo, "STEPS", demo.STEPS[:1])
    assert main(["demo"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_info(capsys):
    assert main(["info"]) == 0
    assert lo.info()["isa"] in capsys.readouterr().out
    assert main(["info", "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= lo.info().items()


def test_a_bad_variable_is_named_in_one_line():
    printed = run(sys.executable, "-m", "latentops", "info", status=2, LATENTOPS_ISA="mmx")
    assert printed.count("\n") == 1
    assert "LATENTOPS_ISA" in printed

import json
import sys

import numpy as np
import pytest

import latentops as lo
from latentops.cli import main
from support import paged_call, run

X = np.ones((4, 256), np.float32)


def events_in(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def test_it_records_only_inside_its_block_and_groups_like_calls(tmp_path):
    lo.sigmoid(X)
    with lo.profile() as profile:
        for x in (X, X[0], X):
            lo.sigmoid(x)
        with pytest.raises(TypeError):
            lo.sigmoid(None)
        lo.rms_norm(X.astype(float), X[0])
    lo.sigmoid(X)
    first, *_, last = profile.calls
    assert first.tensors == {"x": ("fp32", (4, 256)), "y": ("fp32", (4, 256))}
    assert (first.bytes, last.kernel) == (8192, "reference")
    assert first.kernel.startswith(lo.info()["isa"])
    least = max(first.bytes / first.bandwidth, first.operations / first.peak)
    assert first.share == pytest.approx(least / first.seconds)
    assert sorted(line.split()[:2] for line in profile.table().splitlines()[1:-1]) == [
        ["rms_norm", "1"],
        ["sigmoid", "1"],
        ["sigmoid", "2"],
    ]
    assert len(profile.table(each_call=True).splitlines()) == 6

    profile.save(tmp_path / "trace.json")
    events = events_in(tmp_path / "trace.json")
    assert [event["name"] for event in events] == ["sigmoid"] * 3 + ["rms_norm"]
    assert events[1]["args"]["tensors"]["x"] == "fp32[256]"
    gap = events[1]["ts"] - events[0]["ts"] - events[0]["dur"]
    assert events[1]["args"]["idle_before_us"] == pytest.approx(gap, abs=0.01)
    profile.plot(tmp_path / "roofline.png")
    assert (tmp_path / "roofline.png").read_bytes().startswith(b"\x89PNG")


def test_costs_count_the_rows_that_are_touched_and_not_the_cache():
    cache = lo.LatentCache.allocate(100, 16, format="fp16")
    q = np.ones((3, 2, 576), np.float16)
    with lo.profile() as profile:
        lo.kv_rmsnorm_rope_cache(**paged_call(8))
        table, lengths, queries = np.array([[0, 1]]), np.array([20]), np.array([3])
        lo.mla_attention(
            q[..., :512], q[..., 512:], cache, table, lengths, scale=1, query_lens=queries
        )
        lo.cache_read(cache, np.arange(5))
    write, attend, read = profile.calls
    assert write.bytes == 8 * 2 * (576 + 64 + 64 + 576)
    assert attend.operations == 2 * (18 + 19 + 20) * 2 * (576 + 512)
    assert attend.bytes == 20 * 1152 + 3 * 2 * 2 * (576 + 512)
    assert read.bytes == 5 * 576 * (2 + 4)


def test_its_memory_is_bounded():
    with lo.profile(max_calls=3) as profile:
        for _ in range(1000):
            lo.sigmoid(X)
    assert (len(profile.calls), profile.dropped) == (3, 997)


def test_an_empty_one_reports_and_misuse_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="not been started"):
        lo.profile().table()
    with pytest.raises(ValueError, match="max_calls: expected"):
        lo.profile(max_calls=0)
    with lo.profile() as profile:
        lo.sigmoid(X[:0])
    profile.plot(tmp_path / "empty.svg")
    profile.save(tmp_path / "empty.json")
    assert events_in(tmp_path / "empty.json")[0]["args"]["bytes"] == 0
    with pytest.raises(FileNotFoundError, match=r"\[profile\] path .*missing"):
        profile.save(tmp_path / "missing" / "trace.json")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty.json", "empty.svg"]


def test_the_command_reports_a_script_that_exits_and_passes_on_its_status(tmp_path):
    (tmp_path / "helper.py").write_text("import numpy\nX = numpy.ones(3)")
    (tmp_path / "script.py").write_text(
        "import os, sys, threading, helper, latentops\nos.chdir('/')\n"
        "threading.Timer(0.2, latentops.sigmoid, [helper.X]).start()\n"
        "print(__name__, sys.argv[1:])\nsys.exit(3)"
    )
    command = ("profile", "-o", "trace.json", "script.py", "--plot", "x")
    printed = run(sys.executable, "-m", "latentops", *command, cwd=tmp_path, status=3)
    assert printed.startswith("__main__ ['--plot', 'x']\noperator")
    assert [event["name"] for event in events_in(tmp_path / "trace.json")] == ["sigmoid"]


@pytest.mark.parametrize(
    "words",
    [
        ["missing.py"],
        ["-o", "/missing/t.json", __file__],
        ["-o", __file__, __file__],
        ["--plot", "p.doc", __file__],
    ],
)
def test_the_command_refuses_before_it_runs_the_script(words, capsys):
    assert main(["profile", *words]) == 2
    assert ": expected" in capsys.readouterr().err

"""`latentops new-op` and the tutorial, against the installed package."""

import json
import os
import re
import sys

import pytest

import tutorial
from latentops.cli import main
from latentops.cli.new_op import KINDS
from support import run

NO_CUDA = {"LATENTOPS_CUDA": "OFF"}  # tests/cuda builds that half


@pytest.mark.parametrize("kind", KINDS)
def test_the_project_builds_and_passes_its_own_tests(tmp_path, kind):
    """The tutorial's test runs each kind's Python tests."""
    project = tmp_path / "my project"
    assert main(["new-op", "mine", str(project), "--kind", kind]) == 0
    # With no `latentops` on the PATH, it finds the package that wrote it.
    cmake, ninja = (run("which", tool).strip() for tool in ("cmake", "ninja"))
    bare = {"PATH": os.defpath, **NO_CUDA}
    run(cmake, "-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}", "-B", "build", cwd=project, **bare)
    assert "warning" not in run("cmake", "--build", "build", cwd=project)
    assert "latentops" not in run("readelf", "-d", project / "build" / "libmine.so")
    assert "1/1" in run("ctest", "--test-dir", "build", cwd=project)
    tuning = tmp_path / "tuning.txt"
    printed = run(sys.executable, project / "benchmark.py", "--tune", LATENTOPS_TUNING=str(tuning))
    assert "1,048,576 values" in printed
    assert "mine.grain" in tuning.read_text()


@pytest.mark.parametrize(
    "name", ["2x", "a-b", "a b", "../a", "é", "a\n", "", "_a", "lambda", "rope", "a" * 56]
)
def test_a_name_that_is_no_free_identifier_is_refused(name, tmp_path, capsys):
    assert main(["new-op", "--", name, str(tmp_path / "project")]) == 2
    assert "NAME: expected" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("obstacle", ["benchmark.py", "tests"])
def test_nothing_is_overwritten_or_half_written(obstacle, tmp_path, capsys):
    (tmp_path / obstacle).write_text("mine")
    assert main(["new-op", "fresh", str(tmp_path)]) == 2
    assert obstacle in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(obstacle, "mine")]


def test_the_tutorial_runs(tmp_path):
    scripts = tutorial.follow(
        tmp_path, lambda code: run("bash", "-ec", code, cwd=tmp_path, **NO_CUDA)
    )
    printed = "".join(scripts)
    assert printed.count("4 passed") == 2
    assert "Return gate * sigmoid(alpha * gate) * up.\n\nArgs:\n    gate: fp16" in printed
    assert len(tutorial.tuning_figures(printed)) == 3
    first, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < first / 2
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [e["name"] for e in events if e["ph"] == "X"] == ["swiglu", "swiglu_backward"] * 100
    assert (tmp_path / "roofline.svg").stat().st_size > 0

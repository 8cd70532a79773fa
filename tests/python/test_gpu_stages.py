"""The stages of tools/test-gpu, with stand-ins for the compiler, Python and the GPU's tools."""

import os
import re
import shutil

import pytest

from support import ROOT, run

ALL = ["selftest", "python", "memcheck", "racecheck", "synccheck"]
ALL += ["cpp", "indices", "example", "benchmark"]

# It logs its command line, and fails or hangs if that holds the words in FAILS or HANGS.
STAND_IN = """#!/bin/bash
line="${0##*/} $*"
echo "$line" >> "$CALLS"
[[ $line == *get_device_capability* ]] && echo 90
[[ $line == "cmake --install"* ]] && mkdir -p "$4"
[[ -n $HANGS && $line == *"$HANGS"* ]] && sleep 60
[[ -z $FAILS || $line != *"$FAILS"* ]]
"""


@pytest.fixture
def stages(tmp_path):
    """Return a function that runs the script, and gives its output and the commands that it ran."""
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    programs = [f"bin/{name}" for name in ("cmake", "ninja", "python3", "compute-sanitizer")]
    programs += ["build/gpu/tests/cpp/latentops_tests", "build/gpu-example/two_streams"]
    for name in (*programs, "build/gpu/CMakeFiles/3/CMakeCUDACompiler.cmake"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(STAND_IN)
        (tmp_path / name).chmod(0o755)
    for folder in ("python/latentops", "build/googletest/usr"):
        (tmp_path / folder).mkdir(parents=True)
    calls = tmp_path / "calls"

    def run_script(*arguments, status=0, **variables):
        calls.write_text("")
        variables = {"PYTHON": "python3", "STAGES": "", "CALLS": str(calls)} | variables
        path = f"{tmp_path / 'bin'}:{os.defpath}"
        printed = run(
            tmp_path / "tools/test-gpu", *arguments, status=status, PATH=path, **variables
        )
        return printed, calls.read_text()

    return run_script


def verdicts(printed):
    return re.findall(r"^==> (\w+): (.+) after \d+ s$", printed, re.MULTILINE)


def test_every_stage_runs_and_gives_its_verdict_before_the_next_starts(stages):
    printed, calls = stages()
    assert verdicts(printed) == [(name, "passed") for name in ALL]
    assert printed.index("selftest: passed") < printed.index("Stage python")
    for words in ("-m pytest", "--tool racecheck", "latentops_tests", "two_streams", "=90-real"):
        assert words in calls


def test_python_stages_build_no_cpp_tests(stages):
    printed, calls = stages(STAGES="benchmark, selftest python memcheck")
    assert [name for name, _ in verdicts(printed)] == ["benchmark", *ALL[:3]]
    assert set(re.findall(r"LATENTOPS_TESTS=(\w+)", calls)) == {"OFF"}


def test_arguments_take_the_place_of_the_variable(stages):
    printed, calls = stages("cpp", STAGES="selftest")
    assert verdicts(printed) == [("cpp", "passed")]
    assert "LATENTOPS_TESTS=ON" in calls


def test_a_bad_name_lists_the_stages_before_any_runs(stages):
    printed, calls = stages("selftest", "slef*", status=1)
    assert f'no stage "slef*". The stages are: {" ".join(ALL)}' in printed
    assert calls == ""


@pytest.mark.parametrize(
    ("variables", "verdict"),
    [
        ({"FAILS": "-m pytest"}, "FAILED"),
        ({"FAILS": "import hypothesis"}, "NOT RUN"),
        ({"HANGS": "-m pytest", "STAGE_SECONDS": "3"}, "TIMED OUT"),
    ],
)
def test_a_stage_that_does_not_pass_stops_no_other(stages, variables, verdict):
    printed, _ = stages("python", "selftest", status=1, **variables)
    assert verdicts(printed) == [("python", verdict), ("selftest", "passed")]


def test_nothing_is_tested_after_a_failed_build(stages):
    printed, calls = stages("selftest", status=1, FAILS="cmake --build")
    assert verdicts(printed) == [("selftest", "FAILED")]
    assert "-m latentops" not in calls

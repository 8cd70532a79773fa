"""Plug-ins from files: loading, refusing, replacing, and all that a declaration can say."""

import ctypes
import inspect
import json
import os
import pydoc
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import latentops as lo
from latentops.testing import check_op
from support import run, run_python

SOURCES = Path(__file__).parent / "plugins"
PACKAGE = Path(lo.__file__).parent
X = np.arange(6.0).reshape(2, 3)


def build(source, path, *flags):
    compiler = ("c++", "-std=c++20") if source.endswith(".cc") else ("cc", "-std=c99")
    options = ("-shared", "-fPIC", "-Wl,--no-undefined", f"-I{PACKAGE / 'include'}")
    run(*compiler, *options, SOURCES / source, "-o", path, *flags)
    return path


@pytest.fixture(scope="module")
def variety(tmp_path_factory):
    path = build("variety.cc", tmp_path_factory.mktemp("a folder é") / "libvariety.so")
    assert lo.load_plugin(path) == ["stack", "stack_backward", "sum_of_two"]
    return path


def stacked(x, bias, limit, with_sums, fault):
    twice = np.tile(np.minimum(x + (0 if bias is None else bias), limit), (2, 1))
    return twice, x.sum(1) if with_sums else None


def with_bias(case):
    return {"x": case.normal(case.rows, case.width), "bias": case.normal(case.width)}


def test_a_loaded_operator_is_a_plain_function(variety):
    signature = "(x, bias=None, limit=inf, with_sums=False, fault='none', *, out=None)"
    assert str(inspect.signature(lo.ops.stack)) == signature
    assert lo.list_ops()["stack"] == ["cpu"]
    twice, sums = lo.ops.stack(X, limit=4)
    assert (twice[3].tolist(), sums) == ([3, 4, 4], None)
    out = np.empty((4, 3)), np.empty(2)
    assert lo.ops.stack(X, None, with_sums=True, out=out)[1] is out[1]
    assert out[1].tolist() == [3, 12]


def test_help_has_the_description_and_each_argument(variety):
    lines = pydoc.render_doc(lo.ops.stack, renderer=pydoc.plaintext).splitlines()
    assert {
        'Return min(x + bias, limit) twice over: "é" and %s stay as they are.',
        "bias: fp64; optional",
        "with_sums: bool; by default False",
        "twice: the type of x",
        "sums: the type of x; None unless with_sums",
    } <= {line.strip() for line in lines}
    assert "fault: 'none' or 'tail'" in lo.ops.stack.__doc__


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda f: f(), TypeError, "x: expected a tensor of fp64"),
        (lambda f: f(X[0]), ValueError, r"x: expected shape \[N, D\]"),
        (lambda f: f(X, x=X), TypeError, "x: expected one value"),
        (lambda f: f(X, alpha=1), TypeError, "argument: expected one of x, bias"),
        (lambda f: f(*[X] * 6), TypeError, "arguments: expected at most 5"),
        (lambda f: f(X, out=X), ValueError, "out: expected 2 tensors"),
        (lambda f: f(X, fault="other"), ValueError, 'fault: expected "none"'),
        (lambda f: f(X, fault="exception"), RuntimeError, r"the plug-in failed: bad \\xff luck"),
    ],
)
def test_a_bad_call_names_its_argument(variety, call, error, text):
    with pytest.raises(error, match=rf"^\[stack\] {text}"):
        call(lo.ops.stack)
    assert lo.ops.stack(X)[0].shape == (4, 3)


@pytest.mark.parametrize("options", [{}, {"arguments": with_bias, "options": {"with_sums": True}}])
def test_the_checker_passes_a_right_operator(variety, options):
    assert check_op("stack", stacked, backends=["portable"], **options) == 45


def test_the_checker_finds_no_slope_in_an_output_that_stays_infinite(variety):
    assert check_op("stack", stacked, backends=["portable"], options={"limit": -np.inf}) == 45


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ("tail", r"(?s)1 rows of 1; .*twice"),
        ("strides", r"(?s)gaps memory.*twice"),
        ("other_strides", r"(?s)mixed memory.*twice"),
        ("broadcast", r"(?s)repeated.*twice"),
        ("overrun", "twice: the kernel has written outside it"),
        ("gradient", "the gradient of bias gives a slope of"),
    ],
)
def test_the_checker_finds_a_planted_fault(variety, fault, text):
    with pytest.raises(AssertionError, match=text):
        check_op("stack", stacked, arguments=with_bias, options={"fault": fault})


@pytest.mark.parametrize(
    ("b", "error", "text"),
    [
        (X[:, :2], ValueError, r"a shape that broadcasts to \[2, 3\], got \[2, 2\]"),
        (np.ones((3, 3)), ValueError, r"a shape that broadcasts to \[2, 3\], got \[3, 3\]"),
        (X.astype(np.float32), TypeError, "fp64, got fp32"),
    ],
)
def test_the_shared_loop_refuses_what_a_plugin_does_not_check(variety, b, error, text):
    out = np.zeros_like(X)
    with pytest.raises(error, match=rf"^\[sum_of_two\] tensor 2 of a loop: expected {text}"):
        lo.ops.sum_of_two(X, b, out=out)
    assert not out.any()


def check_sum(lapse, **options):
    options |= {"options": {"lapse": lapse}, "backends": ["portable"]}
    return check_op("sum_of_two", lambda a, b, _: a + b, **options)


@pytest.mark.parametrize("lapse", ["shared", "nothing"])
def test_the_checker_passes_an_operator_that_refuses_mismatches(variety, lapse):
    assert check_sum(lapse) == 90


@pytest.mark.parametrize(
    ("lapse", "dtype", "text"),
    [
        ("everything", "fp64", r"(?s)accepts b of shape \[1, 16\] in place of \[5, 16\].*outside"),
        ("rows", "fp32", r"(?s)accepts b of shape \[1, 16\].*out depends on memory outside"),
        ("types", "fp64", r"(?s)accepts a alone in fp32.*out"),
        ("types", "fp32", r"(?s)accepts a alone in fp64.*out depends on memory outside"),
    ],
)
def test_the_checker_finds_a_missing_check(variety, lapse, dtype, text):
    assert check_sum(lapse, dtypes=[dtype], mismatches=False) == 45
    with pytest.raises(AssertionError, match=text):
        check_sum(lapse, dtypes=[dtype])


@pytest.mark.parametrize("with_sums", [False, True])
@pytest.mark.parametrize("with_a_bias", [False, True])
def test_torch_differentiates_and_compiles_it(variety, with_a_bias, with_sums):
    def loss(x, bias=None):
        twice, sums = lo.ops.stack(x, bias, with_sums=with_sums)
        return twice.square().sum() + (sums.square().sum() if with_sums else 0)

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (2, 5):
        shapes = [(rows, 3), (3,)][: 1 + with_a_bias]
        inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        assert torch.autograd.gradcheck(loss, inputs)
        gradients = (torch.autograd.grad(f(*inputs), inputs) for f in (compiled, loss))
        torch.testing.assert_close(*gradients)
    torch.compiler.reset()


def test_a_rebuilt_plugin_takes_over_even_when_it_is_copied_over_the_old_file(variety, tmp_path):
    path = shutil.copy(variety, tmp_path)
    held = lo.ops.stack
    lo.load_plugin(path, replace=True)
    shutil.copy(build("variety.cc", tmp_path / "new.so", "-DFACTOR=10"), path)
    with pytest.raises(ValueError, match=r"stack: expected a name that is free, or replace"):
        lo.load_plugin(path)
    assert held(X)[0][0, 1] == 1
    lo.load_plugin(path, replace=True)
    assert held(X)[0][0, 1] == torch.ops.latentops.stack(torch.tensor(X), None, 99)[0][0, 1] == 10
    lo.load_plugin(variety, replace=True)


def test_what_is_no_plugin_of_ours_is_refused_and_changes_nothing(variety, tmp_path):
    def holding(name, contents):
        (tmp_path / name).write_bytes(contents)
        return tmp_path / name

    os.mkfifo(tmp_path / "pipe")
    before = lo.list_ops()
    for path, error, text in [
        (tmp_path / "missing.so", FileNotFoundError, "missing.so"),
        (tmp_path, IsADirectoryError, "directory"),
        (tmp_path / "pipe", OSError, "pipe"),
        (f"{variety}\0", OSError, "Invalid"),
        (3, TypeError, "expected a path"),
        (holding("empty.so", b""), ValueError, "no 64-bit shared library"),
        (holding("cut.so", variety.read_bytes()[:9000]), ValueError, "cut short"),
        (np.random.mtrand.__file__, ValueError, r"without latentops_plugin\(\)"),
        (
            build("abi_1.c", tmp_path / "4.so", "-DABI=4"),
            ValueError,
            "ABI version: expected 1 to 3.*got 4",
        ),
        (build("abi_1.c", tmp_path / "a.so", '-DNAME="rope"'), ValueError, "taken by a built-in"),
        (build("abi_1.c", tmp_path / "b.so", '-DNAME="stack"'), ValueError, 'plug-in "variety"'),
    ]:
        with pytest.raises(error, match=rf"\[load_plugin\] path.*{text}"):
            lo.load_plugin(path, replace=True)
    assert lo.list_ops() == before


def test_a_plugin_in_c_loads_through_the_c_abi_and_its_name_is_escaped(tmp_path):
    library = ctypes.CDLL(PACKAGE / "lib" / "liblatentops.so.0")
    assert library.latentops_load_plugin(bytes(build("abi_1.c", tmp_path / "c.so")), 0) == 0
    with lo.profile() as profile:
        assert lo.ops.negate(np.float32([1, 2])).tolist() == [-1, -2]
    assert torch.ops.latentops.negate(torch.ones(1)) == -1
    profile.save(tmp_path / "trace.json")
    event = json.loads((tmp_path / "trace.json").read_text())["traceEvents"][-1]
    assert event["args"]["kernel"] == 'cpu of in "C" \xff'


def test_a_plugin_finds_a_library_beside_it(tmp_path):
    run("cc", "-shared", "-xc", "/dev/null", "-o", tmp_path / "libbeside.so")
    needs = (f"-L{tmp_path}", "-Wl,--no-as-needed,-rpath,$ORIGIN", "-lbeside")
    path = build("abi_1.c", tmp_path / "needs.so", '-DNAME="with_a_neighbour"', *needs)
    assert lo.load_plugin(path) == ["with_a_neighbour"]


def test_an_entry_point_loads_at_import_and_a_broken_one_warns(tmp_path):
    path = build("abi_1.c", tmp_path / "c.so")
    (tmp_path / "kernels.py").write_text(f"LIBRARY = {str(path)!r}")
    (tmp_path / "kernels-1.dist-info").mkdir()
    (tmp_path / "kernels-1.dist-info" / "METADATA").write_text("Name: kernels\nVersion: 1\n")
    points = "[latentops.plugins]\nbroken = kernels:MISSING\nnegate = kernels:LIBRARY\n"
    (tmp_path / "kernels-1.dist-info" / "entry_points.txt").write_text(points)
    source = "import latentops, torch; print(torch.ops.latentops.negate(torch.ones(1)))"
    printed = run_python(source, PYTHONPATH=str(tmp_path))
    assert "the plug-in broken was not loaded" in printed
    assert printed.endswith("tensor([-1.])\n")

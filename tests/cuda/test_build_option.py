"""When CMake turns CUDA on. It needs nvcc on the PATH."""

import pytest

from support import ROOT, run


def add_driver(folder, version, chip=9):
    """Make a library that loads as a driver would, with one GPU of that major version."""
    source = folder / "driver.c"
    source.write_text(f"""
        int cuInit(unsigned flags) {{ return 0; }}
        int cuDriverGetVersion(int* version) {{ *version = {version}; return 0; }}
        int cuDeviceGetAttribute(int* value, int which, int gpu) {{ *value = {chip}; return gpu; }}
    """)
    run("cc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return add_driver(tmp_path_factory.mktemp("option"), 13000)


def configure(folder, option="", **environment):
    command = ("cmake", "-GNinja", "-S", ROOT, "-B", folder / "build", f"-DLATENTOPS_CUDA={option}")
    return run(*command, **environment)


def test_it_is_on_with_a_driver_unless_told_otherwise(folder):
    driver = {"LD_LIBRARY_PATH": str(folder)}
    assert "building with CUDA" in configure(folder, **driver)
    assert "building without CUDA" in configure(folder, LATENTOPS_CUDA="off", **driver)
    assert "building with CUDA" in configure(folder, "ON", LATENTOPS_CUDA="OFF")


def test_it_is_off_with_no_driver_unless_told_otherwise(folder, tmp_path):
    (tmp_path / "libcuda.so.1").write_text("It hides any real one, and cannot be loaded.")
    no_driver = {"LD_LIBRARY_PATH": str(tmp_path)}
    assert "building without CUDA" in configure(folder, **no_driver)
    assert "building with CUDA" in configure(folder, LATENTOPS_CUDA="ON", **no_driver)


def test_it_needs_nvcc(folder, tmp_path):
    no_nvcc = {"CUDACXX": "/bin/false", "LD_LIBRARY_PATH": str(folder)}
    assert "building without CUDA" in configure(tmp_path, **no_nvcc)
    assert "nvcc 12 or later" in configure(tmp_path, "ON", status=1, **no_nvcc)
    assert "expected ON or OFF" in configure(tmp_path, "maybe", status=1)


def test_it_is_off_with_a_driver_too_old_for_nvcc(folder, tmp_path):
    printed = configure(folder, LD_LIBRARY_PATH=str(add_driver(tmp_path, 12080)))
    assert "the driver is older than nvcc" in " ".join(printed.split())
    assert "building without CUDA" in printed


@pytest.mark.parametrize(("chip", "newest"), [(8, "12999"), (9, "12999"), (12, "12040")])
def test_a_chip_that_gets_ptx_needs_a_driver_as_new_as_nvcc(chip, newest, tmp_path):
    run("cc", ROOT / "cmake" / "newest-nvcc.c", "-ldl", "-o", tmp_path / "probe")
    assert run(tmp_path / "probe", LD_LIBRARY_PATH=str(add_driver(tmp_path, 12040, chip))) == newest

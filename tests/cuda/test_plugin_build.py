"""The scaffolds' CUDA kernels, as nvcc builds them. The emulator's build runs the same source."""

import pytest

import latentops as lo
from latentops.cli import main
from support import run


@pytest.mark.parametrize(
    ("kind", "kernel"), [("elementwise", "map_octets"), ("rowwise", "map_each_row")]
)
def test_a_scaffold_gets_cuda_kernels_and_loads_without_a_driver(tmp_path, kind, kernel):
    assert main(["new-op", kind, str(tmp_path), "--kind", kind]) == 0
    options = ("-DBUILD_TESTING=OFF", "-DCMAKE_CUDA_ARCHITECTURES=90-real")
    assert "building with CUDA" in run("cmake", "-GNinja", "-B", "build", *options, cwd=tmp_path)
    assert "warning" not in run("cmake", "--build", "build", cwd=tmp_path)
    machine_code = run("cuobjdump", "-sass", tmp_path / "build" / f"lib{kind}.so")
    assert kernel in machine_code
    assert " STL" not in machine_code  # which would be a use of local memory
    lo.load_plugin(tmp_path / "build" / f"lib{kind}.so")
    assert lo.list_ops()[f"{kind}_backward"] == ["cpu", "cuda"]

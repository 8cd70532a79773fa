"""The scaffold's CUDA kernels, as nvcc builds them. The emulator's build runs the same source."""

import latentops as lo
from latentops.cli import main
from support import run


def test_the_scaffold_gets_cuda_kernels_and_loads_without_a_driver(tmp_path):
    assert main(["new-op", "on_gpu", str(tmp_path)]) == 0
    configured = run("cmake", "-GNinja", "-B", "build", "-DBUILD_TESTING=OFF", cwd=tmp_path)
    assert "building with CUDA" in configured
    assert "warning" not in run("cmake", "--build", "build", cwd=tmp_path)
    assert "map_each_element" in run("cuobjdump", "-sass", tmp_path / "build" / "libon_gpu.so")
    lo.load_plugin(tmp_path / "build" / "libon_gpu.so")
    assert lo.list_ops()["on_gpu_backward"] == ["cpu", "cuda"]

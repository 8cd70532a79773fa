import os
import platform

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ["LATENTOPS_TUNING"] = ""  # before latentops reads the user's own

import gpu
import latentops as lo

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

VECTOR_ISAS = {"x86_64": ["avx2", "avx512", "avx512_bf16", "amx"], "aarch64": ["neon", "neon_bf16"]}
ISAS = ["portable", *VECTOR_ISAS.get(platform.machine(), [])]
# These change only the integer products.
INT8_LEVELS = {"x86_64": ["avx_vnni", "avx512_vnni"], "aarch64": ["neon_dot", "neon_i8mm"]}


@pytest.fixture(autouse=True, scope="session")
def _no_code_compiled_by_earlier_runs(tmp_path_factory):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))


@pytest.fixture(autouse=True)
def _restore_settings():
    before = lo.info()
    yield
    lo.set_max_isa(before["isa"])
    lo.set_num_threads(before["threads"])
    lo.set_streaming(before["streaming"])


def _use_isa(name):
    if name not in lo.info()["available_isas"]:
        pytest.skip(f"this CPU lacks {name}")
    lo.set_max_isa(name)
    assert lo.info()["isa"] == name


@pytest.fixture(params=ISAS)
def isa(request):
    _use_isa(request.param)
    return request.param


@pytest.fixture(params=[*ISAS, *INT8_LEVELS.get(platform.machine(), [])])
def level(request):
    _use_isa(request.param)
    return request.param


@pytest.fixture
def cuda():
    """The device for CUDA tensors."""
    if not gpu.is_available():
        pytest.skip("this machine or build lacks cuda")
    yield gpu.DEVICE
    lo.check_device_errors()


@pytest.fixture(params=[*ISAS, "cuda"])
def backend(request, monkeypatch):
    """On "cuda", each call's tensors are copied to the GPU and back."""
    if request.param == "cuda":
        request.getfixturevalue("cuda")
        gpu.mirror_calls(monkeypatch)
    else:
        _use_isa(request.param)
    return request.param


@pytest.fixture
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def block(seeded_inference):
    from graph_models import Block, randomised  # which need diffusers, unlike the GPU's tests

    return randomised(Block())

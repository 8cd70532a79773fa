import os
import platform

import pytest
from hypothesis import HealthCheck, settings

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

VECTOR_ISAS = {"x86_64": ["avx2", "avx512", "avx512_bf16"], "aarch64": ["neon", "neon_bf16"]}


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


@pytest.fixture(params=["portable", *VECTOR_ISAS.get(platform.machine(), [])])
def isa(request):
    if request.param not in lo.info()["available_isas"]:
        pytest.skip(f"this CPU lacks {request.param}")
    lo.set_max_isa(request.param)
    assert lo.info()["isa"] == request.param
    return request.param

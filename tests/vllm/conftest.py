import os
from pathlib import Path

_TESTS = Path(__file__).parent
os.environ |= {
    "LATENTOPS_TUNING": "",
    # Nothing leaves this machine.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    # vLLM's own processes import worker_probe from here.
    "PYTHONPATH": str(_TESTS),
}


def pytest_configure(config):
    config.addinivalue_line("markers", "short: part of the form that CI runs")

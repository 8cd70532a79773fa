import os

os.environ.setdefault("GLOG_v", "4")

import mindspore as ms
import pytest


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
    """MindSpore leaves a dump of each failed compilation in the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["eager", "jit"])
def wrap(request):
    return ms.jit if request.param == "jit" else lambda function: function

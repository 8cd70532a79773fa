import os
from pathlib import Path

import numpy as np
import pytest

import latentops as lo
from latentops.testing import check_op


@pytest.fixture(scope="module", autouse=True)
def _plugin():
    built = Path("build/libscaled_tanh.so")
    own = Path(__file__).parents[1] / built
    lo.load_plugin(os.environ.get("PLUGIN", own if own.exists() else built), replace=True)


def reference(x, alpha):
    return np.tanh(alpha * x)


@pytest.mark.parametrize("alpha", [1.0, -0.3])
def test_values_and_gradients_match_the_reference(alpha):
    check_op("scaled_tanh", reference, options={"alpha": alpha})


def test_alpha_must_be_finite():
    with pytest.raises(ValueError, match="alpha: expected a finite number"):
        lo.ops.scaled_tanh(np.ones(3), alpha=np.inf)


def test_torch_follows_it():
    torch = pytest.importorskip("torch")
    x = torch.linspace(-2, 2, 9, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lo.ops.scaled_tanh, (x, 0.5))

import numpy as np
import pytest
from reference import reference

import latentops as lo
from latentops.testing import check_op


@pytest.mark.parametrize("alpha", [1.0, -0.3])
def test_values_and_gradients_match_the_reference(alpha):
    check_op("gated_tanh", reference, options={"alpha": alpha})


def test_alpha_must_be_finite():
    x = np.ones(3, np.float32)
    with pytest.raises(ValueError, match="alpha: expected a finite number"):
        lo.ops.gated_tanh(x, x, alpha=np.inf)


def test_up_must_have_the_shape_of_the_gate():
    x = np.ones(3, np.float32)
    with pytest.raises(ValueError, match=r"up: expected shape \[3\]"):
        lo.ops.gated_tanh(x, x[:2])

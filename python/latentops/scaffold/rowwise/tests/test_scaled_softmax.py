import numpy as np
import pytest
from reference import reference

import latentops as lo
from latentops.testing import check_op


@pytest.mark.parametrize("alpha", [1.0, -0.3])
def test_values_and_gradients_match_the_reference(alpha):
    check_op("scaled_softmax", reference, options={"alpha": alpha})


def test_alpha_must_be_finite():
    x = np.ones(3, np.float32)
    with pytest.raises(ValueError, match="alpha: expected a finite number"):
        lo.ops.scaled_softmax(x, alpha=np.inf)


def test_large_and_masked_values_do_no_harm():
    x = np.array([1000, -np.inf, 1000], np.float32)
    assert lo.ops.scaled_softmax(x).tolist() == [0.5, 0, 0.5]

from decimal import Decimal

import numpy as np
import pytest

import latentops as lo
from support import BF16, assert_rounded, wide


def test_fp32_is_within_three_units_in_the_last_place(backend):
    codes = np.arange(0, 0x42D20000, 30011 if backend == "cuda" else 1009, np.uint32)  # up to 105
    x = np.concatenate([codes.view(np.float32), -codes.view(np.float32)])
    exact = 1 / (1 + np.exp(-wide(x)))
    assert (abs(lo.sigmoid(x) - exact) / wide(np.spacing(exact.astype(np.float32)))).max() <= 3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_every_16_bit_value(backend, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    y, exact, is_number = lo.sigmoid(x), 1 / (1 + np.exp(-wide(x))), ~np.isnan(wide(x))
    assert np.isnan(wide(y[~is_number])).all()
    assert_rounded(y[is_number], np.stack([exact[is_number]] * 2))


def test_float64_at_the_ends(backend):
    x = np.array([-np.inf, -745, -100, -1, 0, 3, 100, np.inf, np.nan])
    exact = [float(1 / (1 + (-Decimal(value)).exp())) for value in x.tolist()]
    np.testing.assert_allclose(lo.sigmoid(x), exact, rtol=4e-16, atol=0)


def test_the_gradient_of_a_scalar(backend):
    assert lo.sigmoid_backward(np.array(8.0), np.array(0.25)) == 1.5
    with pytest.raises(
        ValueError, match=r"\[sigmoid_backward\] y: expected shape \[2\], got \[3\]"
    ):
        lo.sigmoid_backward(np.ones(2), np.ones(3))

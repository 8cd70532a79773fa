"""rms_norm and rope against float64, and against values worked out by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import latentops as lo
from latentops import _reference
from support import BF16, FLOATS, STYLES, assert_rounded, exact_norm, exact_rope

OUTER_SHAPES = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)


def transposed_values(random, shape, dtype):
    """Random values whose axes lie in a random order in memory."""
    order = random.permutation(len(shape))
    values = random.standard_normal(np.array(shape)[order]).astype(dtype)
    return values.transpose(np.argsort(order))


@pytest.mark.parametrize("dtype", FLOATS)
@given(outer=OUTER_SHAPES, width=st.integers(0, 300), seed=st.integers(0, 2**32))
def test_rms_norm_matches_float64(backend, dtype, outer, width, seed):
    random = np.random.default_rng(seed)
    x = transposed_values(random, (*outer, width), dtype)
    gamma = random.standard_normal(width).astype(random.choice([dtype, np.float32]))
    result = lo.rms_norm(x, gamma, epsilon=1e-3)
    assert result.dtype == dtype
    assert_rounded(result, exact_norm(x, gamma, 1e-3))


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("dtype", FLOATS)
@given(outer=OUTER_SHAPES, pairs=st.integers(0, 70), seed=st.integers(0, 2**32))
def test_rope_matches_float64(backend, dtype, style, outer, pairs, seed):
    random = np.random.default_rng(seed)
    x = transposed_values(random, (*outer, 2 * pairs), dtype)
    broadcast = [random.choice([size, 1]) for size in outer][random.integers(len(outer) + 1) :]
    cos, sin = (transposed_values(random, (*broadcast, 2 * pairs), dtype) for _ in range(2))
    assert_rounded(lo.rope(x, cos, sin, rope=style), exact_rope(x, cos, sin, style))


@pytest.mark.parametrize("style", STYLES)
@given(outer=OUTER_SHAPES, pairs=st.integers(0, 70), seed=st.integers(0, 2**32))
def test_rope_takes_its_angles_by_position(backend, style, outer, pairs, seed):
    random = np.random.default_rng(seed)
    x = transposed_values(random, (*outer, 2 * pairs), random.choice(FLOATS))
    cos, sin = (transposed_values(random, (7, 2 * pairs), np.float32) for _ in range(2))
    shape = [random.choice([size, 1]) for size in outer][: random.integers(len(outer) + 1)]
    positions = np.array(random.integers(7, size=shape), random.choice([np.int32, np.int64]))
    rows = positions.reshape(shape + [1] * (len(outer) - len(shape)))
    result = lo.rope(x, cos, sin, rope=style, positions=positions)
    assert_rounded(result, exact_rope(x, cos[rows], sin[rows], style))
    back = lo.rope(x, cos, sin, rope=style, inverse=True, positions=positions)
    assert np.array_equal(back, lo.rope(x, cos[rows], sin[rows], rope=style, inverse=True))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"positions": np.array([0, 5])}, IndexError, "positions: .* 5 rows of cos, got 5 at"),
        ({"positions": np.array([-1, 0])}, IndexError, "positions: .* got -1 at position 0"),
        ({"positions": np.arange(3)}, ValueError, r"positions: .* first axes .* got \[3\]"),
        ({"positions": np.zeros((2, 3, 4), int)}, ValueError, "positions: "),
        ({"positions": np.zeros(2, np.float32)}, TypeError, "positions: "),
        ({"cos": np.ones((5, 1, 4), np.float32)}, ValueError, r"cos: .*\[positions, D\]"),
        ({"cos": np.ones((5, 2), np.float32)}, ValueError, "cos: "),
        ({"sin": np.ones((4, 4), np.float32)}, ValueError, "sin: "),
    ],
)
def test_rope_refuses_bad_positions_and_tables(change, error, message):
    table, out = np.ones((5, 4), np.float32), np.zeros((2, 3, 4), np.float32)
    given = {"cos": table, "sin": table, "positions": np.arange(2)} | change
    with pytest.raises(error, match=rf"\[rope\] {message}"):
        lo.rope(out + 1, **given, out=out)
    assert not out.any()


@pytest.mark.parametrize(
    ("style", "expected"),
    [("pairs_to_halves", [-2, -4, 1, 3]), ("halves", [-3, -4, 1, 2]), ("pairs", [-2, 1, -4, 3])],
)
def test_a_quarter_turn(style, expected):
    x, cos, sin = np.float32([1, 2, 3, 4]), np.zeros(4, np.float32), np.ones(4, np.float32)
    assert lo.rope(x, cos, sin, rope=style).tolist() == expected
    assert _reference.rope(x, cos, sin, style).tolist() == expected


@pytest.mark.parametrize(("dtype", "value"), [(np.float16, 300), (BF16, 1e18), (np.float32, 3e38)])
def test_a_sum_of_squares_that_overflows(backend, dtype, value):
    result = lo.rms_norm(np.full((9, 512), value, dtype), np.ones(512, dtype))
    np.testing.assert_allclose(result.astype(float), 1, rtol=1e-6)


def test_out_is_filled_and_returned():
    x, ones = np.float32([[3, -3], [5, 5]]), np.ones(2, np.float32)
    memory = np.zeros((2, 4), np.float32)
    left, right = memory[:, :2], memory[:, 2:]
    assert lo.rms_norm(x, ones, epsilon=0, out=left) is left
    assert lo.rope(x, ones, ones, out=right) is right
    np.testing.assert_allclose(memory, [[1, -1, 6, 0], [1, 1, 0, 10]], rtol=1e-6)

"""Attention and paging in plain float64 NumPy, and calls of the vendor's names on arrays."""

import mindspore as ms
import ml_dtypes
import numpy as np

import latentops.mindspore as ms_custom_ops
from support import wide

BF16 = ml_dtypes.bfloat16
# The relative L2 errors that docs/attention.md promises.
LIMITS = {np.float16: 1e-3, BF16: 5e-3, np.float32: 1e-5}


def normal(random, *shape, dtype=np.float16):
    return random.standard_normal(shape).astype(dtype)


def tensor(value):
    return ms.Tensor(value.copy()) if isinstance(value, np.ndarray) else value


def array(result):
    """MindSpore has a NumPy type of its own for bf16."""
    return result.asnumpy().view(BF16) if result.dtype == ms.bfloat16 else result.asnumpy()


def eager(function):
    return function


def ways(*cases, compiled=1):
    """Cases that start with `wrap`. Compiling is slow, so only the first few are compiled too."""
    return [(eager, *case) for case in cases] + [(ms.jit, *case) for case in cases[:compiled]]


def step_of(name):
    operator = getattr(ms_custom_ops, name)

    def step(**arguments):
        return operator(**arguments)

    return step


def call(wrap, name, arguments):
    """Call an operator by keywords, with arrays for tensors, and return arrays."""
    results = wrap(step_of(name))(**{key: tensor(value) for key, value in arguments.items()})
    return [array(each) for each in results] if isinstance(results, tuple) else array(results)


def joined(*parts):
    return np.concatenate([wide(part) for part in parts], -1)


def attend(q, k, v, scale, is_visible):
    """Return out [Nq, H, Dv] and lse [Nq, H]. A key head serves neighbouring query heads."""
    k, v = (np.repeat(wide(each), q.shape[1] // each.shape[1], 1) for each in (k, v))
    weights = np.exp(scale * np.einsum("qhd,khd->qhk", wide(q), k)) * is_visible[:, None]
    total = weights.sum(-1)
    with np.errstate(divide="ignore"):
        lse = np.log(total)
    return np.einsum("qhk,khd->qhd", weights, v) / np.maximum(total, 1e-300)[..., None], lse


def causal(queries, keys):
    """Aligned to the end."""
    return np.arange(keys) <= np.arange(keys - queries, keys)[:, None]


def tokens_of(cache, pages, length):
    """The first rows of a sequence in an ND cache."""
    return np.array([cache[pages[j // cache.shape[1]], j % cache.shape[1]] for j in range(length)])


def columns(cache):
    """An ND cache in NZ's order and shape, [pages, W / C, P, C]."""
    return cache.reshape(*cache.shape[:2], -1, 32 // cache.itemsize).swapaxes(1, 2).copy()


# The shapes under which a cache is passed, each with the number of its format.
FORMS = {
    "nd": (0, lambda cache: cache),
    "nz columns": (1, columns),
    "nz rows": (1, lambda cache: columns(cache).reshape(*cache.shape[:2], -1)),
    "nz heads": (1, lambda cache: columns(cache).reshape(cache.shape)),
}


def assert_close(got, exact, dtype):
    assert (got.shape, got.dtype) == (exact.shape, dtype)
    assert np.linalg.norm(wide(got) - exact) <= LIMITS[dtype] * np.linalg.norm(exact)


def dynamic(step, tensors):
    """Compile `step` with every size of every tensor unknown."""

    class Step(ms.nn.Cell):
        def construct(self, *arguments):
            return step(*arguments)

    cell = Step()
    cell.set_inputs(*(ms.Tensor(shape=[None] * t.ndim, dtype=t.dtype) for t in tensors))
    return cell.compile_and_run

"""Plain float64 definitions for the tests of torch_npu's operators, and their inputs."""

import pytest
import torch

CAUSAL_MASK = torch.ones(2048, 2048, dtype=torch.int8).triu(1)
BOUNDS = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_close(got, exact, bound=None):
    """In relative L2. The vendor's results are contiguous, and its callers rely on that."""
    assert got.shape == exact.shape
    assert got.is_contiguous()
    assert (got.double() - exact).norm() <= (bound or BOUNDS[got.dtype]) * exact.double().norm()


# Ways to make a tensor of zeros one that cannot be written, and the error that each must give.
UNWRITABLE = [
    pytest.param(torch.nn.Parameter, ValueError, id="parameter"),
    pytest.param(torch.inference_mode()(torch.clone), ValueError, id="inference"),
    pytest.param(lambda x: x[:1].expand_as(x), ValueError, id="expanded"),
    pytest.param(lambda x: x.to("meta"), TypeError, id="meta"),
]


def refused(op, name, kind=ValueError):
    return pytest.raises(kind, match=rf"^\[{op.__name__}\] {name}: expected .+, got ")


def norm(x, gamma, epsilon):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * gamma.double()


def turned(a, b, cos, sin):
    """Rotate each pair (a, b), and write the results as halves."""
    a, b = a.double(), b.double()
    return torch.cat([a, b], -1) * cos.double() + torch.cat([-b, a], -1) * sin.double()


def interleaved(x, cos, sin):
    return turned(x[..., 0::2], x[..., 1::2], cos, sin)


def causal(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


def scores_of(q, k, scale, seen=None):
    """Of q [queries, N, D] and k [keys, N or fewer, D]: [queries, N, keys]."""
    k = k.double().repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = scale * torch.einsum("ind,jnd->inj", q.double(), k)
    return scores if seen is None else scores.masked_fill(~seen[:, None], -torch.inf)


def attention(q, k, v, scale, seen=None):
    """Return out [queries, N, Dv] and lse [queries, N]."""
    scores = scores_of(q, k, scale, seen)
    v = v.double().repeat_interleave(q.shape[1] // v.shape[1], 1)
    return torch.einsum("inj,jnd->ind", scores.softmax(-1).nan_to_num(), v), scores.logsumexp(-1)


def in_pages(sequences, table, page_size):
    """Return [pages, P, N, D]. Rows that hold no token are NaN, or in int8 zero."""
    first = sequences[0]
    filler = torch.nan if first.is_floating_point() else 0
    cache = first.new_full((int(table.max()) + 2, page_size, *first.shape[1:]), filler)
    for pages, rows in zip(table, sequences, strict=True):
        for j, row in enumerate(rows):
            cache[pages[j // page_size], j % page_size] = row
    return cache


def to_nz(cache):
    """[pages, P, N, D] as [pages, N, D / C, P, C]."""
    return torch.stack(cache.transpose(1, 2).split(32 // cache.itemsize, -1), 2)

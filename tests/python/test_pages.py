"""The page allocator, against lists."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from latentops._pages import PagedBatch


def write(pages, values):
    """Append tokens, of which 0 is padding."""
    past = pages.columns
    pages.append(values != 0)
    slots = pages.slots(past)
    rows = pages.buffer("values", 1, torch.int64).view(-1).numpy()
    rows[slots[slots >= 0]] = values[slots >= 0]


@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (1, 3)])
@given(seed=st.integers(0, 10**6), page_size=st.sampled_from([1, 3, 8]))
def test_any_history_keeps_each_sequences_own_tokens(rank, ranks, seed, page_size):
    random = np.random.default_rng(seed)
    pages, expected = PagedBatch(page_size, rank, ranks), np.zeros((2, 0), int)
    pages.restart(2)
    for action in ["append", *random.choice(["append", "append", "select", "crop", "forget"], 25)]:
        if action == "append":
            shape = len(expected), random.integers(1, 12)
            values = random.integers(1, 10**9, shape) * (random.random(shape) < 0.8)
            write(pages, values)
            expected = np.concatenate([expected, values], axis=1)
        elif action == "select":
            chosen = random.integers(len(expected), size=random.integers(1, 5))
            pages.select(chosen)
            expected = expected[chosen]
        elif action == "crop":
            expected = expected[:, : max(0, expected.shape[1] - random.integers(9))]
            pages.truncate(expected.shape[1])
        elif (hidden := random.random(expected.shape) < 0.1).any():
            pages.forget(hidden)
            expected = expected * ~hidden

        rows = pages.buffers["values"].view(-1).numpy()
        for sequence, values in enumerate(expected.tolist()):
            ours = [v for j, v in enumerate(values) if v and j // page_size % ranks == rank]
            slots = pages.slots_of(sequence, np.arange(pages.lengths[sequence]))
            assert rows[slots].tolist() == ours

        # A copy holds the tokens that are left and no others, and the history may go on with it.
        saved = pickle.loads(pickle.dumps(pages)) if random.random() < 0.5 else copy.deepcopy(pages)
        left = expected[:, np.arange(expected.shape[1]) // page_size % ranks == rank]
        assert {0, *saved.buffers["values"].flatten().tolist()} == {0, *left.flat}
        assert saved.buffers["values"].nbytes == saved.used_bytes == pages.used_bytes
        if random.random() < 0.2:
            pages = saved


def test_freed_pages_are_used_again():
    pages = PagedBatch(4)
    pages.restart(3)
    write(pages, np.ones((3, 40), int))
    capacity = pages.capacity
    for _ in range(100):
        pages.select(np.array([1, 1, 0]))
        write(pages, np.ones((3, 9), int))
        pages.truncate(40)
    assert pages.capacity == capacity


def test_forgetting_that_is_interrupted_changes_nothing():
    class Interrupting:
        def __getitem__(self, _):
            raise KeyboardInterrupt

    pages, values = PagedBatch(4), np.arange(1, 21)[None]
    pages.restart(1)
    write(pages, np.tile(values, 3))
    pages.truncate(20)
    pages.buffers["second"] = Interrupting()
    with pytest.raises(KeyboardInterrupt):
        pages.forget(values == 5)
    assert pages.buffers["values"].view(-1)[pages.slots()].tolist() == values.tolist()

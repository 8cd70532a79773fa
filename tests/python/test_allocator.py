"""PageAllocator, against a model that keeps a list of tokens for each sequence."""

import pickle

import numpy as np
import pytest

import latentops as lo
from support import run_python


class Model:
    """As in attention, a row depends on the salt and on every token up to its own: it is those."""

    def __init__(self, pages, page_size):
        self.allocator, self.size = lo.PageAllocator(pages, page_size), page_size
        self.rows = [None] * (pages * page_size)
        self.tokens = {}  # The first entry of each list is its salt.
        self.hits = self.copies = self.refusals = 0

    def page(self, number):
        return slice(number * self.size, (number + 1) * self.size)

    def add(self, name, ids, salt):
        held, expected = self.rows[self.size - 1 :: self.size], 0
        while expected + self.size < len(ids):
            rows = [(salt, *ids[: expected + i + 1]) for i in range(self.size)]
            if not any(self.rows[self.page(page)] == rows for page in range(len(held))):
                break
            expected += self.size
        found = self.allocator.add(name, ids, salt=salt)
        assert found == expected
        self.tokens[name] = [salt, *ids[:found]]
        self.hits += found > 0

    def pages_needed(self, new):
        users, needed = self.allocator.ref_counts, 0
        for name, ids in new.items():
            length, pages = len(self.tokens[name]) - 1, self.allocator.pages_of(name)
            needed += -(-(length + len(ids)) // self.size) - len(pages)
            if ids and length % self.size and users[pages[-1]] > 1:
                users[pages[-1]] -= 1
                needed += 1
        return needed

    def extend(self, new, has_ids):
        allocator, before = self.allocator, pickle.dumps(self.allocator)
        given = new if has_ids else {name: len(ids) for name, ids in new.items()}
        extend = allocator.extend if has_ids else allocator.extend_by
        left = allocator.free_pages - self.pages_needed(new)
        if left < 0:
            with pytest.raises(lo.OutOfPagesError, match="out of pages"):
                extend(given)
            assert pickle.dumps(allocator) == before
            self.refusals += 1
            return
        step = extend(given)
        assert allocator.free_pages == left
        for source, target in zip(step.source_pages, step.target_pages, strict=True):
            self.rows[self.page(target)] = self.rows[self.page(source)]
            self.copies += 1
        places = iter(zip(step.slots, step.positions, strict=True))
        for name, ids in new.items():
            for token in ids:
                slot, position = next(places)
                assert position == len(self.tokens[name]) - 1
                self.tokens[name].append(token if has_ids else None)
                # What is left in the page after this row belongs to no sequence.
                rest = self.size - slot % self.size
                self.rows[slot : slot + rest] = [tuple(self.tokens[name])] + [None] * (rest - 1)
        assert next(places, None) is None
        assert step.query_lens.tolist() == [len(ids) for ids in new.values()]
        assert step.seq_lens.tolist() == [len(self.tokens[name]) - 1 for name in new]
        for name, row in zip(new, step.block_table.tolist(), strict=True):
            pages = allocator.pages_of(name)
            assert row == pages + [-1] * (len(row) - len(pages))

    def check(self):
        allocator, users = self.allocator, np.zeros(self.allocator.pages, int)
        assert list(allocator) == list(self.tokens)
        for name, tokens in self.tokens.items():
            pages, length = allocator.pages_of(name), len(tokens) - 1
            assert (allocator.length(name), len(pages)) == (length, -(-length // self.size))
            rows = [row for page in pages for row in self.rows[self.page(page)]]
            assert rows[:length] == [tuple(tokens[: i + 2]) for i in range(length)]
            np.add.at(users, pages, 1)
        assert allocator.ref_counts.tolist() == users.tolist()
        assert allocator.free_pages == np.count_nonzero(users == 0)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("page_size", [2, 3, 5])
def test_any_history_keeps_each_sequences_rows_and_finds_every_prefix(seed, page_size):
    random, model = np.random.default_rng(seed), Model(14, page_size)

    def some_ids(most):  # Most are 0, so that prefixes often match.
        return (random.random(random.integers(most + 1)) < 0.1).astype(int).tolist()

    for number in range(500):
        names = random.permutation(list(model.tokens)).tolist()
        action = random.choice(["add", "fork", "truncate", "free", "free", *["extend"] * 4])
        if not names or action == "add":
            model.add(number, some_ids(4 * page_size), "other" * (random.random() < 0.2))
        elif action == "extend":
            new = {name: some_ids(2 * page_size) for name in names[: random.integers(5)]}
            model.extend(new, has_ids=random.random() < 0.9)
        elif action == "fork":
            model.allocator.fork(names[0], number)
            model.tokens[number] = model.tokens[names[0]].copy()
        elif action == "truncate":
            length = random.integers(len(model.tokens[names[0]]))
            model.allocator.truncate(names[0], length)
            del model.tokens[names[0]][1 + length :]
        else:
            model.allocator.free(names[0])
            del model.tokens[names[0]]
        model.check()
    assert min(model.hits, model.copies, model.refusals) > 0


def test_the_prefix_that_was_used_longest_ago_goes_first_and_from_its_end():
    allocator = lo.PageAllocator(5, 2)
    for token in (1, 2):
        allocator.add(token)
        allocator.extend({token: [token] * 4})
        allocator.free(token)
    allocator.add("new")
    allocator.extend_by({"new": 4})  # the page that was never used, and one more
    assert [allocator.add(token, [token] * 5) for token in (1, 2)] == [2, 4]


def test_forgotten_prefixes_are_not_found_and_do_not_come_back():
    allocator = lo.PageAllocator(4, 2)
    allocator.add("old")
    allocator.extend({"old": [7]})
    allocator.fork("old", "whole")
    allocator.extend({"whole": [7]})
    allocator.forget_prefixes()
    allocator.extend({"old": [7, 7]})
    assert allocator.add("new", [7] * 4) == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a.add("a"), ValueError, "sequence: expected a name not in use"),
        (lambda a: a.add("b", [1.5]), TypeError, "token_ids: expected integers"),
        (lambda a: a.add("b", salt=1), TypeError, "salt: "),
        (lambda a: a.fork("b", "c"), KeyError, "parent: "),
        (lambda a: a.fork("a", "a"), ValueError, "child: "),
        (lambda a: a.free("b"), KeyError, "sequence: "),
        (lambda a: a.truncate("a", 4), ValueError, "length: expected an integer from 0 to 3"),
        (lambda a: a.extend({"a": [1], "b": [1]}), KeyError, "token_ids: "),
        (lambda a: a.extend({"a": 5}), ValueError, r"token_ids\['a'\]: expected a list"),
        (lambda a: a.extend([[1]]), TypeError, "token_ids: expected a mapping"),
        (lambda a: a.extend_by({"a": -1}), ValueError, r"counts\['a'\]: "),
        (lambda a: a.extend_by({"a": 2**70}), MemoryError, "out of pages"),
        (lambda a: lo.PageAllocator(4, 0), ValueError, "page_size: "),
    ],
)
def test_a_refused_call_changes_nothing(call, error, message):
    allocator = lo.PageAllocator(4, 2)
    allocator.add("a")
    allocator.extend({"a": [1, 2, 3]})
    before = pickle.dumps(allocator)
    with pytest.raises(error, match=rf"\[PageAllocator\] {message}".replace("'", r"\\?'")):
        call(allocator)
    assert pickle.dumps(allocator) == before


def test_a_serving_loop_needs_no_torch():
    run_python("""
        import sys, latentops as lo
        allocator, cache = lo.PageAllocator(2, 4), lo.LatentCache.allocate(2, 4)
        allocator.add(0)
        allocator.extend_by({0: 1})
        allocator.fork(0, 1)
        step = allocator.extend_by({0: 1, 1: 1})
        cache.copy_pages(step.source_pages, step.target_pages)
        lo.Rotary.from_config({"qk_rope_head_dim": 64, "rope_theta": 1e4}).tables(step.positions)
        assert len(step.source_pages) == 1 and "torch" not in sys.modules
    """)

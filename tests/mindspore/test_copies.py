"""`reshape_and_cache` and `paged_cache_load` move exactly the right bits."""

import mindspore as ms
import numpy as np
import pytest
from definitions import BF16, FORMS, call, eager, step_of, tensor, tokens_of, ways

import latentops.mindspore as ms_custom_ops
from support import bits, is_untouched, sentinels

SLOTS = np.int32([17, -1, 0, 31, 5, 17])
TABLE = np.int32([[3, 1, 0], [9, 9, 9], [0, 2, -1]])
TYPES = [(np.float16, np.float32), (np.int8, BF16), (BF16, np.int8), (np.float16, np.float16)]
LAYOUTS = [(form, *types) for form, types in zip(FORMS, TYPES, strict=True)]


def any_bits(seed, shape, dtype):
    """NaNs and subnormal numbers are among them."""
    count = np.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(count), dtype).reshape(shape).copy()


def write(key, value, key_cache, value_cache, slots, mode=0):
    ms_custom_ops.reshape_and_cache(key, value, key_cache, value_cache, slots, mode, 2)


def written(cache, rows):
    cache = cache.copy()
    for slot, row in zip(SLOTS, rows.reshape(6, *cache.shape[2:]), strict=True):
        if slot >= 0:
            cache[slot // 8, slot % 8] = row
    return cache


@pytest.mark.parametrize(("wrap", "form", "key_type", "value_type"), ways(*LAYOUTS, compiled=2))
def test_reshape_and_cache(wrap, form, key_type, value_type):
    mode, convert = FORMS[form]
    tokens = any_bits(0, (2, 3, 128), key_type), any_bits(1, (6, 2, 48), value_type)
    before = any_bits(2, (4, 8, 2, 64), key_type), any_bits(3, (4, 8, 2, 48), value_type)
    caches = [tensor(convert(before[0])), ms.Parameter(tensor(convert(before[1])))]
    wrap(write)(*map(tensor, tokens), *caches, tensor(SLOTS), mode)
    for cache, old, rows in zip(caches, before, tokens, strict=True):
        assert np.array_equal(bits(cache.asnumpy()), bits(convert(written(old, rows))))


def test_a_write_survives_nested_functions_with_no_result():
    def outer(key, value, slots, key_cache, value_cache):
        write(key, value, key_cache, value_cache, slots)

    given = write_call()
    tensors = [tensor(each) for each in given.values()]
    ms.jit(outer)(*tensors)
    assert np.array_equal(tensors[-1].asnumpy(), written(given["value_cache"], given["value"]))


def test_a_key_alone_is_written_in_order_with_reads(wrap):
    def step(key, cache, slots):
        before = cache * 1
        done = ms_custom_ops.reshape_and_cache(key, key_cache=cache, slot_mapping=slots)
        return before, ms.ops.depend(cache * 1, done)

    key, zeros = np.arange(96, dtype=np.float32).reshape(6, 16), np.zeros((4, 8, 1, 16), np.float32)
    before, after = wrap(step)(tensor(key), tensor(zeros), tensor(SLOTS))
    assert not before.asnumpy().any()
    assert np.array_equal(after.asnumpy(), written(zeros, key))


def test_loads_are_ordered_around_writes():
    def step(key, key_cache, value_cache, slots, table, lengths):
        before, _ = ms_custom_ops.paged_cache_load(key_cache, value_cache, table, lengths)
        write(key, key, key_cache, value_cache, slots)
        between, _ = ms_custom_ops.paged_cache_load(key_cache, value_cache, table, lengths)
        write(key * 2, key, key_cache, value_cache, slots)
        return between, before

    key, zeros = np.ones((1, 16), np.float32), np.zeros((1, 8, 16), np.float32)
    arrays = (key, zeros, zeros, np.int32([0]), np.int32([[0]]), np.int32([1]))
    results = ms.jit(step)(*map(tensor, arrays))
    assert [each.asnumpy().tolist() for each in results] == [[[1] * 16], [[0] * 16]]


def test_views_are_written_eagerly_and_refused_in_a_graph():
    rows, before = any_bits(0, (6, 48), np.float16), sentinels((4, 8, 1, 48), np.float16)
    kv, pool = tensor(rows), tensor(before)
    arguments = (kv[:, :32], kv[:, 32:], pool[..., :32], pool[..., 32:], tensor(SLOTS))
    with pytest.raises(RuntimeError, match="view"):
        ms.jit(write)(*arguments)
    assert is_untouched(pool.asnumpy())
    write(*arguments)
    assert np.array_equal(bits(pool.asnumpy()), bits(written(before, rows)))


def write_call():
    caches = {name: sentinels((4, 8, 1, 16), np.float16) for name in ("key_cache", "value_cache")}
    rows = np.ones((6, 16), np.float16)
    return {"key": rows, "value": rows, "slot_mapping": SLOTS} | caches


def test_a_write_that_the_compiler_would_lose_is_refused():
    def reshaped(key, value, slots, key_cache, value_cache):
        write(key, value, key_cache, value_cache.reshape(4, 8, 16), slots)

    def in_a_branch(key, value, slots, key_cache, value_cache):
        if slots.max() >= 0:
            write(key, value, key_cache, value_cache, slots)
        return key

    for step in (reshaped, in_a_branch):
        with pytest.raises(ValueError, match="_cache: expected a Parameter"):
            ms.jit(step)(*map(tensor, write_call().values()))


@pytest.mark.parametrize(
    ("wrap", "error", "change"),
    ways(
        (IndexError, {"slot_mapping": SLOTS + 1}),
        (TypeError, {"key_cache": None}),
        (TypeError, {"value": None}),
        (TypeError, {"value_cache": sentinels((4, 8, 1, 16), np.float32)}),
        (ValueError, {"value_cache": sentinels((3, 8, 1, 16), np.float16)}),
        (ValueError, {"value": np.ones((3, 32), np.float16)}),
        (ValueError, {"cache_mode": 2}),
        (ValueError, {"key_cache": sentinels((4, 8, 24), np.float16), "cache_mode": 1}),
        (ValueError, {"head_num": 3}),
        compiled=3,
    ),
)
def test_a_refused_write_changes_nothing(wrap, error, change):
    def step(key, value, slot_mapping, key_cache, value_cache, cache_mode=0, head_num=0):
        return ms_custom_ops.reshape_and_cache(
            key, value, key_cache, value_cache, slot_mapping, cache_mode, head_num
        )

    given = {name: tensor(value) for name, value in (write_call() | change).items()}
    error = RuntimeError if error is IndexError and wrap is ms.jit else error
    with pytest.raises(error, match=rf"\[reshape_and_cache\] {next(iter(change))}: expected"):
        wrap(step)(**given).asnumpy()
    caches = [given["key_cache"], given["value_cache"]]
    assert all(is_untouched(cache.asnumpy()) for cache in caches if cache is not None)


@pytest.mark.parametrize("name", ["key_cache", "value_cache"])
@pytest.mark.parametrize("view", ["strided", "broadcast"])
def test_a_view_that_cannot_be_written_is_refused_first(name, view):
    given = {key: tensor(value) for key, value in write_call().items()}
    pool = tensor(sentinels((4, 8, 1, 32) if view == "strided" else (1, 8, 1, 16), np.float16))
    cache = pool[..., ::2] if view == "strided" else pool.broadcast_to((4, 8, 1, 16))
    with pytest.raises(ValueError, match=rf"^\[reshape_and_cache\] {name}: expected"):
        ms_custom_ops.reshape_and_cache(**given | {name: cache})
    assert all(is_untouched(x.asnumpy()) for x in (pool, given["key_cache"], given["value_cache"]))


def load_call(key_type=np.float16, value_type=np.float16):
    return {
        "key_cache": any_bits(0, (4, 8, 2, 64), key_type),
        "value_cache": any_bits(1, (4, 8, 2, 48), value_type),
        "block_tables": TABLE,
        "seq_lens": np.int32([13, 0, 8]),
    }


def loaded(cache, starts):
    first, last = (
        tokens_of(cache, TABLE[0], starts[0] + 13),
        tokens_of(cache, TABLE[2], starts[2] + 8),
    )
    return np.concatenate([first[starts[0] :], last[starts[2] :]])


@pytest.mark.parametrize(("wrap", "form", "key_type", "value_type"), ways(*LAYOUTS, compiled=2))
def test_paged_cache_load(wrap, form, key_type, value_type):
    given, (mode, convert) = load_call(key_type, value_type), FORMS[form]
    caches = {name: given[name] for name in ("key_cache", "value_cache")}
    converted = {name: convert(cache) for name, cache in caches.items()}
    results = call(wrap, "paged_cache_load", given | converted | {"kv_cache_cfg": mode})
    for result, cache in zip(results, caches.values(), strict=True):
        rows = loaded(cache, [0, 0, 0])
        assert result.dtype == cache.dtype
        assert np.array_equal(
            bits(result), bits(rows if form in ("nd", "nz heads") else rows.reshape(21, -1))
        )


def test_loading_by_running_totals_from_later_pages(wrap):
    given = load_call() | {"seq_lens": np.int32([0, 13, 13, 21]), "seq_starts": np.int32([8, 0, 8])}
    given |= {"is_seq_lens_cumsum_type": True, "has_seq_starts": True}
    keys, _ = call(wrap, "paged_cache_load", given)
    assert np.array_equal(bits(keys), bits(loaded(given["key_cache"], [8, 0, 8])))


def test_one_graph_loads_any_number_of_tokens():
    given = {name: tensor(value) for name, value in load_call().items()}
    compiled = ms.jit(step_of("paged_cache_load"))
    for lengths in ([13, 0, 8], [0, 0, 0], [1, 0, 1]):
        keys, values = compiled(**given | {"seq_lens": tensor(np.int32(lengths))})
        assert (keys.shape, values.shape) == ((sum(lengths), 2, 64), (sum(lengths), 2, 48))


@pytest.mark.parametrize(
    ("error", "change"),
    [
        (ValueError, {"kv_cache_cfg": 2}),
        (TypeError, {"key_cache": None}),
        (ValueError, {"seq_lens": np.int32([13, 13, 21]), "is_seq_lens_cumsum_type": True}),
        (ValueError, {"seq_lens": np.int32([1, 13, 13, 21]), "is_seq_lens_cumsum_type": True}),
        (ValueError, {"seq_lens": np.int32([0, 13, 0, 8]), "is_seq_lens_cumsum_type": True}),
        (IndexError, {"seq_lens": np.int32([2**31 - 1, 0, 8])}),
        (IndexError, {"block_tables": TABLE - 1}),
        (ValueError, {"seq_starts": np.int32([8, 0, 8])}),
        (TypeError, {"seq_starts": None, "has_seq_starts": True}),
        (ValueError, {"seq_starts": np.int32([3, 0, 0]), "has_seq_starts": True}),
    ],
)
def test_a_refused_load_names_its_argument(error, change):
    with pytest.raises(error, match=rf"^\[paged_cache_load\] {next(iter(change))}: expected"):
        call(eager, "paged_cache_load", load_call() | change)

"""The ceilings as contestants, so that they are measured in the same rounds as the work."""

import functools
from itertools import product

import torch

from native import Native
from turns import Timer, seconds_of, take_turns, timers

# The vector instructions of a level that multiplies bf16 with others.
FP32_OF = {"avx512_bf16": "avx512", "amx": "avx512", "neon_bf16": "neon"}


def peak(native: Native, *isas: str) -> Timer:
    """The seconds of one operation, with the fastest of these levels' own instructions."""
    return lambda calls: 1 / max(map(native.peak, isas))


@functools.cache
def _far_more_than_l3() -> torch.Tensor:
    return torch.ones(2**29, dtype=torch.uint8)


@functools.cache
def _best_read(native: Native, threads: int) -> functools.partial[None]:
    ways = {
        f"{streams}, {level}": functools.partial(native.read, _far_more_than_l3(), streams, level)
        for streams, level in product((1, 2, 3, 4), (0, 1, 2))
    }
    return ways[take_turns(timers(ways), 3, 0).fastest(ways)]


def bandwidth(native: Native) -> Timer:
    """The seconds to read one byte: the best of 1 to 4 streams a thread, prefetched or not."""
    read = _best_read(native, torch.get_num_threads())
    return lambda calls: seconds_of(read) / _far_more_than_l3().nbytes

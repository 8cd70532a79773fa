"""The ceilings as contestants, so that they are measured in the same rounds as the work."""

import functools
from itertools import product

import numpy as np
import torch

from native import Native
from turns import Timer, seconds_of, take_turns, timers

# The level whose fp32 instructions another one uses.
FP32_OF = {
    "avx_vnni": "avx2",
    **dict.fromkeys(("avx512_vnni", "avx512_bf16", "amx"), "avx512"),
    **dict.fromkeys(("neon_dot", "neon_i8mm", "neon_bf16"), "neon"),
}
# The same for the vector units' int8.
INT8_OF = {"avx512_bf16": "avx512_vnni", "amx": "avx512_vnni", "neon_bf16": "neon_i8mm"}


def peak(native: Native, *isas: str) -> Timer:
    """The seconds of one operation, with the fastest of these levels' own instructions."""
    return lambda calls: 1 / max(map(native.peak, isas))


@functools.cache
def _far_more_than_l3(has_huge_pages: bool) -> torch.Tensor:
    # NumPy asks Linux for huge pages, and torch does not.
    ones = torch.from_numpy(np.ones(2**29, np.uint8))
    return ones if has_huge_pages else ones.clone()


@functools.cache
def _best_read(native: Native, memory: torch.Tensor, threads: int) -> functools.partial[None]:
    ways = {
        f"{streams}, {level}": functools.partial(native.read, memory, streams, level)
        for streams, level in product((1, 2, 3, 4), (0, 1, 2))
    }
    return ways[take_turns(timers(ways), 3, 0).fastest(ways)]


def bandwidth(native: Native, has_huge_pages: bool = False) -> Timer:
    """The seconds to read one byte: the best of 1 to 4 streams a thread, prefetched or not."""
    memory = _far_more_than_l3(has_huge_pages)
    read = _best_read(native, memory, torch.get_num_threads())
    return lambda calls: seconds_of(read) / memory.nbytes

"""Checks the operator, and times it beside NumPy and this machine's ceilings."""

import argparse
import os
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import latentops as lo

BUILT = Path("build/libscaled_tanh.so")
ALPHA = 0.5


def with_numpy(x: NDArray[np.float32]) -> NDArray[np.float32]:
    y: NDArray[np.float32] = np.tanh(ALPHA * x)
    return y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tune", action="store_true", help="first find and save the best tile size"
    )
    options = parser.parse_args()
    own = Path(__file__).parent / BUILT
    lo.load_plugin(os.environ.get("PLUGIN", own if own.exists() else BUILT), replace=True)

    inputs = [
        np.random.default_rng(0).standard_normal(n, np.float32) for n in (2**12, 2**16, 2**20)
    ]
    calls = [partial(lo.ops.scaled_tanh, x, ALPHA) for x in inputs]
    if options.tune:
        print(f"Tuned: {lo.tune('scaled_tanh', *calls):.2f} times as fast")
    with lo.profile() as profile:
        for x, ours in zip(inputs, calls, strict=True):
            np.testing.assert_allclose(ours(), with_numpy(x), rtol=1e-5)
            us = [
                min(timeit.repeat(f, number=1, repeat=20)) * 1e6
                for f in (ours, partial(with_numpy, x))
            ]
            print(f"{x.size:>9,} values: {us[0]:8.1f} us, NumPy {us[1]:8.1f} us")
    print(profile.table())


if __name__ == "__main__":
    main()

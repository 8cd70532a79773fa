"""Checks the operator, and times it beside NumPy and this machine's ceilings."""

import argparse
import inspect
import timeit
from functools import partial

import numpy as np
from numpy.typing import NDArray
from reference import reference

import conftest  # noqa: F401 (it loads the plug-in)
import latentops as lo

SHAPES = [(4, 1024), (64, 1024), (1024, 1024)]


def inputs_of(shape: tuple[int, ...]) -> list[NDArray[np.float32]]:
    """Return a random array for each of the reference's arguments that has no default."""
    random = np.random.default_rng(0)
    arguments = inspect.signature(reference).parameters.values()
    return [random.standard_normal(shape, np.float32) for a in arguments if a.default is a.empty]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tune", action="store_true", help="first find and save the best tile size"
    )
    options = parser.parse_args()
    cases = [inputs_of(shape) for shape in SHAPES]
    calls = [partial(lo.ops.my_op, *inputs) for inputs in cases]
    if options.tune:
        print(f"Tuned: {lo.tune('my_op', *calls):.2f} times as fast")
    with lo.profile() as profile:
        for inputs, ours in zip(cases, calls, strict=True):
            theirs = partial(reference, *inputs)
            np.testing.assert_allclose(ours(), theirs(), rtol=1e-5)
            us = [min(timeit.repeat(f, number=1, repeat=20)) * 1e6 for f in (ours, theirs)]
            print(f"{inputs[0].size:>9,} values: {us[0]:8.1f} us, NumPy {us[1]:8.1f} us")
    print(profile.table())


if __name__ == "__main__":
    main()

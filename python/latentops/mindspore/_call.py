"""A call's arguments under the vendor's names, and checks whose errors use those names."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from latentops._sequences import checked_lengths

Array = np.ndarray[Any, Any]

FLOATS = ("float16", "bfloat16", "float32")
INDICES = ("int32", "int64")
UNKNOWN = -1  # a size that a graph with dynamic shapes learns only as it runs


class Spec(NamedTuple):
    """What is known of a tensor before it has values."""

    shape: Sequence[int]
    dtype: str


class Call:
    """Each argument is an attribute. A tensor is a `Spec` for a check, and an array for a run."""

    def __init__(self, op: str, arguments: Mapping[str, Any]) -> None:
        self.op = op
        self.sizes: dict[str, int] = {}
        self._arguments = arguments

    def __getitem__(self, name: str) -> Any:
        return self._arguments[name]

    def __getattr__(self, name: str) -> Any:
        if name not in self._arguments:
            raise AttributeError(name)
        return self._arguments[name]

    def refuse(
        self, name: str, expected: str, got: object, kind: type[Exception] = ValueError
    ) -> NoReturn:
        raise kind(f"[{self.op}] {name}: expected {expected}, got {got}")

    def expect_none(self, why: str, *names: str) -> None:
        for name in names:
            if self[name] is not None:
                self.refuse(name, f"None ({why})", "a tensor")

    def expect_type(self, name: str, types: Collection[str]) -> None:
        if self[name] is None:
            self.refuse(name, "a Tensor", None, TypeError)
        if self[name].dtype not in types:
            self.refuse(name, f"a tensor of {' or '.join(types)}", self[name].dtype, TypeError)

    def expect_shape(self, name: str, axes: str, shape: Sequence[int]) -> None:
        """`axes` is such as "T H 1". The first tensor to have a letter sets its size."""
        letters = axes.split()
        sizes = self.sizes | {each: int(each) for each in letters if each.isdigit()}
        if len(shape) != len(letters) or any(
            size != UNKNOWN and self.sizes.setdefault(letter, sizes.get(letter, size)) != size
            for letter, size in zip(letters, shape, strict=True)
        ):
            known = (f"{e}={sizes[e]}" if e in sizes and not e.isdigit() else e for e in letters)
            self.refuse(name, f"shape [{', '.join(known)}]", list(self[name].shape))

    def expect(self, name: str, axes: str, types: Collection[str]) -> None:
        self.expect_type(name, types)
        self.expect_shape(name, axes, self[name].shape)

    def expect_size(self, name: str, letter: str, what: str) -> None:
        """The option `name` repeats a size that the tensors have."""
        if self.sizes.get(letter, self[name]) != self[name]:
            self.refuse(name, f"{self.sizes[letter]}, {what}", self[name])

    def lengths(self, name: str, **rules: Any) -> Array:
        return checked_lengths(self.refuse, name, self[name], **rules)

    def check_mask(self, name: str, mask: Array, is_visible: Array) -> None:
        """Our kernels make their own causal mask, so the caller's has to be that very one."""
        values = mask.astype(np.float32)
        is_hidden = values <= -9984  # -10000, as bf16 rounds it
        if mask.dtype.name == "bfloat16":
            is_hidden |= values == 1  # The vendor's kernels multiply a bf16 mask by -3e38.
        if not np.where(is_visible, values == 0, is_hidden).all():
            expected = "a causal mask: 0 for a visible key, else -10000 or less (or 1 in bfloat16)"
            self.refuse(name, expected, "other values")

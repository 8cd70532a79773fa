"""What the optimiser has done to a model."""

from dataclasses import dataclass, field
from typing import NamedTuple


class NearMiss(NamedTuple):
    """Something that looks like the work of `op`, in the module `where`, and was left alone."""

    op: str
    where: str
    reason: str


@dataclass(frozen=True)
class Report:
    """The plan for one set of input shapes.

    Attributes:
        replaced: How often each operator of ours now stands in for the model's own steps.
        near_misses: What was not replaced, and why.
        folded: Steps that are computed once instead of at each call.
        operators: Ours, at each call. They take `native_calls` calls from Python.
        bytes_before: The memory for our operators' intermediate results, if each had its own.
        bytes_after: The same as planned.
        graphviz: The graph in the DOT language.
    """

    replaced: dict[str, int]
    near_misses: list[NearMiss]
    transposes_cancelled: int
    folded: int
    operators: int
    native_calls: int
    bytes_before: int
    bytes_after: int
    text: str = field(repr=False)
    graphviz: str = field(repr=False)

    def __str__(self) -> str:
        return self.text

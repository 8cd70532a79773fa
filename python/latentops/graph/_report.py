"""What the optimiser has done to a model."""

from dataclasses import dataclass, field
from typing import NamedTuple

from latentops import _native


class NearMiss(NamedTuple):
    """Something that looks like the work of `op`, in the module `where`, and was left alone."""

    op: str
    where: str
    reason: str


@dataclass(frozen=True)
class Report:
    """The plan at the sizes of one call.

    Attributes:
        replaced: How often each operator of ours now stands in for the model's own steps.
        near_misses: What was not replaced, and why.
        folded: Steps that are computed once instead of at each call.
        operators: Ours, at each call. They take `native_calls` calls from Python.
        bytes_before: The memory for our operators' intermediate results, if each had its own.
        bytes_after: The same as planned. Neither says how much memory torch takes.
        graphviz: The graph in the DOT language.
        share: Of the floating-point operations in a call's products, convolutions and attention,
            the fraction that our operators do.
        bytes_folded: The memory for folded and packed weights, beside the model's own.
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
    share: float = 0
    bytes_folded: int = 0

    def __str__(self) -> str:
        return self.text


def report_of(core: _native.Graph, share: float, bytes_folded: int) -> Report:
    fields = core.report()
    fields["near_misses"] = [NearMiss(*each) for each in fields["near_misses"]]
    fields["text"] = (
        f"Our share of the operations in products, convolutions and attention: {share:.0%}\n"
        f"{fields['text']}\nFolded weights, beside the model's: {bytes_folded / 2**20:.1f} MiB"
    )
    return Report(**fields, share=share, bytes_folded=bytes_folded)

"""Finds the tensors whose values a trace has copied into its graph, as Python numbers.

torch.export hides the values of parameters and buffers, but not those of a model's other tensors.
With such a one, `x[self.position]` or `self.scale.item()` is traced as a constant.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils._python_dispatch import TorchDispatchMode

from latentops.graph._arguments import has_plain_memory
from latentops.graph._nodes import aten


class _ScalarReads(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.has_seen_one = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is aten._local_scalar_dense.default and isinstance(result, (int, float, complex)):
            self.has_seen_one = True
        return result


class Numbers:
    """`tensors` are the model's, other than its parameters and buffers."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._scalars = [each for each in tensors if each.numel() == 1]
        self._reads = _ScalarReads()
        self._copied: list[torch.Tensor] = []
        self._values = self._read()

    @contextlib.contextmanager
    def undoing_writes(self) -> Iterator[None]:
        """A trace computes with the real scalars, and so carries out the model's writes to them."""
        saved = [each.clone() for each in self._scalars]
        try:
            yield
        finally:
            for scalar, value in zip(self._scalars, saved, strict=True):
                if not torch.equal(scalar, value):
                    with torch.inference_mode(scalar.is_inference()):
                        scalar.data.copy_(value)

    def listening(self) -> Any:
        """Return the context in which to trace the model."""
        return self._reads if self._scalars else contextlib.nullcontext()

    def record(self, state: Mapping[Node, Any]) -> None:
        """`state` has the model's tensors that the traced graph takes."""
        taken = {each.data_ptr() for each in state.values() if has_plain_memory(each)}
        # The dispatch mode cannot tell which scalar was read, so after any read all are watched.
        # `torch.tensor([x])` bypasses the mode, so scalars that the graph does not take are too.
        self._copied = [
            each
            for each in self._scalars
            if self._reads.has_seen_one or each.data_ptr() not in taken
        ]
        # `tolist()` is not traced, but it leaves a `resolve_conj` node on its tensor.
        self._copied += [
            value
            for node, value in state.items()
            if any(user.target is aten.resolve_conj.default for user in node.users)
        ]
        self._values = self._read()

    def _read(self) -> str:
        return repr([each.tolist() for each in self._copied])

    def are_current(self) -> bool:
        return self._read() == self._values

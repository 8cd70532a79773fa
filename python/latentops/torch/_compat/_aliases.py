"""Looks at the graph inputs that share memory with a written tensor, once Dynamo knows them all.

It changes nothing in torch, and touches only the graphs in which an operator of ours writes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx.experimental.symbolic_shapes import statically_known_true

# Looked up now, so that a torch without them fails the import.
_current_tracer = InstructionTranslator.current_tx
_add_finaliser = OutputGraph.add_graph_finalizer
# Only a compilation could probe for the fault, so the guards are for the versions that show it.
_GUARDS_ARE_TESTED = torch.__version__ < "2.17.0.dev0"


def _storage_of(tensor: torch.Tensor | None) -> int | None:
    if tensor is None or tensor.layout != torch.strided:
        return None
    return int(tensor.untyped_storage()._cdata)


def _base_of(view: torch.Tensor) -> tuple[object, ...] | None:
    return None if view._base is None else (tuple(view._base.shape), view._base.stride())


def _guard_offsets(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> None:
    """torch replaces overlapping inputs by their buffer, and compiles their offsets in unguarded.

    A graph made for two column views of `pool[0]` would write there when given those of `pool[1]`.
    """
    examples = [given.example for given in inputs]
    for given in inputs:
        offset = CallFunctionNoArgsSource(AttrSource(given.source, "storage_offset"))
        install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))
    # The graph is the key of torch's disk cache, so the layout must show in it too.
    layout = [
        (each.storage_offset(), each.untyped_storage().nbytes(), _base_of(each))
        for each in examples
    ]
    with module.graph.inserting_before(module.graph.find_nodes(op="output")[0]):
        module.graph.call_function(torch._assert, (True, f"views at {layout}"))
    module.recompile()


def _is_plain_slice(view: torch.Tensor, base: torch.Tensor) -> bool:
    def differences(first: Sequence[Any], second: Sequence[Any]) -> int:
        return sum(not statically_known_true(a == b) for a, b in zip(first, second, strict=True))

    return (
        view.dim() == base.dim()
        and differences(view.stride(), base.stride()) == 0
        and differences(view.shape, base.shape) <= 1
    )


def _would_be_misplaced(written: torch.Tensor, inputs: Sequence[Any]) -> bool:
    """An older Inductor adds an input's offset twice to any view of it but a plain slice."""
    return (
        torch.__version__ < "2.16"
        and any(given.example.storage_offset() != 0 for given in inputs)
        and not any(_is_plain_slice(written, given.fake_tensor) for given in inputs)
    )


def watch(op: str, written: Mapping[str, torch.Tensor]) -> None:
    """Call with an operator's fake tensors. It does nothing unless Dynamo is tracing."""
    try:
        tracer = _current_tracer()
    except AttributeError:  # Dynamo has not yet run in this thread.
        return
    if tracer is None:
        return

    def finalise(module: torch.fx.GraphModule) -> None:
        for name, tensor in written.items():
            storage = _storage_of(tensor)
            inputs = [g for g in tracer.output.graphargs if _storage_of(g.fake_tensor) == storage]
            if _would_be_misplaced(tensor, inputs):
                raise ValueError(
                    f"[{op}] {name}: expected at most one slice of an argument that is a view"
                    " (or torch 2.16), got another view of it"
                )
            examples: list[Any] = [given.example for given in inputs]
            if compute_overlapping_tensors(examples, symbolic=False):
                if not _GUARDS_ARE_TESTED:
                    raise ValueError(
                        f"[{op}] {name}: expected, after torch 2.16, a tensor that overlaps no"
                        " other argument, got one that does. Take the views inside the function."
                    )
                _guard_offsets(module, inputs)

    _add_finaliser(tracer.output, finalise)

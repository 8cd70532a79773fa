"""Makes Dynamo recompile when overlapping views that we write have moved within their buffer.

torch replaces such inputs by their buffer and compiles their offsets in, with no guard. A graph
made for two column views of `pool[0]` would go on writing `pool[0]` when given those of `pool[1]`.
"""

from collections.abc import Sequence

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._dynamo import symbolic_convert
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource


def _storage_of(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else None


def guard_offsets(written: Sequence[torch.Tensor]) -> None:
    """Call with an operator's fake tensors. It does nothing unless Dynamo is tracing."""
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    if tracer is None:
        return
    storages = set(map(_storage_of, written))

    def finalise(module: torch.fx.GraphModule) -> None:
        inputs = [given for given in tracer.output.graphargs if given.fake_tensor is not None]
        for storage in storages:
            group = [g for g in inputs if _storage_of(g.fake_tensor) == storage]
            examples = [given.example for given in group]
            if not compute_overlapping_tensors(examples, symbolic=False):
                continue
            for given in group:
                offset = TensorPropertySource(given.source, TensorProperty.STORAGE_OFFSET)
                install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))
            # The graph is the key of torch's disk cache, so the layout must show in it too.
            layout = [(t.storage_offset(), t.untyped_storage().nbytes()) for t in examples]
            with module.graph.inserting_before(module.graph.find_nodes(op="output")[0]):
                module.graph.call_function(torch._assert, (True, f"views at {layout}"))
            module.recompile()

    tracer.output.add_graph_finalizer(finalise)

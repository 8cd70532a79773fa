"""Registers every operator under torch.ops.latentops. Importing torch and latentops loads this."""

import torch

from latentops import _dispatch, _native
from latentops._imports import import_after

if torch.__version__ >= "2.6":
    from latentops.torch._library import register

    for _name in _native.backends():
        _dispatch.through_torch[_name] = register(_name)
    _dispatch.is_dynamo_tracing = torch.compiler.is_dynamo_compiling
    import_after("torch._inductor.lowering", "latentops.torch._mend_inductor")
    import_after("torch._higher_order_ops.auto_functionalize", "latentops.torch._mend_slices")
    import_after("torch._dynamo", "latentops.torch._mend_aliases")

"""Registers every operator under torch.ops.latentops. Importing torch and latentops loads this."""

import torch

from latentops import _dispatch
from latentops._imports import import_after

if torch.__version__ >= "2.6":
    from latentops.torch._autograd import define_backward
    from latentops.torch._library import register_new_operators

    __all__ = ["define_backward"]

    register_new_operators()
    _dispatch.tell_torch_of_new_operators = register_new_operators
    _dispatch.is_dynamo_tracing = torch.compiler.is_dynamo_compiling
    import_after("torch._inductor.lowering", "latentops.torch._mend_inductor")
    import_after("torch._higher_order_ops.auto_functionalize", "latentops.torch._mend_slices")
    import_after("torch._dynamo", "latentops.torch._mend_aliases")

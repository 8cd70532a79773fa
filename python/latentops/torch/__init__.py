"""Registers every operator under torch.ops.latentops. Importing torch and latentops loads this."""

import torch

from latentops import _dispatch

if torch.__version__ >= "2.8":
    from latentops.torch import _compat
    from latentops.torch._autograd import define_backward
    from latentops.torch._library import register_new_operators

    __all__ = ["define_backward"]

    register_new_operators()
    _dispatch.tell_torch_of_new_operators = register_new_operators
    _dispatch.is_dynamo_tracing = torch.compiler.is_dynamo_compiling
    _compat.install()

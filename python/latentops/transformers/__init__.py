"""Runs transformers' models on latentops' kernels: `load` one, or `patch` one that you have."""

from latentops.transformers._cache import PagedCache
from latentops.transformers._checkpoints import load, load_tokenizer
from latentops.transformers._patch import patch, unpatch
from latentops.transformers._quantize import quantize

__all__ = ["PagedCache", "load", "load_tokenizer", "patch", "quantize", "unpatch"]

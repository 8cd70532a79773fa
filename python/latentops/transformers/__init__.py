"""Speeds up the MLA models of transformers: call `patch(model)`, then use the model as before."""

from latentops.transformers._cache import PagedCache
from latentops.transformers._patch import patch, unpatch

__all__ = ["PagedCache", "patch", "unpatch"]

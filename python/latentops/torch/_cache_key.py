"""Keeps torch's disk cache of compiled graphs from outliving what a graph was traced through.

Its key has an operator's name, but not what the operator saves, casts or gives as a gradient.
"""

import hashlib
import importlib
from typing import Any


def depend_on(*facts: object) -> None:
    config: Any = importlib.import_module("torch.compiler.config")
    config.cache_key_tag += " latentops:" + hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

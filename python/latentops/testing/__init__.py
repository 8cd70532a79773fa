"""Checks any registered operator against a reference. See docs/plugins.md."""

from latentops.testing._cases import Case
from latentops.testing._check import check_op

__all__ = ["Case", "check_op"]

"""Brings the kernels to an unmodified torch model. See docs/graph.md."""

import torch

from latentops._native import PASSES
from latentops.graph._backend import backend
from latentops.graph._compare import Comparison, StepTime, compare
from latentops.graph._optimized import Optimized, optimize
from latentops.graph._report import NearMiss, Report

if torch.__version__ < "2.8":
    raise ImportError(f"latentops.graph needs torch 2.8 or later, and this is {torch.__version__}")

__all__ = [
    "PASSES",
    "Comparison",
    "NearMiss",
    "Optimized",
    "Report",
    "StepTime",
    "backend",
    "compare",
    "optimize",
]

"""Loads the plug-in for the tests."""

import os
from pathlib import Path

import latentops as lo

BUILT = Path("build/libmy_op.so")
OWN = Path(__file__).parent / BUILT
lo.load_plugin(os.environ.get("PLUGIN", OWN if OWN.exists() else BUILT), replace=True)

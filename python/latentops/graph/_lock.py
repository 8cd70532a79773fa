"""The optimiser's one lock."""

# These libraries take locks of their own before a fork, and Inductor needs those while it holds
# ours. Python runs the handler that was registered last first, so theirs must be registered by now.
import concurrent.futures.thread  # noqa: F401
import os
import threading

import filelock  # noqa: F401

# torch's tracers keep global state, and swap a model's tensors for fake ones while they run.
TRACING = threading.RLock()

# A child has no other thread to finish a trace and put that state back, so a fork waits for it.
os.register_at_fork(
    before=TRACING.acquire, after_in_parent=TRACING.release, after_in_child=TRACING.release
)

"""Serves MLA models through vLLM on a CPU. vLLM loads this by itself; see docs/vllm.md."""

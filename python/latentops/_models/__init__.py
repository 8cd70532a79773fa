"""What the integrations with transformers and vLLM share. It imports neither of them."""

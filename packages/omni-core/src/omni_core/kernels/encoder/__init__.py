"""Kernels for encoders, which keep no KV cache."""

"""The matrix products of a step in which each row may have a LoRA adapter of its own."""

"""The parts of the Python API that `Omni` and `AsyncOmni` share, and vLLM-Omni's script helpers."""

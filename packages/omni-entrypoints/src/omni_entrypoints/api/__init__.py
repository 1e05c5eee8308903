"""The helpers that scripts written for vLLM-Omni import, beside the engine."""

"""The thinker that Qwen3-Omni and Qwen2.5-Omni share: its processor, its media encoder and its model."""

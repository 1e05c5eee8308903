"""LoRA for the autoregressive runner: PEFT's files, their slots on the device, and whose turn it is."""

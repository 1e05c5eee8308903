"""Weights that a trainer broadcasts over NCCL, by the protocol of vLLM's weight-transfer engine.

A process of its own receives them and hands them to the workers in buckets. NCCL has no deadlines, and only
killing its process is sure to end a call whose peer has gone.
"""

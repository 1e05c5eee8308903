"""Trainers for the tests: TRL itself (`nox -s trl`), a sender of vLLM's protocol, and NCCL for a CPU."""

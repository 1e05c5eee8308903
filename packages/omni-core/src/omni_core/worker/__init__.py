"""A worker is a process that hosts stages. The orchestrator runs it as `python -m omni_core.worker`."""

"""`omni bench`: load clients. Nothing here imports torch, so a client starts fast and runs anywhere."""

__all__: list[str] = []

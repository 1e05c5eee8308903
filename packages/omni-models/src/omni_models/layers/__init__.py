"""Layers that the families share. Each module exports its own names, so that `config` needs no PyTorch."""

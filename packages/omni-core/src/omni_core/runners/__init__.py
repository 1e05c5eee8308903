"""Runners turn plain `torch.nn` models into stages."""

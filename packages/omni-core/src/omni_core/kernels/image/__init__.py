"""Kernels for the networks that decode images."""

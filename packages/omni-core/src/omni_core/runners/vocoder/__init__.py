"""Runners that turn codec frames into audio."""

"""Callers' data: validation, chat messages and media."""

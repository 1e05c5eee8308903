"""Turns keywords, flags and deployment files into a `Deployment`."""

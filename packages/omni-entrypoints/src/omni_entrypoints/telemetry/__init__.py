"""Metrics, timelines, traces and logs of requests."""

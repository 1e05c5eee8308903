"""Families and workloads that stand in for a model."""

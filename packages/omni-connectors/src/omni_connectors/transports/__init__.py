"""The connectors, one for each transport."""

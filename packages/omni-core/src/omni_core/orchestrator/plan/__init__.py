"""What is decided before a worker starts: the engine's specification, placement and memory estimate."""

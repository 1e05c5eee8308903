"""The routes on which a thinker writes."""

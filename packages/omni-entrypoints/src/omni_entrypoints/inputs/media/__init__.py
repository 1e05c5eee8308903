"""Media input: allowed sources, decoding and caching."""

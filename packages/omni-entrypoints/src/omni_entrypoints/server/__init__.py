"""The OpenAI-style HTTP server, a thin layer on the engine."""

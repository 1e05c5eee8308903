"""The OpenAI-style HTTP server, a thin layer on `AsyncOmni`."""

"""The routes about the server itself."""

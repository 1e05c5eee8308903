"""Several frontend processes on one port and one engine, for `--api-server-count` above 1."""

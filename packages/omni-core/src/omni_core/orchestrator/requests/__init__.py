"""Open requests: their table, queues, routing, admission and retries."""

"""The runner for encoders, which batches pieces of many requests on graphs."""

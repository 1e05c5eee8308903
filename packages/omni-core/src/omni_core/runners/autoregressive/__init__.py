"""The autoregressive runner: `scheduler` picks the work, `step` runs it, `runner` makes them a stage."""

"""`omni speak` and `omni chat`, which write audio files."""

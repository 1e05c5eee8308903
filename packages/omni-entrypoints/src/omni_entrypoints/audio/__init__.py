"""Audio output: encoding, speed and sample rate. PyAV is imported only where it is needed."""

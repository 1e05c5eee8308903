"""Audio output: encoding, speed and sample rate, and the processes that do that work.

PyAV is imported only where it is needed.
"""

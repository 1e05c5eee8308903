"""Text on its way to a voice.

`sentences` cuts it, for every voice. `plain` takes out what is there for the eye, and `english` writes the
rest as it is said, for a voice that does not read digits and signs itself.
"""

"""The sessions that noxfile.py loads."""

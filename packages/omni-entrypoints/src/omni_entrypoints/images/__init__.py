"""Requests for images and video, their results, and the files that are made of those."""

"""The routes that make images and video."""

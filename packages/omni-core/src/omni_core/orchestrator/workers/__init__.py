"""Worker processes: launching, supervising and restarting them."""

"""Sound in and out. PyAV is imported only where a file is decoded or mp3 is written."""

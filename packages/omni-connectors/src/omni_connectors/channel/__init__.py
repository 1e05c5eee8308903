"""What the transports share: the control channel, buffers and the list of peers."""

"""Audio, images and videos to send, and checks of what comes back."""

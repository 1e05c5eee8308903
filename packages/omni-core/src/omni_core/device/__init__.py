"""One device and its memory. This file stays empty, since the server must not import torch."""

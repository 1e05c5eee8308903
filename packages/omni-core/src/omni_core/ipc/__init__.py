"""What crosses processes. This file stays empty, since the server must not import torch."""

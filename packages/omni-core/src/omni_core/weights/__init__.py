"""Loading a model's tensors from a checkpoint, and replacing them while it runs."""

from omni_core.weights.checkpoint import Checkpoint
from omni_core.weights.loader import Part, derive, load_model, stored_tensors

__all__ = ["Checkpoint", "Part", "derive", "load_model", "stored_tensors"]

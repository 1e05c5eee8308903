"""Loading a model's tensors from a checkpoint, and replacing them while it runs."""

from omni_core.weights.checkpoint import Checkpoint
from omni_core.weights.loader import LoadedModel, derive, load_model, stored_tensors

__all__ = ["Checkpoint", "LoadedModel", "derive", "load_model", "stored_tensors"]

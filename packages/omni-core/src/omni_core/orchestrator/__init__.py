"""The orchestrator admits, routes and supervises. It is a library in the front's process."""

from omni_core.orchestrator.orchestrator import Orchestrator
from omni_core.orchestrator.stream import Stream, Terms

__all__ = ["Orchestrator", "Stream", "Terms"]

"""The orchestrator admits, routes and supervises. It is a library in the frontend's process."""

from omni_core.orchestrator.adapters import LoraTensors
from omni_core.orchestrator.orchestrator import Orchestrator
from omni_core.orchestrator.requests.state import AdmissionPolicy, Status
from omni_core.orchestrator.requests.stream import OpenRequest, Stream

__all__ = ["AdmissionPolicy", "LoraTensors", "OpenRequest", "Orchestrator", "Status", "Stream"]

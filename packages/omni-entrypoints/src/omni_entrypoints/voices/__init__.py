"""The voices that a request may name, beyond the model's own."""

from omni_core.orchestrator import Orchestrator
from omni_core.request import Request


class Voices:
    def __init__(self, orchestrator: Orchestrator, folder: str | None) -> None:
        self._orchestrator, self._folder = orchestrator, folder

    async def resolve(self, request: Request) -> Request:
        return request

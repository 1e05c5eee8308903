"""Reads a call that makes images or video to its end."""

from collections.abc import AsyncIterator, Callable

from omni_core.outputs import Frames, Image, Latents, Progress
from omni_entrypoints.engine.call import Call


class Result:
    def __init__(self, call: Call) -> None:
        self.call = call
        self.images: list[Image] = []
        self.videos: list[Frames] = []
        self.latents = Latents()
        self.seed: int | None = None

    async def steps(self) -> AsyncIterator[Progress]:
        """Gives the steps as they are done, and keeps all else. It just ends if the call is aborted."""
        async for _, chunk in self.call:
            if isinstance(chunk, Progress):
                yield chunk
            elif isinstance(chunk, Image):
                self.images.append(chunk)
                self.seed = chunk.seed
            elif isinstance(chunk, Frames):
                self.videos.append(chunk)
                self.seed = chunk.seed
            elif isinstance(chunk, Latents):
                self.latents = chunk


async def finish(call: Call, on_step: Callable[[Progress], None] = lambda _: None) -> Result:
    """The whole result, for a frontend that can report an abort only by failing."""
    result = Result(call)
    async for step in result.steps():
        on_step(step)
    call.require_complete()
    return result

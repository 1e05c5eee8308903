"""Whisper, as the cascade's listener. It runs on the CPU in float32, whatever is being verified."""

import asyncio

from omni_core import InvalidRequestError
from omni_core.outputs import Text
from omni_core.request import Clip, Request, Transcription
from omni_entrypoints.config.options import translate
from omni_entrypoints.engine.engine import Engine
from omni_models.cascade import LEFT_OUT


def start(whisper: str, speaks: bool) -> Engine:
    """Start Whisper as the cascade's listener, on the CPU in float32. `speaks` adds its speaker."""
    parts = {"listener": {"model": whisper}, "thinker": {"model": LEFT_OUT}}
    parts |= {} if speaks else {"speaker": {"model": LEFT_OUT}}
    return Engine("cascade", *translate({"device": "cpu", "stage_overrides": parts}))


def hear(listener: Engine, clip: Clip) -> str:
    """A clip's transcript. Empty for silence, and for noise in which Whisper finds no words or no end."""
    sampling = listener.default_sampling_params_list
    request = Request(sampling=sampling, audio=[clip], transcription=Transcription(language="en"))

    async def words() -> list[str]:
        with listener.call() as call:
            await call.start(request)
            return [chunk.text async for _, chunk in call if isinstance(chunk, Text)]

    try:
        return "".join(asyncio.run(words())).strip()
    except InvalidRequestError:
        return ""

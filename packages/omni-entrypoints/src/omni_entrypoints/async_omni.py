"""`AsyncOmni`: the Python API for asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import Any, Self, Unpack

from omni_core import InvalidRequestError
from omni_entrypoints.api import generate as generation
from omni_entrypoints.api.base import start_engine
from omni_entrypoints.api.control import Control
from omni_entrypoints.api.prompts import Prompt, Sampling, stage_sampling
from omni_entrypoints.api.tokenization import Tokenization
from omni_entrypoints.api.transcribe import Audio, Keywords, to_options
from omni_entrypoints.config.options import DEFAULT_MODEL
from omni_entrypoints.engine.loras import LoRARequest
from omni_entrypoints.inputs.validate import typed
from omni_entrypoints.outputs import OmniRequestOutput
from omni_entrypoints.transcription.output import TranscriptionOutput
from omni_entrypoints.transcription.transcriber import Transcriber

__all__ = ["AsyncOmni"]


class AsyncOmni(Control):
    """A running model. The constructor blocks until every stage is ready."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **keywords: Any) -> None:
        super().__init__(start_engine(model, keywords))

    def generate(
        self,
        prompt: Prompt,
        sampling_params: Sampling | str = None,
        request_id: str | Sampling = "",
        *,
        sampling_params_list: Sampling = None,
        output_modalities: Sequence[str] | None = None,
        priority: int = 0,
        prompt_text: str | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        trace_headers: object = None,
        arrival_time: float | None = None,
        session_id: str | None = None,
        lora_request: LoRARequest | str | None = None,
        lora_scale: float | None = None,
        data_parallel_rank: None = None,
    ) -> AsyncGenerator[OmniRequestOutput, None]:
        """Stream one request's outputs. Leaving the generator aborts the request.

        The second and third arguments may come in either order. `trace_headers`, `arrival_time`
        and `session_id` are a caller's own labels, and change nothing.
        """
        old_order = isinstance(sampling_params, str)
        if isinstance(sampling_params, str):
            sampling_params, request_id = None if request_id == "" else request_id, sampling_params
        if isinstance(sampling_params, str) or not isinstance(request_id, str):
            raise InvalidRequestError("Give one request_id, as a string.", "request_id")
        if sampling_params is not None and sampling_params_list is not None:
            raise InvalidRequestError("Give sampling_params or sampling_params_list, not both.")
        if data_parallel_rank is not None:
            raise InvalidRequestError(
                "data_parallel_rank is not supported: leave it out.", "data_parallel_rank"
            )
        label, priority = typed(request_id, str, "request_id"), typed(priority, int, "priority") or 0
        if not -(2**31) <= priority < 2**31:
            raise InvalidRequestError("priority must be a signed 32-bit integer.", "priority")
        given = sampling_params_list if sampling_params is None else sampling_params
        sampling = stage_sampling(given, self.default_sampling_params_list)
        tokenization = typed(tokenization_kwargs or None, Tokenization, "tokenization_kwargs")
        # Without sampling parameters, vLLM-Omni's text is cumulative up to 0.18 and in deltas from 0.20 on.
        either = given is None and not old_order
        return generation.generate(
            self._engine,
            prompt,
            sampling,
            label,
            output_modalities,
            priority,
            prompt_text,
            tokenization,
            text_at_end=either,
            lora_request=lora_request,
            lora_scale=typed(lora_scale, float, "lora_scale"),
        )

    async def transcribe(self, audio: Audio, **keywords: Unpack[Keywords]) -> TranscriptionOutput:
        """Write down the speech in a recording of any length. Cancelling the call aborts it."""
        return await Transcriber(self._engine, to_options(keywords)).run(audio, "audio")

    async def abort(self, request_id: str | Iterable[str], timeout: float | None = None) -> None:
        """End requests in every stage. It never waits, so any `timeout` is met."""
        self._abort(request_id)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    async def check_health(self) -> None:
        """Raises `EngineDeadError` if the engine is closed or has died."""
        self._engine.require_running()

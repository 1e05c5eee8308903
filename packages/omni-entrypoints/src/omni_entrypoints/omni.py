"""`Omni`: the blocking frontend."""

import asyncio
import functools
import logging
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import closing
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, Unpack, overload

from omni_core import EngineDeadError, InvalidRequestError, OmniError, SamplingParams
from omni_core.errors import first_line
from omni_core.request import Lora
from omni_entrypoints.api import generate as generation
from omni_entrypoints.api.base import OmniBase, start_engine
from omni_entrypoints.api.control import Control, OmniACK, StageIds, Weights, as_source
from omni_entrypoints.api.prompts import Prompt, Sampling, stage_sampling
from omni_entrypoints.api.transcribe import Audio, Keywords, to_options
from omni_entrypoints.config.options import DEFAULT_MODEL
from omni_entrypoints.engine import progress
from omni_entrypoints.engine.loras import LoRARequest
from omni_entrypoints.inputs.validate import typed
from omni_entrypoints.outputs import CompletionOutput, OmniRequestOutput
from omni_entrypoints.telemetry import stats
from omni_entrypoints.transcription.batch import transcribe_all
from omni_entrypoints.transcription.output import TranscriptionOutput
from omni_entrypoints.transcription.transcriber import Transcriber

__all__ = ["Omni"]

P = ParamSpec("P")
T = TypeVar("T")
Adapters = LoRARequest | str | Sequence[LoRARequest | str | None] | None
Outputs = Generator[OmniRequestOutput, None, None]
log = logging.getLogger("omni")


def _blocking(
    call: Callable[Concatenate[Control, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Omni", P], T]:
    @functools.wraps(call)
    def run(self: "Omni", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return _result(self._submit(call(self._control, *arguments, **keywords)))

    return run


class Omni(OmniBase):
    """A running model. It takes the arguments of `AsyncOmni`. It runs an event loop on a thread of its
    own: so it works inside a running loop, and reads outputs while the caller does not."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **keywords: Any) -> None:
        super().__init__(start_engine(model, keywords))
        self._control = Control(self._engine)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_run_loop, args=[self._loop], name="omni-front", daemon=True).start()
        self._stop_loop = weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)

    @overload
    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params_list: Sampling = None,
        *,
        py_generator: Literal[False] = False,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        lora_scale: float | None = None,
    ) -> list[OmniRequestOutput]: ...

    @overload
    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params_list: Sampling = None,
        *,
        py_generator: Literal[True],
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        lora_scale: float | None = None,
    ) -> Outputs: ...

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params_list: Sampling = None,
        *,
        py_generator: bool = False,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        lora_scale: float | None = None,
    ) -> list[OmniRequestOutput] | Outputs:
        """Run the prompts as one batch, and give whole outputs ordered by prompt, then stage.
        A request that fails gives one output with `error` set. `lora_request` is one adapter for all
        prompts, or a list with an adapter or None for each."""
        self._engine.orchestrator.require_awake()
        sampling = stage_sampling(sampling_params_list, self.default_sampling_params_list)
        batch = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        loras = self._loras(lora_request, typed(lora_scale, float, "lora_scale"), len(batch))
        outputs = self._run_batch([*zip(batch, loras, strict=True)], sampling, use_tqdm)
        if py_generator:
            return outputs
        with closing(outputs):
            return list(outputs)

    @overload
    def transcribe(
        self, audio: list[Audio], *, use_tqdm: bool = True, **keywords: Unpack[Keywords]
    ) -> list[TranscriptionOutput]: ...

    @overload
    def transcribe(
        self, audio: Audio, *, use_tqdm: bool = True, **keywords: Unpack[Keywords]
    ) -> TranscriptionOutput: ...

    def transcribe(
        self, audio: Audio | list[Audio], *, use_tqdm: bool = True, **keywords: Unpack[Keywords]
    ) -> TranscriptionOutput | list[TranscriptionOutput]:
        """Write down the speech in a recording of any length, or in each of a list of them.
        One of a list that fails has `error` set. A single one raises."""
        engine, options = self._engine, to_options(keywords)
        if not isinstance(audio, list):
            with progress.shares("Transcribing", 1, use_tqdm) as show:
                return self._run(Transcriber(engine, options).run(audio, "audio", functools.partial(show, 0)))
        outputs = [TranscriptionOutput() for _ in audio]
        sources = [(source, f"audio[{index}]") for index, source in enumerate(audio)]
        self._run(transcribe_all(engine, sources, options, outputs.__setitem__, use_tqdm))
        return outputs

    def abort(self, request_id: str | Iterable[str]) -> None:
        self._abort(request_id)

    def shutdown(self, timeout: float | None = None) -> None:
        super().shutdown(timeout)
        self._stop_loop()

    def check_health(self) -> None:
        self._engine.require_running()

    def update_weights(self, source: Weights, stage_ids: StageIds = None) -> list[OmniACK]:
        """Take a checkpoint's folder, named tensors, or a bucket of them from another process."""
        # Read here: a trainer's generator of tensors must run on the trainer's own thread.
        return _result(self._submit(self._control.update_weights(as_source(source), stage_ids)))

    get_tokenizer = _blocking(Control.get_tokenizer)
    reset_prefix_cache = _blocking(Control.reset_prefix_cache)
    reset_mm_cache = _blocking(Control.reset_mm_cache)
    reset_encoder_cache = _blocking(Control.reset_encoder_cache)
    start_profile = _blocking(Control.start_profile)
    stop_profile = _blocking(Control.stop_profile)
    sleep = _blocking(Control.sleep)
    wake_up = _blocking(Control.wake_up)
    is_sleeping = _blocking(Control.is_sleeping)
    pause_generation = _blocking(Control.pause_generation)
    resume_generation = _blocking(Control.resume_generation)
    is_paused = _blocking(Control.is_paused)
    start_weight_update = _blocking(Control.start_weight_update)
    finish_weight_update = _blocking(Control.finish_weight_update)
    add_lora = _blocking(Control.add_lora)
    remove_lora = _blocking(Control.remove_lora)
    list_loras = _blocking(Control.list_loras)
    pin_lora = _blocking(Control.pin_lora)
    collective_rpc = _blocking(Control.collective_rpc)

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if not self._stop_loop.alive:
            work.close()
            raise EngineDeadError("The engine was closed.")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        """Ctrl-C ends the work too."""
        future = self._submit(work)
        try:
            return _result(future)
        finally:
            if self._stop_loop.alive:
                future.cancel()

    def _loras(self, given: Adapters, scale: float | None, count: int) -> list[Lora | None]:
        """Each prompt's adapter. One that must be loaded is loaded once."""
        if not isinstance(given, list | tuple):
            return [self._run(self._engine.lora(given, scale))] * count
        if len(given) != count:
            message = f"lora_request needs one entry for each of {count} prompts; got {len(given)}."
            raise InvalidRequestError(message, "lora_request")
        distinct = {id(one): one for one in given if one is not None}
        loras = {key: self._run(self._engine.lora(one, scale)) for key, one in distinct.items()}
        return [loras.get(id(one)) for one in given]

    def _run_batch(
        self, prompts: list[tuple[Prompt, Lora | None]], sampling: list[SamplingParams], use_tqdm: bool
    ) -> Outputs:
        batch, started = uuid.uuid4(), time.monotonic()
        pending: dict[int, Future[list[OmniRequestOutput]]] = {}
        records = []
        try:
            with progress.batch(len(prompts), use_tqdm) as advance:
                for index, (prompt, lora) in enumerate(prompts):
                    pending[index] = self._submit(self._collect(prompt, lora, sampling, f"{index}_{batch}"))
                    pending[index].add_done_callback(lambda _: advance())
                for index in range(len(prompts)):
                    try:
                        outputs = _result(pending[index])
                    except EngineDeadError as error:
                        outputs = [self._failure(f"{index}_{batch}", error)]
                    del pending[index]
                    if outputs[-1].error is None:
                        records.append(outputs[-1].metrics)
                    yield from outputs
        finally:
            # Ctrl-C, or a generator that was dropped.
            if self._stop_loop.alive:
                for future in pending.values():
                    future.cancel()
        if self._engine.options.log_stats:
            stats.write(stats.summary_record(records, time.monotonic() - started))

    async def _collect(
        self, prompt: Prompt, lora: Lora | None, sampling: list[SamplingParams], request_id: str
    ) -> list[OmniRequestOutput]:
        try:
            generated = generation.generate(
                self._engine, prompt, sampling, request_id, whole=True, lora_request=lora
            )
            outputs = [output async for output in generated]
        except OmniError as error:
            return [self._failure(request_id, error)]
        except Exception as error:  # Whatever it is, the other prompts' outputs must not be lost to it.
            log.exception("Request %s met an internal error.", request_id)
            return [self._failure(request_id, OmniError(f"Internal error: {first_line(error)}"))]
        for output in outputs:
            output.metrics, output.stage_durations = outputs[-1].metrics, outputs[-1].stage_durations
        return sorted(outputs, key=lambda output: output.stage_id)

    def _failure(self, request_id: str, error: OmniError) -> OmniRequestOutput:
        log.warning("Request %s failed: %s", request_id, error)
        last = self.stage_configs[-1]
        return OmniRequestOutput(
            request_id=request_id,
            stage_id=last.stage_id,
            final_output_type=last.final_output_type or "text",
            outputs=[CompletionOutput(finish_reason="error")],
            finished=True,
            error=str(error),
            error_status_code=error.status_code,
            error_type=error.error_type,
        )


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    # The runner cancels what is left when the loop stops, which wakes every caller.
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()


def _result(future: Future[T]) -> T:
    try:
        return future.result()
    except CancelledError:
        raise EngineDeadError("The engine was closed.") from None

"""`AsyncOmni`: the one client of the orchestrator. `Omni`, the server and the command build on it."""

import asyncio
import os
import secrets
import sys
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any, Self

from omni_core import (
    ConfigError,
    Deployment,
    InvalidRequestError,
)
from omni_core.orchestrator import Orchestrator
from omni_core.request import Message, Request
from omni_entrypoints import generation, logprobs, progress, stats
from omni_entrypoints.api.log_file import logging_to
from omni_entrypoints.call import Call
from omni_entrypoints.checks import typed
from omni_entrypoints.dialects.settle import fit
from omni_entrypoints.lifecycle import Lifecycle
from omni_entrypoints.media.loader import Loader
from omni_entrypoints.observer import Observer
from omni_entrypoints.options import DEFAULT_MODEL, FrontOptions, translate
from omni_entrypoints.outputs import OmniRequestOutput
from omni_entrypoints.prompts import Prompt, Sampling, stage_sampling
from omni_entrypoints.tokenization import Tokenization
from omni_entrypoints.voices import Voices

__all__ = ["AsyncOmni"]


class AsyncOmni(Lifecycle):
    """A running model. The constructor blocks until every stage is ready."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **keywords: Any) -> None:
        # Outputs hold tensors, and the first of them should not wait seconds for the import.
        self._start(model, *translate(keywords), meanwhile=partial(import_module, "torch"))

    @classmethod
    def _translated(cls, model: str, deployment: Deployment, options: FrontOptions) -> Self:
        """For a front that must look at the settings before the engine starts."""
        engine = cls.__new__(cls)
        engine._start(model, deployment, options)
        return engine

    def _start(
        self,
        model: str | os.PathLike[str],
        deployment: Deployment,
        options: FrontOptions,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> None:
        self._options = options
        self._media = Loader(deployment)
        self._tokenizer: Any = None
        self._spell: logprobs.Spell | None = None
        self._commands = ThreadPoolExecutor(1, "omni-lifecycle")
        if self._options.log_stats:
            stats.enable()
        name = os.fspath(model)
        with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
            if options.log_file:
                stack.enter_context(logging_to(options.log_file))
            begin = cache(partial(pool.submit, meanwhile))

            def report(line: str) -> None:
                begin()  # By now this thread has made its own imports, and only waits for the workers.
                show(line)

            with progress.downloads(), progress.activity() as show:
                self._orchestrator = Orchestrator(name, deployment, report, partial(fit, name, options))
            try:
                begin().result()
                self._open(deployment, options)
            except BaseException:
                self._orchestrator.close()
                raise
            self._cleanup = stack.pop_all()

    def _open(self, deployment: Deployment, options: FrontOptions) -> None:
        made = [spec.output for spec in self._pipeline.numbered if spec.output]
        given = deployment.output_modalities
        self._default_modalities = wanted = None if given is None else list(given)
        if wanted is not None and not (wanted and set(wanted) <= set(made)):
            raise ConfigError(f"output_modalities must be among {made}; got {wanted}.", "output_modalities")
        if options.chat_template is not None:
            self._check_chat("chat_template", options.chat_template)
        elif deployment.default_chat_template_kwargs:
            self._check_chat("default_chat_template_kwargs")
        self._voices = Voices(self._orchestrator, options.custom_voice_dir)
        self._observer = Observer(self._orchestrator, options)

    def _check_chat(self, option: str, template: str | None = None) -> None:
        """Fail the start if `option` is of no use, or breaks every chat. `template` replaces the model's."""
        writes = self._pipeline.numbered[0].output == "text"
        tokenizer: Any = self._orchestrator.processor.tokenizer if writes else None
        if tokenizer is None:
            raise ConfigError(f"This model does not chat. Leave {option} out.", option)
        if template is not None:
            tokenizer.chat_template = template
        sampling, messages = self.default_sampling_params_list, [Message("user", "Hello.")]
        try:
            self._orchestrator.plan(Request(sampling=sampling, messages=messages, modalities=["text"]))
        except InvalidRequestError as error:
            raise ConfigError(f"{option} fails on a plain greeting. {error}", option) from None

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
        lora_request: None = None,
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
        for name, value in (("lora_request", lora_request), ("data_parallel_rank", data_parallel_rank)):
            if value is not None:
                raise InvalidRequestError(f"{name} is not supported: leave it out.", name)
        label, priority = typed(request_id, str, "request_id"), typed(priority, int, "priority") or 0
        if not -(2**31) <= priority < 2**31:
            raise InvalidRequestError("priority must be a signed 32-bit integer.", "priority")
        given = sampling_params_list if sampling_params is None else sampling_params
        sampling = stage_sampling(given, self.default_sampling_params_list)
        tokenization = typed(tokenization_kwargs or None, Tokenization, "tokenization_kwargs")
        # Without sampling parameters, vLLM-Omni's text is cumulative up to 0.18 and in deltas from 0.20 on.
        either = given is None and not old_order
        return self._generate(
            prompt,
            sampling,
            label,
            output_modalities,
            priority,
            prompt_text,
            tokenization,
            text_at_end=either,
        )

    async def abort(self, request_id: str | Iterable[str], timeout: float | None = None) -> None:
        """End requests in every stage. It never waits, so any `timeout` is met."""
        self._abort(request_id)

    def shutdown(self, timeout: float | None = None) -> None:
        self._orchestrator.close(5.0 if timeout is None else timeout)
        self._observer.close()
        self._cleanup.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    async def check_health(self) -> None:
        """Raises `EngineDeadError` if the engine is closed or has died."""
        self._require_running()

    async def get_tokenizer(self) -> Any:
        if self._tokenizer is None:  # The first call may import Transformers.
            self._tokenizer = await asyncio.to_thread(lambda: self._orchestrator.processor.tokenizer)
        return self._tokenizer

    async def reset_prefix_cache(self) -> bool:
        """Empty every cache of every stage."""
        self._media.clear()
        await asyncio.to_thread(self._orchestrator.reset_caches)
        return True

    async def reset_mm_cache(self) -> None:
        await self.reset_prefix_cache()

    async def reset_encoder_cache(self) -> None:
        await self.reset_prefix_cache()

    async def start_profile(self, profile_prefix: str | None = None, stages: list[int] | None = None) -> None:
        """Start the torch profiler in the stages' workers. The traces' paths begin with `profile_prefix`."""
        folder = os.path.expanduser(os.environ.get("VLLM_TORCH_PROFILER_DIR", ""))
        if folder and not profile_prefix:
            os.makedirs(folder, exist_ok=True)
        prefix = profile_prefix or os.path.join(folder, f"omni-{time.time():.0f}")
        await self._in_turn(self._orchestrator.start_profile, prefix, self._stages(stages) or ())

    async def stop_profile(self, stages: list[int] | None = None) -> list[str]:
        """The paths of the traces."""
        return await self._in_turn(self._orchestrator.stop_profile, self._stages(stages) or ())

    # The rest is for this package's other fronts too, and is no part of the API.

    @contextmanager
    def _call(self, request_id: str = "", priority: int = 0) -> Iterator[Call]:
        """A request that can be aborted by its id, and that ends with the block."""
        request_id = request_id or secrets.token_hex(16)
        with self._orchestrator.open(request_id, priority) as request:
            observer, whole_audio = self._observer.watch(request_id), not self._options.async_chunk
            call = Call(request_id, request, self._orchestrator, self._voices, observer, whole_audio)
            try:
                yield call
            finally:
                call.close(sys.exception())

    @property
    def _calls_tools(self) -> bool:
        return self._orchestrator.processor.calls_tools

    async def _speller(self) -> logprobs.Spell:
        self._spell = self._spell or logprobs.speller(await self.get_tokenizer())
        return self._spell

    def _abort(self, request_id: str | Iterable[str]) -> None:
        for one in [request_id] if isinstance(request_id, str) else request_id:
            self._orchestrator.abort(one)

    _generate = generation.generate

"""`Engine`: a running model, as `Omni`, `AsyncOmni`, the server and the command all use it."""

import asyncio
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, Self, TypeVar

from omni_core import ConfigError, Deployment, EngineDeadError, InvalidRequestError, SamplingParams
from omni_core.ipc.rpc import RpcPeer
from omni_core.orchestrator import Orchestrator
from omni_core.request import Lora, Message, Modality, Request
from omni_entrypoints.config.options import FrontendOptions
from omni_entrypoints.config.resolve import fit
from omni_entrypoints.engine import loras, progress
from omni_entrypoints.engine.aligner import WordAligner
from omni_entrypoints.engine.call import Call
from omni_entrypoints.engine.spelling import Speller
from omni_entrypoints.inputs.media.loader import Loader, import_decoders
from omni_entrypoints.telemetry import stats
from omni_entrypoints.telemetry.observer import Observer
from omni_entrypoints.telemetry.stats import logging_to
from omni_entrypoints.voices import Voices
from omni_models.processing import voice_activity

T = TypeVar("T")


class Engine:
    """The constructor blocks until every stage is ready. It runs `meanwhile` while the workers load."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        deployment: Deployment,
        options: FrontendOptions,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> None:
        self.options = options
        self._tokenizer: Any = None
        self._spellers: dict[bool, Speller] = {}
        self._commands = ThreadPoolExecutor(1, "omni-lifecycle")
        if options.log_stats:
            stats.enable()
        name = os.fspath(model)
        with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
            if options.log_file:
                stack.enter_context(logging_to(options.log_file))
            begin = cache(lambda: [pool.submit(work) for work in (import_decoders, meanwhile)])

            def report(line: str) -> None:
                begin()  # By now this thread has made its own imports, and only waits for the workers.
                show(line)

            with progress.downloads(), progress.activity() as show:
                self.orchestrator = Orchestrator(name, deployment, report, partial(fit, name, options))
            stack.enter_context(self.orchestrator)
            for work in begin():
                work.result()
            self.pipeline = self.orchestrator.pipeline
            if self.pipeline.has_recogniser:
                voice_activity.load_model()  # Not at the first request of each frontend.
            self.media = Loader(deployment, max(self.orchestrator.max_model_len.values()))
            self.default_modalities = self._checked_modalities(deployment)
            if options.chat_template is not None:
                self._check_chat("chat_template", options.chat_template)
            elif deployment.default_chat_template_kwargs:
                self._check_chat("default_chat_template_kwargs")
            self._load_modules()
            self.voices = Voices(self.orchestrator, options.custom_voice_dir)
            self.aligner = WordAligner(self.orchestrator) if self.pipeline.aligner else None
            self.observer = Observer(self.orchestrator, options)
            stack.callback(self.observer.close)
            self._cleanup = stack.pop_all()

    @contextmanager
    def call(self, request_id: str = "", priority: int = 0) -> Iterator[Call]:
        """A request that can be aborted by its id, and that ends with the block."""
        request_id = request_id or secrets.token_hex(16)
        with self.orchestrator.open(request_id, priority) as request:
            observer = self.observer.watch(request_id)
            call = Call(request_id, request, self.orchestrator, self.voices, observer, self.options)
            try:
                yield call
            finally:
                call.close(sys.exception())

    @contextmanager
    def host_frontend(self, peer: RpcPeer) -> Iterator[None]:
        """Run and record the requests of a fork that has called `become_frontend`."""
        self.observer.host_frontend(peer)
        with self.orchestrator.host_frontend(peer):
            yield

    def become_frontend(self, peer: RpcPeer, count: int) -> None:
        """Make this fork one of `count` frontends of its parent's engine. Commands remain the parent's."""
        self.orchestrator.become_frontend(peer)
        self.observer.become_frontend(peer)
        self.media.share_cache(count)

    async def run_command(self, command: Callable[..., T], *arguments: Any) -> T:
        """Run a blocking lifecycle command after those before it. On the event loop's own threads, the ones
        that wait would hold up requests."""
        return await asyncio.wrap_future(self._commands.submit(command, *arguments))

    async def reset_caches(self) -> None:
        self.media.clear()
        await asyncio.to_thread(self.orchestrator.reset_caches)

    async def get_tokenizer(self) -> Any:
        if self._tokenizer is None:  # The first call may import Transformers.
            self._tokenizer = await asyncio.to_thread(lambda: self.orchestrator.processor.tokenizer)
        return self._tokenizer

    async def lora(self, request: object, scale: float | None = None) -> Lora | None:
        """The adapter that a script names, by a `LoRARequest` or a loaded one's name. It may have to load
        it, so call it before `call`: a sleep that waits for that request would hold the loading up."""
        if isinstance(request, Lora):
            return request
        if request is None or isinstance(request, str):
            return Lora(request or "", scale) if request is not None or scale is not None else None
        wanted = loras.LoRARequest.of(request)
        info = loras.loaded(self.orchestrator, wanted)
        info = info or await self.run_command(loras.load, self.orchestrator, wanted)
        return Lora(info.name, wanted.scale if scale is None else scale)

    async def speller(self, as_ids: bool = False) -> Speller:
        if as_ids not in self._spellers:
            self._spellers[as_ids] = Speller(await self.get_tokenizer(), as_ids)
        return self._spellers[as_ids]

    @property
    def default_sampling_params_list(self) -> list[SamplingParams]:
        """Copies, one for each numbered stage."""
        return [spec.sampling.clone() for spec in self.pipeline.numbered]

    @property
    def calls_tools(self) -> bool:
        return self.orchestrator.processor.calls_tools

    @property
    def is_running(self) -> bool:
        return self.orchestrator.is_running

    @property
    def weight_version(self) -> int | str:
        return self.orchestrator.status().version

    def require_running(self) -> None:
        if not self.is_running:
            raise EngineDeadError(str(self.orchestrator.error or "The engine was closed."))

    def close(self, timeout: float = 5.0) -> None:
        """End the workers, by force after `timeout` seconds. Requests in flight fail."""
        self.orchestrator.close(timeout)
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _load_modules(self) -> None:
        for module in self.options.lora_modules:
            try:
                self.orchestrator.adapters.add(
                    module.name, module.path, scale=module.scale, stage=module.stage
                )
            except InvalidRequestError as error:
                message = f"Cannot load {module.name!r:.80} of lora_modules. {error}"
                raise ConfigError(message, "lora_modules") from None

    def _checked_modalities(self, deployment: Deployment) -> list[Modality] | None:
        made = [spec.output for spec in self.pipeline.numbered if spec.output]
        wanted = None if deployment.output_modalities is None else list(deployment.output_modalities)
        if wanted is not None and not (wanted and set(wanted) <= set(made)):
            raise ConfigError(f"output_modalities must be among {made}; got {wanted}.", "output_modalities")
        return wanted

    def _check_chat(self, option: str, template: str | None = None) -> None:
        """Fail the start if `option` is of no use, or breaks every chat. `template` replaces the model's."""
        writes = self.pipeline.numbered[0].output == "text"
        tokenizer: Any = self.orchestrator.processor.tokenizer if writes else None
        if tokenizer is None:
            raise ConfigError(f"This model does not chat. Leave {option} out.", option)
        if template is not None:
            tokenizer.chat_template = template
        sampling, messages = self.default_sampling_params_list, [Message("user", "Hello.")]
        try:
            self.orchestrator.plan(Request(sampling=sampling, messages=messages, modalities=["text"]))
        except InvalidRequestError as error:
            raise ConfigError(f"{option} fails on a plain greeting. {error}", option) from None

"""Makes a stage of vLLM's `AsyncLLM`. Requests are the same handlers that the native runner takes.

vLLM steps in processes of its own and cannot hold one request back. So its tokens wait in a backlog, which
`max_tokens` and the context bound, and `launch` passes on as many as the request has credit for.
"""

import asyncio
import os
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine.async_llm import AsyncLLM

from omni_core.device.budget import MemoryBudget, MemoryDemand
from omni_core.errors import InvalidRequestError, StageError
from omni_core.outputs import FinishReason, Logprobs, PromptLogprobs
from omni_core.runners.autoregressive.handler import RequestHandler
from omni_core.runners.autoregressive.model import ModelSpec
from omni_core.runners.autoregressive.sequence import Sequence
from omni_core.stage import Job, StageContext, Usage
from omni_core.weights import Checkpoint
from omni_models.layers.config import TIED_HEAD
from omni_models.vllm_shim import Thinker
from omni_models.vllm_shim.prompt import engine_input
from omni_models.vllm_shim.settings import (
    check_ranks,
    engine_arguments,
    memory_demand,
    ranks_on_device,
    sampling_parameters,
)
from omni_models.vllm_shim.states import StateFile
from omni_models.vllm_shim.weight_manager import VllmWeightManager

LOOP_TURNS = 4
"""Turns of the event loop that take an output from vLLM's socket to its request."""


@dataclass
class _Request:
    sequence: Sequence
    backlog: deque[tuple[int, Logprobs | None]] = field(default_factory=deque)
    task: asyncio.Task[None] | None = None
    states: StateFile | None = None

    @property
    def due(self) -> bool:
        if self.task is None:
            return bool(self.sequence.prompt_rows)
        return bool(self.backlog) and self.sequence.job.credit > 0


class VllmRunner:
    def __init__(
        self, context: StageContext, thinker: Thinker, handler: Callable[[Job], RequestHandler]
    ) -> None:
        self._context, self._thinker, self._handler = context, thinker, handler
        self._requests: dict[int, _Request] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._steps = self._cache_hits = 0
        self._stalled_for = self._last_checked = 0.0
        self._is_paused = False
        # It runs only inside this stage's methods, so nothing here needs a lock.
        self._loop = asyncio.new_event_loop()

    def load(self) -> MemoryDemand:
        self._arguments = engine_arguments(self._context, self._thinker)
        model = self._arguments.create_model_config()
        check_ranks(self._context, model)
        self._shape = ModelSpec(
            layers=model.get_total_num_hidden_layers(),
            heads=model.hf_text_config.num_attention_heads,
            kv_heads=model.get_total_num_kv_heads(),
            head_dim=model.get_head_size(),
            hidden=model.get_hidden_size(),
            vocab=model.get_vocab_size(),
            id_limits=(model.get_vocab_size(),),
            embedding_width=self._thinker.media_width,
            gives_top_logprobs=True,
            max_positions=model.max_model_len,
            seconds_per_step=self._thinker.seconds_per_token,
        )
        default = self._thinker.default_max_model_len or self._shape.default_max_model_len
        length = self._arguments.max_model_len or min(model.max_model_len, default)
        self._demand = memory_demand(
            self._context, self._thinker, model, length, self._arguments.max_num_seqs
        )
        self.weight_manager = VllmWeightManager(
            self._context, _checkpoint(self._thinker, model), self._in_workers
        )
        return self._demand

    def start(self, budget: MemoryBudget) -> None:
        demand, device = self._demand, self._context.device
        self._max_model_len = budget.max_model_len
        cache = (budget.blocks * demand.block_bytes + demand.slots) // ranks_on_device(self._context)
        arguments = replace(self._arguments, max_model_len=budget.max_model_len, kv_cache_memory_bytes=cache)
        if device.is_gpu:
            # With the cache's size given, this is only the share that vLLM checks to be free.
            total = torch.accelerator.get_memory_info(device.torch)[1]
            arguments.gpu_memory_utilization = min((demand.weights + cache) / total, 1.0)
        self._engine = self._loop.run_until_complete(_start(arguments))
        if not device.is_gpu:
            self._in_workers("omni_mend_sampling")

    def add(self, job: Job) -> None:
        sequence = Sequence(self._handler(job), self._shape, self._max_model_len, 0)
        sequence.pull()
        self._requests[job.id] = _Request(sequence)

    def feed(self, request: int, payload: Any) -> None:
        sequence = self._requests[request].sequence
        sequence.handler.receive(payload)
        sequence.pull()

    def end(self, request: int, reason: FinishReason) -> None:
        if self._requests[request].sequence.close(reason):
            self.abort(request)

    def abort(self, request: int) -> None:
        if held := self._requests.pop(request, None):
            if held.task:
                held.task.cancel()  # `generate` then aborts it in vLLM.
            if held.states:
                held.states.close()

    def deadline(self) -> float | None:
        return min((held.sequence.job.deadline for held in self._requests.values() if held.due), default=None)

    def launch(self) -> int:
        self._steps += 1
        for held in [held for held in self._requests.values() if held.due]:
            if held.task is None:
                held.task = self._loop.create_task(self._generate(held))
                self._tasks.add(held.task)
                held.task.add_done_callback(self._tasks.discard)
                continue
            try:
                while held.due and self._emit(held, *held.backlog.popleft()):
                    pass
            except Exception as error:
                self._fail(held, error)
        return len(self._requests)

    def collect(self) -> bool:
        self._turn()
        if self._engine.errored:
            raise RuntimeError("vLLM's engine has died. Its log is on standard error.")
        # A longer gap means that this process was stopped or busy, which is not vLLM's fault.
        before, self._last_checked = self._last_checked, time.monotonic()
        is_working = bool(self._tasks) and not self._is_paused
        self._stalled_for = self._stalled_for + min(self._last_checked - before, 1) if is_working else 0
        if self._stalled_for > (limit := self._context.step_timeout):
            raise TimeoutError(f"vLLM made no progress for step_timeout={limit:g} s.")
        return is_working

    def pause(self) -> None:
        self._wait(self._engine.pause_generation(mode="keep", clear_cache=False))
        self._is_paused = True

    def resume(self) -> None:
        self._wait(self._engine.resume_generation())
        self._is_paused = False

    def reset_cache(self) -> None:
        # This form of it also preempts the running requests.
        self._wait(self._engine.pause_generation(mode="keep", clear_cache=True))
        if not self._is_paused:
            self.resume()

    def usage(self) -> Usage:
        return Usage(len(self._requests), len(self._tasks), steps=self._steps, cache_hits=self._cache_hits)

    def close(self) -> None:
        """Stop vLLM, for a stage that is driven directly. In a worker, its processes end with the worker."""
        self._engine.shutdown()
        self._turn()

    def _wait(self, call: Awaitable[Any]) -> Any:
        return self._loop.run_until_complete(asyncio.wait_for(call, self._context.step_timeout))

    def _in_workers(self, method: str, *arguments: Any) -> list[Any]:
        return self._wait(self._engine.collective_rpc(method, args=arguments))

    def _turn(self) -> None:
        for _ in range(LOOP_TURNS):
            self._loop.call_soon(self._loop.stop)
            self._loop.run_forever()

    async def _generate(self, held: _Request) -> None:
        sequence, job = held.sequence, held.sequence.job
        try:
            if self._thinker.state_layer is not None:
                path = Path(self._context.scratch, f"states-{os.getpid()}-{job.id}")
                held.states = StateFile.for_sequence(sequence, path, self._shape.hidden)
            sampling = sampling_parameters(sequence, self._thinker, held.states.order if held.states else {})
            first = True
            async for output in self._engine.generate(
                engine_input(sequence, self._shape.embedding_width),
                sampling,
                str(job.id),
                priority=job.priority,
            ):
                self._stalled_for = 0
                self._cache_hits += (output.num_cached_tokens or 0) * first
                if first and (known := sequence.handler.prompt_logprobs):
                    _fill(known, output.prompt_logprobs[1:])
                first, (new,) = False, output.outputs
                for index, token in enumerate(new.token_ids):
                    count = job.sampling.logprobs
                    logprobs = None if count is None else _logprobs(new.logprobs[index], token, count)
                    held.backlog.append((token, logprobs))
            tokens = sequence.sampled + len(held.backlog)
            if new.finish_reason != "stop" and tokens < sequence.limit:
                raise StageError(f"vLLM ended it after {tokens} tokens, as {new.finish_reason!r}")
        except VLLMValidationError as error:
            self._fail(held, InvalidRequestError(f"vLLM refuses the request: {error}", error.parameter))
        except Exception as error:
            if not self._engine.errored:  # Otherwise the worker ends, and says why.
                self._fail(held, error)

    def _emit(self, held: _Request, token: int, logprobs: Logprobs | None) -> bool:
        """Pass a token to the request's handler, and return whether the request goes on."""
        sequence = held.sequence
        if held.states and len(states := held.states.take(sequence.length)):
            sequence.handler.states(states)
        if finished := sequence.accept(np.array([token]), logprobs):
            self.abort(sequence.job.id)
        return not finished

    def _fail(self, held: _Request, error: Exception) -> None:
        self.abort(held.sequence.job.id)
        held.sequence.job.fail(error)


async def _start(arguments: Any) -> AsyncLLM:
    """Start vLLM within the loop, so that it reads its socket at once and its death is seen while idle."""
    return AsyncLLM.from_engine_args(arguments)


def _checkpoint(thinker: Thinker, model: Any) -> Checkpoint:
    if thinker.checkpoint:
        return thinker.checkpoint
    tied = TIED_HEAD if getattr(model.hf_config, "tie_word_embeddings", False) else {}
    return Checkpoint(thinker.folder, unused=tuple(tied), tied=tied)


def _fill(known: PromptLogprobs, steps: list[dict[int, Any]]) -> None:
    for row, (token, entries) in enumerate(zip(known.token_ids[1:].tolist(), steps, strict=True)):
        own = _logprobs(entries, token, known.top_ids.shape[1])
        known.chosen[row], known.ranks[row] = own.chosen, entries[token].rank
        known.top_ids[row], known.top_logprobs[row] = (
            [id_ for id_, _ in own.top],
            [value for _, value in own.top],
        )


def _logprobs(entries: dict[int, Any], token: int, count: int) -> Logprobs:
    """vLLM lists the chosen token with the likeliest ones, whatever its rank."""
    ranked = sorted(entries.items(), key=lambda entry: entry[1].rank)[:count]
    return Logprobs(entries[token].logprob, [(id_, entry.logprob) for id_, entry in ranked])

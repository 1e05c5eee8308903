"""Sleep, pause, weight updates, caches and profiles, with the arguments of old and new vLLM-Omni."""

import asyncio
import os
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from omni_core import InvalidRequestError, WeightBucket
from omni_core.arrays import unpack_arrays
from omni_core.ipc.messages import Outcome
from omni_core.orchestrator.lifecycle import Lifecycle, Mode, Stages, WakeTag
from omni_core.orchestrator.updates import Tensors
from omni_entrypoints.api.base import OmniBase
from omni_entrypoints.engine import loras
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.inputs.validate import typed

if TYPE_CHECKING:
    import torch

__all__ = ["OmniACK"]

StageIds = Sequence[int] | None
NamedTensors = Mapping[str, "torch.Tensor"] | Iterable[tuple[str, "torch.Tensor"]]
Weights = str | os.PathLike[str] | WeightBucket | NamedTensors
RPC_METHODS = {"sleep": "sleep", "wake_up": "wake_up", "reload_weights": "_reload_weights"}


@dataclass
class OmniACK:
    """The result of a command on one replica of a stage. Stage 0's covers its encoders too."""

    task_id: str
    status: Literal["SUCCESS", "ERROR"]
    stage_id: int
    rank: int = 0
    """The replica's number."""
    freed_bytes: int = 0
    metadata: dict[str, Any] = field(default_factory=dict)
    error_msg: str | None = None


class Control(OmniBase):
    """The calls that control an engine. `AsyncOmni` has them; `Omni` and the server wrap them.

    Cancelling a call does not stop it once it has begun.
    """

    async def get_tokenizer(self) -> Any:
        return await self._engine.get_tokenizer()

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Empty every cache of every stage. Running requests never stand in its way, and no connector holds a
        cache, so vLLM's two options change nothing."""
        await self._engine.reset_caches()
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
        await self._engine.run_command(
            self._engine.orchestrator.start_profile, prefix, self._stages(stages) or ()
        )

    async def stop_profile(self, stages: list[int] | None = None) -> list[str]:
        """Stop the profiler, and return the paths of the traces."""
        return await self._engine.run_command(
            self._engine.orchestrator.stop_profile, self._stages(stages) or ()
        )

    async def sleep(
        self, *first: Any, level: int | None = None, stage_ids: StageIds = None, mode: str | None = None
    ) -> list[OmniACK]:
        """Release memory: `sleep(level=1, mode="abort")` or `sleep(stage_ids, level, mode)`."""
        has_level = bool(first) and isinstance(unpack_arrays(first[0]), int)
        order = ["level", "mode"] if has_level else ["stage_ids", "level", "mode"]
        given = _bind(first, order, level=level, stage_ids=stage_ids, mode=mode)
        depth = typed(1 if given["level"] is None else given["level"], Literal[0, 1, 2], "level")
        how, stages = typed(given["mode"] or "abort", Mode, "mode"), self._stages(given["stage_ids"])
        return to_acks(
            self._engine, await self._engine.run_command(self._lifecycle.sleep, depth, how, stages), stages
        )

    async def wake_up(
        self, *first: Any, tags: Sequence[str] | None = None, stage_ids: StageIds = None
    ) -> list[OmniACK]:
        """Restore memory: `wake_up(tags)` or `wake_up(stage_ids, tags)`. Gives `[]` if awake."""
        leading = typed(first[0], str | list[int | str], "tags or stage_ids") if first else None
        order = ["tags"] if leading and isinstance(leading[0], str) else ["stage_ids", "tags"]
        given = _bind(first, order, tags=tags, stage_ids=stage_ids)
        named = [given["tags"]] if isinstance(given["tags"], str) else given["tags"]
        checked, stages = typed(named, list[WakeTag], "tags"), self._stages(given["stage_ids"])
        outcomes = await self._engine.run_command(self._lifecycle.wake, checked, stages)
        return [] if outcomes is None else to_acks(self._engine, outcomes, stages)

    async def is_sleeping(self) -> bool:
        return self._lifecycle.is_sleeping

    async def pause_generation(
        self,
        *,
        mode: str = "abort",
        wait_for_inflight_requests: bool = False,
        clear_cache: bool = True,
        stage_ids: StageIds = None,
    ) -> None:
        """New requests wait until `resume_generation`. Those in flight are aborted, waited for or kept."""
        how: Mode = typed(mode or "abort", Mode, "mode")
        if wait_for_inflight_requests and how == "keep":
            raise InvalidRequestError("Give mode='keep' or wait_for_inflight_requests, not both.", "mode")
        how = "wait" if wait_for_inflight_requests else how
        await self._engine.run_command(self._lifecycle.pause, how, clear_cache, self._stages(stage_ids))

    async def resume_generation(self, stage_ids: StageIds = None) -> None:
        await self._engine.run_command(self._lifecycle.resume, self._stages(stage_ids))

    async def is_paused(self) -> bool:
        return self._lifecycle.is_paused

    async def start_weight_update(self, is_checkpoint_format: bool = True) -> None:
        """Open an update of many `update_weights` calls, or begin an interrupted one again."""
        if not is_checkpoint_format:
            raise InvalidRequestError(
                "Weights are taken by their checkpoint's or Transformers' names and shapes, not in a "
                "kernel's layout. Leave is_checkpoint_format out.",
                "is_checkpoint_format",
            )
        await self._engine.run_command(self._lifecycle.start_update)

    async def update_weights(self, source: Weights, stage_ids: StageIds = None) -> list[OmniACK]:
        """Take a checkpoint's folder, named tensors, or a bucket of them from another process."""
        stages = self._stages(stage_ids)
        outcomes = await self._engine.run_command(self._lifecycle.update, as_source(source), stages)
        return to_acks(self._engine, outcomes, stages)

    async def finish_weight_update(self, weight_version: int | str | None = None) -> list[OmniACK]:
        version = typed(weight_version, int | str, "weight_version")
        if isinstance(version, int) and not -(2**63) <= version < 2**63:
            raise InvalidRequestError("weight_version must fit in 64 bits, or be a string.", "weight_version")
        if len(str(version)) > 256:
            raise InvalidRequestError("weight_version may have 256 characters at most.", "weight_version")
        return to_acks(self._engine, await self._engine.run_command(self._lifecycle.finish_update, version))

    async def add_lora(self, lora_request: loras.LoRARequest) -> bool:
        """Load an adapter, while requests go on. Tensors, or `load_inplace`, replace one of the same id."""
        await self._engine.lora(loras.LoRARequest.of(lora_request))
        return True

    async def remove_lora(self, adapter_id: int) -> bool:
        """Whether it was loaded. Requests in flight keep it to their end."""
        orchestrator = self._engine.orchestrator

        def remove() -> bool:
            if info := loras.with_id(orchestrator, adapter_id):
                orchestrator.adapters.remove(info.name)
            return info is not None

        return await self._engine.run_command(remove)

    async def list_loras(self) -> list[int]:
        return sorted(info.id for info in self._engine.orchestrator.loras.values())

    async def pin_lora(self, adapter_id: int) -> bool:
        """Whether it is loaded. No adapter is ever unloaded unasked, so all are pinned."""
        return loras.with_id(self._engine.orchestrator, adapter_id) is not None

    async def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        stage_ids: StageIds = None,
    ) -> list[OmniACK]:
        """`sleep`, `wake_up` or `reload_weights(weights_path)`, by name."""
        if not isinstance(method, str) or method not in RPC_METHODS:
            raise InvalidRequestError(f"method must be one of {', '.join(RPC_METHODS)}.", "method")
        chosen = {} if stage_ids is None else {"stage_ids": stage_ids}
        async with asyncio.timeout(timeout):
            return await getattr(self, RPC_METHODS[method])(*args, **(kwargs or {}), **chosen)

    async def _reload_weights(
        self, weights_path: str | os.PathLike[str] | None = None, stage_ids: StageIds = None
    ) -> list[OmniACK]:
        """Reload weights. The default path is the folder that was last given, or the model's own."""
        folder = self._lifecycle.weights.folder or self._engine.orchestrator.files.get("model", "")
        return await self.update_weights(weights_path or folder, stage_ids)

    @property
    def _lifecycle(self) -> Lifecycle:
        return self._engine.orchestrator.lifecycle

    def _stages(self, stage_ids: StageIds) -> Stages:
        if (numbers := typed(stage_ids, list[int], "stage_ids")) is None:
            return None
        pipeline = self._engine.pipeline
        if not numbers or not 0 <= min(numbers) <= max(numbers) < len(pipeline.numbered):
            raise InvalidRequestError(
                f"stage_ids must name stages from 0 to {len(pipeline.numbered) - 1}, or be left out for all.",
                "stage_ids",
            )
        return frozenset(name for number in numbers for name in pipeline.members(number))


def to_acks(engine: Engine, outcomes: list[Outcome], stages: Stages = None) -> list[OmniACK]:
    pipeline, task, acks = engine.pipeline, uuid.uuid4().hex, []
    for number, spec in enumerate(pipeline.numbered):
        replicas = engine.orchestrator.options[spec.name].num_replicas
        for rank in range(replicas):
            members = pipeline.members(number)
            own = [one for one in outcomes if one.stage in members and one.replica % replicas == rank]
            error = next((one.error for one in own if one.error), None)
            if stages is None or spec.name in stages or error:
                ack = OmniACK(task, "ERROR" if error else "SUCCESS", number, rank, error_msg=error)
                ack.freed_bytes = sum(one.freed_bytes for one in own)
                if lost := sum(len(one.lost) for one in own):
                    ack.metadata["missing_tensors"] = lost
                acks.append(ack)
    return acks


def _bind(values: Sequence[Any], order: list[str], **named: Any) -> dict[str, Any]:
    """Put positional arguments under their names."""
    if len(values) > len(order) or any(named[name] is not None for name in order[: len(values)]):
        raise TypeError(f"Give each of {', '.join(order)} once at most.")
    return named | dict(zip(order, values, strict=False))


def as_source(source: object) -> str | WeightBucket | Tensors:
    if isinstance(source, WeightBucket):
        return source
    if isinstance(source, str | os.PathLike):
        if not os.path.isdir(folder := os.path.expanduser(source)):
            raise InvalidRequestError(f"{folder!r:.300} is not a folder. Give a checkpoint's.", "source")
        return os.path.abspath(folder)
    import torch

    shape = "source must be a checkpoint's folder, a WeightBucket, or torch tensors by name."
    if not isinstance(source, Iterable):
        raise InvalidRequestError(shape, "source")
    tensors = {}
    for entry in source.items() if isinstance(source, Mapping) else source:
        match entry:
            case (str(name), torch.Tensor() as tensor):
                # A sharded tensor's own memory holds only one rank's part.
                if name in tensors or tensor.is_meta or hasattr(tensor, "full_tensor"):
                    raise InvalidRequestError(
                        f"Send {name!r:.200} once, whole and with its values.", "source"
                    )
                tensors[name] = tensor.detach()
            case _:
                raise InvalidRequestError(shape, "source")
    if not tensors:
        raise InvalidRequestError("source holds no tensors.", "source")
    return tensors

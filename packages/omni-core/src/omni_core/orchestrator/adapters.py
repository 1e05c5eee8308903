"""Loading a LoRA adapter: its files are read, every stage checks them, and only then may requests name it."""

import hashlib
import itertools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from omni_core.adapters import Adapter, AdapterFit, LoraInfo
from omni_core.errors import ConfigError, InvalidRequestError, UnavailableError, first_line, shown
from omni_core.hub import fetch
from omni_core.ipc.commands import DropAdapters, LoadAdapter
from omni_core.ipc.messages import Outcome
from omni_core.orchestrator.lifecycle import Lifecycle
from omni_core.orchestrator.requests.adapters import AdapterVersion, check_scale, find
from omni_core.orchestrator.updates import Tensors
from omni_core.orchestrator.workers.supervisor import Supervisor

TENSORS, PICKLE = "adapter_model.safetensors", "adapter_model.bin"
"""PEFT's file, and the one that its early versions wrote instead."""
PATTERNS = ("*.safetensors", "*config.json", PICKLE)
MAX_BYTES = 4 * 10**9
"""Just under the most that msgpack holds in one field."""
MAX_NAME = 256


class LoraTensors(NamedTuple):
    """An adapter that a trainer holds in memory."""

    tensors: Tensors
    config: Mapping[str, Any]
    """What its adapter_config.json would hold, such as `LoraConfig.to_dict()`."""


LoraSource = str | os.PathLike[str] | LoraTensors
"""A folder, its file of tensors, a name on the hub, or tensors."""


class Adapters:
    """Adds and removes adapters. Calls block. One that raises has changed nothing."""

    def __init__(self, supervisor: Supervisor, lifecycle: Lifecycle, stages: Sequence[str]) -> None:
        """`stages` are those that can apply adapters."""
        self._supervisor, self._lifecycle, self._stages = supervisor, lifecycle, stages
        self._table = supervisor.requests
        self._keys = itertools.count()

    def add(
        self,
        name: str,
        source: LoraSource,
        *,
        id: int | None = None,
        scale: float | None = None,
        stage: str | None = None,
        replace: bool = False,
    ) -> LoraInfo:
        """Load an adapter. With `replace`, it takes the place of one of that name, whose id and scale it
        keeps unless they are given: requests that were submitted before keep the old one to their end.

        `stage` says which stage it is for, where its tensors' names fit several.
        """
        if not self._stages:
            message = "To load LoRA adapters, start with enable_lora=True, or --enable-lora."
            raise InvalidRequestError(message, "enable_lora")
        if stage is not None and stage not in self._stages:
            raise InvalidRequestError(f"stage must be one of {[*self._stages]}; got {shown(stage)}.", "stage")
        if scale is not None:
            check_scale(scale)
        self._choose_id(name, id, replace)  # Before a download.
        files = _serialize(source) if isinstance(source, LoraTensors) else _read(os.fspath(source))
        digest, adapter = _digest(files), Adapter(next(self._keys), files)
        asked = [stage] if stage else [*self._stages]
        with self._lifecycle.all_workers() as run:
            id = self._choose_id(name, id, replace)
            try:
                fits = _fits(name, asked, run(LoadAdapter(asked, adapter)))
            except (InvalidRequestError, UnavailableError):
                run(DropAdapters(asked, [adapter.key]))
                raise
            if idle := [one for one in asked if one not in fits]:
                run(DropAdapters(idle, [adapter.key]))
            old = self._table.adapters.infos.get(name)
            info = LoraInfo(
                name=name,
                id=id,
                path="" if isinstance(source, LoraTensors) else os.fspath(source),
                scale=float(scale) if scale is not None else old.scale if old else 1.0,
                stages=tuple(fits),
                speakers=next(
                    (tuple(fit.speakers) for fit in fits.values() if fit.speakers is not None), None
                ),
            )
            self._table.set_adapter(name, AdapterVersion(info, digest, LoadAdapter([*fits], adapter)))
        return info

    def remove(self, name: str) -> None:
        """Requests that were submitted before keep the adapter to their end."""
        with self._lifecycle.all_workers(revive=False):
            find(name, self._table.adapters.infos)
            self._table.set_adapter(name, None)

    def _choose_id(self, name: str, id: int | None, replace: bool) -> int:
        if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= MAX_NAME):
            message = f"An adapter's name must be 1 to {MAX_NAME} printable characters; got {shown(name)}."
            raise InvalidRequestError(message, "lora_name")
        infos = self._table.adapters.infos
        if name in infos and not replace:
            message = f"An adapter named {name!r} is loaded already. Unload it first, or set load_inplace."
            raise InvalidRequestError(message, "lora_name")
        taken = {one.id: one.name for one in infos.values() if one.name != name}
        if id is None:
            return infos[name].id if name in infos else max(taken, default=0) + 1
        if not isinstance(id, int) or not 0 < id < 2**62:
            raise InvalidRequestError(f"lora_int_id must be above 0; got {shown(id)}.", "lora_int_id")
        if id in taken:
            message = f"The adapter {taken[id]!r} has the id {id} already. Choose another."
            raise InvalidRequestError(message, "lora_int_id")
        return id


def _fits(name: str, stages: Sequence[str], outcomes: Sequence[Outcome]) -> dict[str, AdapterFit]:
    """The stages that use an adapter, in their order. Raises unless each tensor has exactly one."""
    for stage in stages:
        own = [one for one in outcomes if one.stage == stage]
        if not own or any(one.error and not one.refused for one in own):
            cause = next((one.error for one in own if one.error), "Its worker is down. Try again.")
            raise UnavailableError(f"Stage '{stage}' could not load the adapter {name!r}. {cause}")
    found = {one.stage: one.fit for one in outcomes if one.fit}
    fits = {stage: found[stage] for stage in stages if stage in found and found[stage].used}
    users = Counter(tensor for fit in fits.values() for tensor in fit.used)
    unused = {tensor for fit in found.values() for tensor in fit.unused} - users.keys()
    if unused or not fits:
        refusal = next((one for one in outcomes if one.error), None)
        if refusal and not fits:
            why = f"does not fit stage '{refusal.stage}'. {refusal.error}"
        elif unused:
            why = (
                f"has {len(unused)} tensors that no stage can apply, first {min(unused)!r:.200}. Adapters go "
                f"on the linear layers of {' and '.join(map(repr, stages))}, not on embeddings or a head "
                "that is tied to them, an encoder, a vocoder, a stage that runs on vLLM, or a layer that "
                "lora_target_modules leaves out. Train it without those layers, or merge it into the model."
            ) + (f" Stage '{refusal.stage}' refused it: {refusal.error}" if refusal else "")
        else:
            why = "has no tensors for this model. Check that it was trained on it."
        raise InvalidRequestError(f"The adapter {name!r} {why}", "lora_path")
    if max(users.values()) > 1:
        message = (
            f"The adapter {name!r} fits the stages {[*fits]} alike. Give the one that it is for as stage."
        )
        raise InvalidRequestError(message, "stage")
    return fits


def _read(source: str) -> dict[str, bytes]:
    try:
        file = Path(source).expanduser()
        if (file.suffix == ".safetensors" or file.name == PICKLE) and file.is_file():
            paths = [file, *file.parent.glob("adapter_config.json")]
        else:
            folder = Path(fetch(source, PATTERNS))
            paths = [path for pattern in PATTERNS for path in folder.glob(pattern) if path.is_file()]
            # An archive made on macOS has a hidden "._NAME" beside each file.
            paths = [path for path in paths if not path.name.startswith(".")]
        named = {path.name: path for path in paths}
        pickle = named.pop(PICKLE, None)
        if not (pickle or any(name.endswith(".safetensors") for name in named)):
            raise ConfigError(
                f"{shown(source)} holds no .safetensors file, and no {PICKLE}. Give the adapter's own folder."
            )
        _check_size(sum(path.stat().st_size for path in paths))
        files = {name: path.read_bytes() for name, path in named.items()}
        return files | {TENSORS: _unpickle(pickle)} if pickle and TENSORS not in files else files
    except (OSError, ValueError, RuntimeError) as error:
        raise InvalidRequestError(f"The adapter cannot be read. {error}", "lora_path") from error


def _unpickle(path: Path) -> bytes:
    import torch

    try:
        return _as_safetensors(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # A damaged pickle raises nearly any type.
        raise ConfigError(
            f"Its {PICKLE} is damaged, or holds more than tensors. Download or save it again."
        ) from error


def _as_safetensors(tensors: Tensors) -> bytes:
    import torch
    from safetensors.torch import save

    _check_size(sum(tensor.nbytes for tensor in tensors.values()))
    for device in {tensor.device for tensor in tensors.values() if not tensor.is_cpu}:
        torch.accelerator.synchronize(device)  # The caller's streams are not this thread's.
    # Copies, since safetensors refuses views of one buffer.
    return save({name: one.detach().to("cpu", copy=True).contiguous() for name, one in tensors.items()})


def _serialize(source: LoraTensors) -> dict[str, bytes]:
    try:
        config = msgspec.json.encode(dict(source.config), order="deterministic")
        return {TENSORS: _as_safetensors(source.tensors), "adapter_config.json": config}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        message = f"Give an adapter as torch tensors by name, and its config as a dict. {first_line(error)}"
        raise InvalidRequestError(message) from error


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ConfigError(f"It has {size / 1e9:.1f} GB, and the limit is {MAX_BYTES / 1e9:g} GB.")


def _digest(files: Mapping[str, bytes]) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(repr((name, len(files[name]))).encode())
        digest.update(files[name])
    return digest.digest()

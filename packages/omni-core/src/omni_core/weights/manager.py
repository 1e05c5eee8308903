"""The `WeightManager` of any stage that allocates through `Memory` and loads through `load_model`."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch

from omni_core.errors import ConfigError, InvalidRequestError
from omni_core.stage import StageContext
from omni_core.weight_manager import Provenance, Tag
from omni_core.weights.checkpoint import Shards, first_change
from omni_core.weights.loader import LoadedModel, derive
from omni_core.weights.update import check_tensor, check_values, pieces, stored_name

__all__ = ["NativeWeightManager"]


@dataclass
class _Ledger:
    """What has happened to one part's tensors, by name."""

    part: LoadedModel
    folder: str | None = None
    """Set once the part has been replaced by a folder's."""
    missing: set[str] = field(default_factory=set)
    sent: set[str] = field(default_factory=set)
    """By updates that have ended."""
    written: set[str] = field(default_factory=set)
    """By the open update."""

    @property
    def lost(self) -> set[str]:
        if self.missing and not self.part.can_read:
            return self.missing
        return self.missing & (self.sent | self.written)


class NativeWeightManager:
    """A stage whose memory lies elsewhere gives `parts`, and overrides `sleep`, `_restore` and `_derive`."""

    def __init__(self, context: StageContext, parts: Collection[LoadedModel] | None = None) -> None:
        self._name, self._device = context.name, context.device
        own = [part for _, part in context.device.memory.models] if parts is None else parts
        self._ledgers = [_Ledger(part) for part in own]
        self._has_weights, self._has_changed = True, False

    def sleep(self, level: Literal[1, 2]) -> int:
        memory = self._device.memory
        freed = memory.release("kv_cache")
        self._falls_asleep(level)
        return freed + memory.release("weights", keep=level == 1) + self._device.release_spare()

    def wake(self, tags: Collection[Tag]) -> None:
        # The weights first, so that they count as awake even if the rest finds no room.
        if "weights" in tags:
            self._restore("weights")
            self._has_weights = True
        if "kv_cache" in tags:
            self._restore("kv_cache")

    def begin(self) -> None:
        for worker_stats in self._ledgers:
            worker_stats.missing |= worker_stats.written
            worker_stats.written = set()

    def check(self, tensors: Mapping[str, torch.Tensor], owners: Collection[str]) -> set[str]:
        for worker_stats, names in self._affected(tensors, owners):
            self._need_weights()
            for name in names:
                check_tensor(worker_stats.part, name, tensors[name])
            for name, twin in worker_stats.part.checkpoint.tied.items():
                if name in tensors and twin in tensors and _differ(tensors[name], tensors[twin]):
                    raise InvalidRequestError(f"{name} differs from {twin}, but this model ties them.")
        return {
            name for name in tensors if any(_knows(worker_stats.part, name) for worker_stats in self._ledgers)
        }

    def write(self, tensors: Mapping[str, torch.Tensor], owners: Collection[str]) -> None:
        for worker_stats, names in self._affected(tensors, owners):
            self._need_weights()
            stored = dict(piece for name in names for piece in pieces(worker_stats.part, name, tensors[name]))
            self._has_changed = True
            worker_stats.written |= stored.keys()
            worker_stats.missing |= stored.keys()  # In case a copy fails.
            worker_stats.part.put(stored.items())
            worker_stats.missing -= stored.keys()
        self._device.synchronize()

    def check_folder(self, folder: str, owners: Collection[str]) -> bool:
        try:
            found = self._found(folder, owners)
            for worker_stats, shards in found:
                part = worker_stats.part
                self._need_weights()
                if change := first_change(part.settings, part.checkpoint.settings(folder)):
                    raise ConfigError(
                        f"{shards.folder} describes another model: {change}. Start a new engine."
                    )
                part.check_shards(shards)
                for name, tensor in shards.read(part.views):
                    check_values(name, tensor, part.views[name].dtype)
        except (ConfigError, OSError) as error:
            raise InvalidRequestError(str(error)) from error
        return bool(found)

    def write_folder(self, folder: str, owners: Collection[str]) -> None:
        for worker_stats, shards in self._found(folder, owners):
            self._need_weights()
            self._point(worker_stats, folder, shards)
            self._fill(worker_stats)
        self._device.synchronize()

    def commit(self) -> list[str]:
        if self._has_weights:
            for worker_stats in self._ledgers:
                self._fill(worker_stats)
        lost = sorted({name for worker_stats in self._ledgers for name in worker_stats.lost})
        if not lost:
            for worker_stats in self._ledgers:
                worker_stats.sent |= worker_stats.written
                worker_stats.written = set()
            if self._has_weights and self._has_changed:
                self._derive()
                self._has_changed = False
        return lost

    def provenance(self) -> Provenance:
        replaced = [
            (worker_stats.part, worker_stats.folder) for worker_stats in self._ledgers if worker_stats.folder
        ]
        return Provenance(
            folders={part.key: folder for part, folder in replaced},
            stamps={one.part.key: one.part.shards.stamp for one in self._ledgers if not one.part.is_dummy},
            sent=sorted(
                {name for worker_stats in self._ledgers for name in worker_stats.sent | worker_stats.written}
            ),
        )

    def restore(self, provenance: Provenance) -> None:
        for worker_stats in self._ledgers:
            part = worker_stats.part
            folder, stamp = provenance.folders.get(part.key), provenance.stamps.get(part.key)
            if folder or stamp not in (None, part.shards.stamp):
                folder = folder or str(part.checkpoint.folder)
                self._point(worker_stats, folder, Shards(Path(folder, part.checkpoint.subfolder), stamp))
            worker_stats.sent = part.views.keys() & provenance.sent
            worker_stats.missing |= worker_stats.sent

    def _affected(
        self, names: Collection[str], owners: Collection[str]
    ) -> Iterator[tuple[_Ledger, list[str]]]:
        for worker_stats in self._owned(owners):
            if held := [
                name for name in names if stored_name(worker_stats.part, name) in worker_stats.part.views
            ]:
                yield worker_stats, held

    def _owned(self, owners: Collection[str]) -> list[_Ledger]:
        return [
            worker_stats
            for worker_stats in self._ledgers
            if (worker_stats.part.checkpoint.owner or self._name) in owners
        ]

    def _found(self, folder: str, owners: Collection[str]) -> list[tuple[_Ledger, Shards]]:
        found = []
        for worker_stats in self._owned(owners):
            shards = Shards(Path(folder, worker_stats.part.checkpoint.subfolder))
            shards.check_whole()
            if worker_stats.part.views.keys() & shards.files.keys():
                found.append((worker_stats, shards))
        return found

    def _need_weights(self) -> None:
        if not self._has_weights:
            raise InvalidRequestError(
                f"The weights of stage '{self._name}' are asleep. Call wake_up(['weights']) first."
            )

    def _point(self, worker_stats: _Ledger, folder: str, shards: Shards) -> None:
        worker_stats.folder, worker_stats.part.shards, worker_stats.part.is_dummy = folder, shards, False
        worker_stats.missing, worker_stats.sent, worker_stats.written = (
            set(worker_stats.part.views),
            set(),
            set(),
        )

    def _fill(self, worker_stats: _Ledger) -> None:
        if names := worker_stats.missing - worker_stats.lost:
            self._has_changed = True
            worker_stats.part.read(names)
            worker_stats.missing -= names

    def _falls_asleep(self, level: int) -> None:
        self._has_weights = False
        if level == 2:
            for worker_stats in self._ledgers:
                worker_stats.missing = set(worker_stats.part.views)

    def _restore(self, tag: Tag) -> None:
        self._device.memory.restore(tag)

    def _derive(self) -> None:
        for model, _ in self._device.memory.models:
            derive(model)
        self._device.release_spare()


def _knows(part: LoadedModel, name: str) -> bool:
    stored, files = stored_name(part, name), part.shards.files
    return stored in part.views or (stored in files if files else part.is_unused(stored))


def _differ(one: torch.Tensor, other: torch.Tensor) -> bool:
    return not (one.is_meta or other.is_meta or torch.equal(one, other.to(one)))

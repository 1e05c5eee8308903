"""What the worker asks of a stage's weights and caches: to sleep, to wake and to take new weights."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Literal, Protocol

import msgspec

if TYPE_CHECKING:
    import torch

__all__ = ["Provenance", "Tag", "WeightManager"]

Tag = Literal["weights", "kv_cache"]


class Provenance(msgspec.Struct):
    """Where a stage's weights came from. The orchestrator keeps it for a worker that must be restarted."""

    folders: dict[str, str] = {}
    """The checkpoint folder of each part that no longer comes from the one it was first loaded from."""
    stamps: dict[str, str] = {}
    """A hash of the sizes and times of each part's files when they were loaded."""
    sent: list[str] = []
    """Tensors that came from a caller, and so are in no folder."""


class WeightManager(Protocol):
    """A stage's weights. Calls come with no step in flight, after `Stage.reset_cache`, and may repeat.

    A tensor is *missing* while its memory holds nothing valid, and *lost* if no folder can supply it.
    `owners` names the stages whose weights are meant; a stage may hold a copy of another's tensor.
    A refusal is an `InvalidRequestError`, raised before anything has changed.
    """

    def sleep(self, level: Literal[1, 2]) -> int:
        """Give back the stage's memory, and say how many bytes. At level 2 every tensor is then missing."""

    def wake(self, tags: Collection[Tag]) -> None:
        """Take memory back at its old addresses, with what level 1 saved. Reads no file."""

    def begin(self) -> None:
        """An update starts. What an unfinished one wrote is now missing."""

    def check(self, tensors: Mapping[str, "torch.Tensor"], owners: Collection[str]) -> set[str]:
        """Refuse tensors that do not fit, and give the names it knows. Meta tensors give only shapes."""

    def write(self, tensors: Mapping[str, "torch.Tensor"], owners: Collection[str]) -> None:
        """Copy in the checked tensors that the stage holds. `tensors` is not valid after the call."""

    def check_folder(self, folder: str, owners: Collection[str]) -> bool:
        """Refuse a checkpoint that does not fit, and say whether it holds anything for this stage."""

    def write_folder(self, folder: str, owners: Collection[str]) -> None:
        """Load a checked folder, which is from now on where those tensors come from."""

    def commit(self) -> list[str]:
        """Read what is missing from its folder, and give what is lost. If nothing is, rebuild every
        derived tensor in place and end the update. Costs nothing if nothing has changed."""

    def provenance(self) -> Provenance: ...

    def restore(self, provenance: Provenance) -> None:
        """In a restarted worker: what `provenance` names is missing, until `commit`."""

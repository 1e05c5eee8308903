"""Weight updates: their state, and the sending of weights, all of which are checked before any is written."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

from omni_connectors import ConnectorError
from omni_core.errors import InvalidRequestError, UnavailableError
from omni_core.ipc.commands import (
    CheckBucket,
    CheckFolder,
    CheckShapes,
    Command,
    DropBucket,
    WeightBucket,
    WriteBucket,
    WriteFolder,
)
from omni_core.ipc.connectors import Connectors
from omni_core.ipc.messages import Outcome
from omni_core.orchestrator.requests.state import Version
from omni_core.weight_manager import Provenance

if TYPE_CHECKING:
    import torch


class Incoming(NamedTuple):
    """Tensors that are announced, and then arrive bucket by bucket. Each is good until the next is taken."""

    shapes: dict[str, tuple[str, list[int]]]
    buckets: Iterator[WeightBucket]


Tensors = Mapping[str, "torch.Tensor"]
Source = str | WeightBucket | Incoming | Tensors
"""Where weights come from: a checkpoint's folder, another process's tensors, or this one's."""
Run = Callable[[Command], list[Outcome]]

BUCKET_BYTES = 256 << 20
"""This process's tensors go in buckets of this size, or of one tensor's if that is more."""
FAIL_REASONS = {
    "open": "A weight update is unfinished. Call finish_weight_update, or redo it from start_weight_update.",
    "broken": "A weight update was interrupted. Redo it from start_weight_update.",
    "failed": "A weight update failed part-way. Call update_weights again.",
}


class WeightUpdate:
    """The state of the update in progress, and what earlier ones have left."""

    def __init__(self) -> None:
        self.status: Literal["", "open", "broken", "failed"] = ""
        """The update's status. Empty while the weights are complete."""
        self.count = 0
        """How often the weights have changed. Unlike their version, it is not the caller's to choose."""
        self.folder = ""
        """The last checkpoint that an update came from."""
        self.provenance: dict[str, Provenance] = {}
        """Where a restarted worker finds each stage's updated weights."""
        self._workers: object = None
        """The workers' incarnations when the update began."""
        self._written: set[tuple[str, str]] = set()
        """What the open update has sent to each stage: "weights", and perhaps a "folder"."""
        self._owed: set[tuple[str, str]] = set()
        """What failed updates sent. Only some workers may have kept it, so it must be sent again."""

    @property
    def fail_reason(self) -> str:
        return FAIL_REASONS.get(self.status, "")

    def begin(self, workers: object) -> None:
        self.status, self._written, self._workers = "open", set(), workers

    def wrote(self, source: Source, owners: frozenset[str], outcomes: list[Outcome]) -> None:
        self._written |= _parts(source, owners)
        if isinstance(source, str):  # Unlike tensors, a folder is not undone by the next `begin`.
            self.folder = source
            self._owed |= _parts(source, owners)
        if failed(outcomes):
            self.status = "broken"

    def interrupt(self) -> None:
        if self.status == "open" and self._written:
            self.status = "broken"

    def finish(
        self, commit: Callable[[], list[Outcome]], workers: Callable[[], object], stages: frozenset[str]
    ) -> list[Outcome]:
        """Have the workers commit. The status is empty afterwards unless an outcome has an error."""
        self._owed |= self._written
        outcomes = commit()
        for one in outcomes:
            if one.lost:
                one.error = (
                    f"It lacks {len(one.lost)} tensors that no folder holds, first {one.lost[0]}. Send them."
                )
        if self.status == "broken" or self._workers != workers():
            self.status = "broken"
            outcomes += [Outcome(stage, error=self.fail_reason) for stage in stages]
        elif not failed(outcomes):
            self.count += bool(self._written)
            self.status, self._owed = "", set()
        return outcomes

    def next_version(self, version: Version) -> Version:
        """The version after a finished update whose caller named none."""
        if not self._written:
            return version
        return version + 1 if isinstance(version, int) else self.count

    def require_open(self, workers: object) -> None:
        if self.status == "open" and self._workers != workers:
            self.status = "broken"
        if self.status == "broken":
            raise UnavailableError(self.fail_reason)
        if self.status != "open":
            raise InvalidRequestError("No weight update is open. Call start_weight_update first.")

    def require_redo(self, source: Source | None = None, owners: frozenset[str] = frozenset()) -> None:
        """Raise unless `source`, or else the open update, covers all that a failed update wrote."""
        if owed := self._owed - (self._written if source is None else _parts(source, owners)):
            stage, what = min(owed, key=lambda part: part[::-1])
            raise InvalidRequestError(
                f"The last update failed part-way, so this one must send its {what} to stage '{stage}' again."
            )


def _parts(source: Source, owners: frozenset[str]) -> set[tuple[str, str]]:
    kinds = ["weights", "folder"] if isinstance(source, str) else ["weights"]
    return {(stage, kind) for stage in owners for kind in kinds}


def failed(outcomes: list[Outcome]) -> set[str]:
    return {outcome.stage for outcome in outcomes if outcome.error}


def send_weights(
    run: Run, links: Connectors, source: Source, owners: frozenset[str], before_writing: Callable[[], None]
) -> list[Outcome]:
    """Check weights, then write them. Raises only before the first write, which `before_writing` precedes."""
    stages = [*owners]
    if isinstance(source, str):
        if _unknown(run(CheckFolder(stages, path=source))):
            raise InvalidRequestError(f"{source} holds no model*.safetensors with these stages' weights.")
        before_writing()
        return run(WriteFolder(stages, path=source))
    outcomes: list[Outcome] = []
    if isinstance(source, WeightBucket):
        buckets = _remote_bucket(links, source)
    elif isinstance(source, Incoming):
        _require_known(run(CheckShapes(stages, shapes=source.shapes)))
        buckets = (bucket for bucket in source.buckets)  # Closing this leaves the rest to their owner.
    else:
        own = _split(source, lambda command: _require_known(run(command)), stages)
        largest = max(sum(tensor.nbytes for tensor in bucket.values()) for bucket in own)
        buckets = put_buckets(links, own, largest, len(source))
    try:
        for bucket in buckets:
            _require_known(run(CheckBucket(stages, bucket=bucket)))
            if not outcomes:
                before_writing()
            if failed(outcomes := run(WriteBucket(stages))):
                break
    except Exception as error:
        run(DropBucket())
        if not outcomes:
            raise
        outcomes = [Outcome(stage, error=str(error)) for stage in stages]
    finally:
        buckets.close()
    return outcomes


def _unknown(outcomes: list[Outcome]) -> set[str]:
    """The names that no stage knows. Raises if a stage reports an error."""
    for outcome in outcomes:
        if outcome.error:
            kind = InvalidRequestError if outcome.refused else UnavailableError
            raise kind(f"Stage '{outcome.stage}' did not take the weights. {outcome.error}")
    return set.intersection(*(set(outcome.unknown) for outcome in outcomes)) if outcomes else set()


def _require_known(outcomes: list[Outcome]) -> None:
    if unknown := _unknown(outcomes):
        raise InvalidRequestError(
            f"The model has no tensor {min(unknown)!r:.200} ({len(unknown)} such names in all). Use the "
            "names of the whole model's checkpoint or state_dict, with their prefix, such as 'thinker.'."
        )


def _split(tensors: Tensors, check: Callable[[Command], None], stages: list[str]) -> list[Tensors]:
    """Split tensors into buckets. Several are checked here, since a worker sees the second too late."""
    import torch

    from omni_core.weights.manager import check_values

    for device in {tensor.device for tensor in tensors.values() if not tensor.is_cpu}:
        torch.accelerator.synchronize(device)  # The caller's streams are not this thread's.
    buckets = list(in_buckets(tensors.items()))
    if len(buckets) > 1:
        shapes = {name: (str(t.dtype).removeprefix("torch."), list(t.shape)) for name, t in tensors.items()}
        check(CheckShapes(stages, shapes=shapes))
        for name, tensor in tensors.items():
            check_values(name, tensor, tensor.dtype)
    return buckets


def in_buckets(tensors: Iterable[tuple[str, "torch.Tensor"]]) -> Iterator[Tensors]:
    bucket: dict[str, torch.Tensor] = {}
    room = BUCKET_BYTES
    for name, tensor in tensors:
        if bucket and tensor.nbytes > room:
            yield bucket
            bucket, room = {}, BUCKET_BYTES
        bucket[name] = tensor
        room -= tensor.nbytes
    yield bucket


def put_buckets(
    links: Connectors, buckets: Iterable[Tensors], largest: int, count: int
) -> Generator[WeightBucket, None, None]:
    """Offer each bucket to the workers in turn. It has at most `largest` bytes, and `count` tensors."""
    name = "zmq" if links.node.host else "shm"
    # A kilobyte covers a tensor's name, its layout and its alignment.
    with links.create(name, pool_bytes=largest + 1024 * count + (1 << 20)) as connector:
        for key, tensors in enumerate(buckets):
            try:
                _, _, metadata = connector.put("trainer", "engine", str(key), tensors)
            except ConnectorError as error:
                raise InvalidRequestError(f"The tensors cannot be sent: {error}") from error
            yield WeightBucket(connector=name, key=str(key), metadata=metadata or {})
            connector.cleanup(str(key))


def _remote_bucket(links: Connectors, bucket: WeightBucket) -> Generator[WeightBucket, None, None]:
    """Yield another process's bucket, and free it even if it is refused: the sender's pool is bounded."""
    try:
        yield bucket
    finally:
        with contextlib.suppress(ConnectorError), links.create(bucket.connector) as connector:
            connector.discard(bucket.from_stage, bucket.to_stage, bucket.key, bucket.metadata)

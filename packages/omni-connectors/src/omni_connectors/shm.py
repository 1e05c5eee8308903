"""The connector for processes on one machine."""

import os
import threading
from collections import Counter
from typing import Annotated, Any

import msgspec

from omni_connectors import codec
from omni_connectors.base import OmniConnectorBase
from omni_connectors.errors import BufferFullError, ConnectorClosedError, ConnectorConfigError, PayloadError
from omni_connectors.pool import Address, Pool, fetch

_COUNTERS = ("puts", "gets", "inline_puts", "pooled_puts", "bytes_put", "bytes_got")


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    shm_threshold_bytes: Annotated[int, msgspec.Meta(ge=0)] = 65536
    pool_bytes: Annotated[int, msgspec.Meta(gt=0, le=2**46)] = 2**30
    ttl_seconds: Annotated[float, msgspec.Meta(gt=0)] = 300.0


class _Metadata(msgspec.Struct, forbid_unknown_fields=True):
    inline: bytes | None = None
    shm: Address | None = None


class SharedMemoryConnector(OmniConnectorBase):
    """Small payloads travel inside their metadata, the others through the sender's pool. Thread-safe."""

    def __init__(self, options: dict[str, Any]) -> None:
        try:
            self._options = msgspec.convert(options, _Options)
        except msgspec.ValidationError as error:
            known = ", ".join(_Options.__struct_fields__)
            raise ConnectorConfigError(f"Bad option for shm: {error}. Its options are {known}.") from None
        self._lock = threading.Lock()
        self._counts = Counter(dict.fromkeys(_COUNTERS, 0))
        self._pool: Pool | None = None  # made when first needed: a receiver has none
        self._closed = False

    def put(
        self, from_stage: str, to_stage: str, put_key: str, data: Any
    ) -> tuple[bool, int, dict[str, Any]]:
        parts = codec.encode(data)
        size = sum(map(len, parts))
        # Only Linux has memfd. Elsewhere inline is slower for large payloads, but also leaves nothing behind.
        inline = size < self._options.shm_threshold_bytes or not hasattr(os, "memfd_create")
        with self._lock:
            self._check_open()
            metadata = {"inline": b"".join(parts)} if inline else {"shm": self._write(put_key, parts, size)}
            self._counts["puts"] += 1
            self._counts["inline_puts" if inline else "pooled_puts"] += 1
            self._counts["bytes_put"] += size
        return True, size, metadata

    def get(
        self, from_stage: str, to_stage: str, get_key: str, metadata: dict[str, Any] | None = None
    ) -> tuple[Any, int] | None:
        self._check_open()
        if metadata is None:
            return None
        try:
            place = msgspec.convert(metadata, _Metadata)
        except msgspec.ValidationError as error:
            raise PayloadError(f"The metadata of {get_key!r} is not from an shm connector: {error}") from None
        if place.inline is not None:
            result: tuple[Any, int] | None = codec.decode_bytes(place.inline), len(place.inline)
        elif place.shm is not None:
            result = fetch(place.shm)
        else:
            raise PayloadError(f"The metadata of {get_key!r} is empty: pass what `put` returned")
        if result is not None:
            with self._lock:
                self._counts["gets"] += 1
                self._counts["bytes_got"] += result[1]
        return result

    def cleanup(self, request_id: str) -> None:
        prefixes = tuple(request_id + separator for separator in "_:/")
        with self._lock:
            if pool := self._own_pool():
                pool.discard(lambda key: key == request_id or key.startswith(prefixes))

    def health(self) -> dict[str, Any]:
        with self._lock:
            if pool := self._own_pool():
                pool.reclaim()
            return {
                "status": "closed" if self._closed else "healthy",
                **self._counts,
                "pool_bytes": self._options.pool_bytes,
                "pool_used_bytes": pool.used_bytes if pool else 0,
                "waiting": pool.waiting if pool else 0,
                "expired": pool.expired if pool else 0,
            }

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._drop_pool()

    def _write(self, key: str, parts: list[memoryview], size: int) -> dict[str, Any]:
        try:
            self._pool = self._own_pool() or Pool(self._options.pool_bytes, self._options.ttl_seconds)
            return msgspec.structs.asdict(self._pool.write(key, parts, size))
        except OSError as error:
            raise BufferFullError(
                f"The system refused shared memory for a payload of {size} bytes ({error}). "
                "Free some memory, raise the process's limits or lower pool_bytes."
            ) from error

    def _own_pool(self) -> Pool | None:
        # A forked child that allocated from its parent's pool would overwrite the parent's payloads.
        if self._pool and self._pool.pid != os.getpid():
            self._drop_pool()
        return self._pool

    def _drop_pool(self) -> None:
        if self._pool:
            self._pool.close()
            self._pool = None

    def _check_open(self) -> None:
        if self._closed:
            raise ConnectorClosedError("This connector is closed: create another")

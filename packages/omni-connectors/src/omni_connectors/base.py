"""The interface every transport has."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np

from omni_connectors import codec
from omni_connectors.errors import ConnectorConfigError


class OmniConnectorBase(ABC):
    """One end of a transport. The sender passes what `put` returns to the receiver by its own means."""

    supports_raw_data: ClassVar[bool] = False

    @abstractmethod
    def put(
        self, from_stage: str, to_stage: str, put_key: str, data: Any
    ) -> tuple[bool, int, dict[str, Any] | None]:
        """Offer `data`, and return (True, its size in bytes, plain metadata for `get`).

        Never waits for the receiver, and the caller may overwrite `data` on return. A failure raises
        a `ConnectorError`.
        """

    @abstractmethod
    def get(
        self, from_stage: str, to_stage: str, get_key: str, metadata: dict[str, Any] | None = None
    ) -> tuple[Any, int] | None:
        """Take a payload and free its space: (a copy the caller owns, its bytes), or None if absent."""

    @contextmanager
    def borrow(
        self,
        from_stage: str,
        to_stage: str,
        key: str,
        metadata: dict[str, Any] | None = None,
        keep: bool = False,
    ) -> Iterator[tuple[Any, int] | None]:
        """As `get`, but the arrays may alias the transport's memory, and are valid until the block ends.

        Leaving the block frees the payload, unless `keep` leaves it for other readers. It raises
        `PayloadError` if the payload was withdrawn or expired meanwhile.
        """
        if keep:
            raise ConnectorConfigError(
                f"{type(self).__name__} cannot keep a payload for other readers: put it once for each"
            )
        yield self.get(from_stage, to_stage, key, metadata)

    def discard(
        self, from_stage: str, to_stage: str, key: str, metadata: dict[str, Any] | None = None
    ) -> None:
        """Free a payload that is not wanted. An absent one is ignored."""
        self.get(from_stage, to_stage, key, metadata)

    @abstractmethod
    def cleanup(self, request_id: str) -> None:
        """Drop what this end put for a request and nobody fetched.

        A request's keys are its id, alone or followed by `_`, `:` or `/` and anything else.
        """

    @abstractmethod
    def health(self) -> dict[str, Any]:
        """`status` ("healthy" or "closed") and the transport's counters."""

    def close(self) -> None:  # noqa: B027 (a transport that holds nothing need not define it)
        """Free everything. May be called again."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @staticmethod
    def serialize_obj(obj: Any) -> bytes:
        """A payload as one string of bytes."""
        return b"".join(codec.encode(obj).parts)

    @staticmethod
    def deserialize_obj(data: bytes) -> Any:
        """The inverse of `serialize_obj`."""
        return codec.decode(np.frombuffer(data, np.uint8), copy=True)

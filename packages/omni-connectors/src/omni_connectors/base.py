"""The interface every transport has."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from omni_connectors import codec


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
        return b"".join(codec.encode(obj))

    @staticmethod
    def deserialize_obj(data: bytes) -> Any:
        """The inverse of `serialize_obj`."""
        return codec.decode_bytes(data)

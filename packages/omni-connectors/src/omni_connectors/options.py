"""What `create_connector` takes."""

import ipaddress
import socket
from typing import Annotated, Any, TypeVar

import msgspec

from omni_connectors.errors import ConnectorConfigError

LOOPBACK = "127.0.0.1"


class Options(msgspec.Struct, forbid_unknown_fields=True):
    pool_bytes: Annotated[int, msgspec.Meta(gt=0, le=2**46)] = 2**30
    ttl_seconds: Annotated[float, msgspec.Meta(gt=0)] = 300.0


class ShmOptions(Options):
    shm_threshold_bytes: Annotated[int, msgspec.Meta(ge=0)] = 65536


class NetworkOptions(Options):
    host: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] | None = None
    secret: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    timeout_seconds: Annotated[float, msgspec.Meta(gt=0, le=86400)] = 60.0

    def __post_init__(self) -> None:
        if self.host is None:
            return
        try:
            address = ipaddress.ip_address(socket.gethostbyname(self.host))
        except (OSError, UnicodeError) as error:
            raise ValueError(f"`host` {self.host!r} has no IPv4 address ({error})") from None
        if address.is_unspecified:
            raise ValueError("`host` is also what peers connect to, so give one of this machine's addresses")
        if not address.is_loopback and self.secret is None:
            raise ValueError(f"`host` {self.host!r} is not loopback, so give both ends the same `secret`")
        self.host = str(address)

    @property
    def interface(self) -> str:
        """The network interface that has `host`."""
        import psutil

        wanted = LOOPBACK if self.host is None or self.host.startswith("127.") else self.host
        for name, addresses in psutil.net_if_addrs().items():
            if any(entry.address == wanted for entry in addresses):
                return name
        raise ConnectorConfigError(f"`host` {wanted} is not an address of this machine")


_Kind = TypeVar("_Kind", bound=Options)


def parse(name: str, options: dict[str, Any], kind: type[_Kind]) -> _Kind:
    try:
        return msgspec.convert(options, kind)
    except msgspec.ValidationError as error:
        known = ", ".join(kind.__struct_fields__)
        raise ConnectorConfigError(f"Bad option for {name}: {error}. Its options are {known}.") from None

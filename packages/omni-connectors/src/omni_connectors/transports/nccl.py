"""The connector over `torch.distributed`: NCCL for CUDA tensors, gloo for the rest.

A send is posted only once its receiver has asked, and a receiver asks for one payload at a time, so sends
and receives match in whatever order the payloads were put.
"""

import concurrent.futures
import os
import socket
from typing import TYPE_CHECKING, Any

from omni_connectors.channel import cuda
from omni_connectors.channel.connector import NetworkConnector
from omni_connectors.channel.cuda import CudaAddress
from omni_connectors.channel.link import Link
from omni_connectors.channel.outbox import Address, Outbox, Parcel
from omni_connectors.channel.peers import Content
from omni_connectors.channel.server import Request, Server
from omni_connectors.codec import Bytes, import_torch
from omni_connectors.options import NetworkOptions

if TYPE_CHECKING:
    from omni_connectors.transports.pair import Pair


def _host_id() -> bytes:
    """What NCCL tells machines apart by."""
    return os.environ.get("NCCL_HOSTID", socket.gethostname()).encode()


class _Server(Server):
    def __init__(self, outbox: Outbox, options: NetworkOptions) -> None:
        # It imports torch, which is too slow for the serving thread.
        from omni_connectors.transports.pair import Pair

        self._new_pair = Pair
        super().__init__(outbox, options)

    def new_cuda_buffer(self, size: int, device: Any) -> tuple[Any, bytes]:
        """A buffer, with the machine's id in place of a name, which a receiver does not need."""
        return cuda.empty(size, device), _host_id()

    def answer(self, receiver: bytes, request: Request, parcel: Parcel | None) -> Any:
        """The verb "send" posts the payload to the argument's group; "keys" trades the stores' keys."""
        if request.verb == "send" and parcel and receiver not in self.sessions:
            self.sessions[receiver] = self._new_pair(0, self.options)
        if (pair := self.sessions.get(receiver)) and pair.error:
            raise RuntimeError(pair.error)
        if request.verb == "keys":
            return self.sessions[receiver].trade(request.argument)
        if request.verb != "send":
            return super().answer(receiver, request, parcel)
        if parcel is None:
            return None
        content = import_torch().from_numpy(parcel.content) if request.argument == "gloo" else parcel.cuda
        self.sessions[receiver].move(request.argument, content)
        return True


class _Link(Link):
    way, cuda_way = "gloo", "nccl"
    _pair: "Pair | None" = None

    def read(self, address: Address) -> Content | None:
        import_torch()  # before the clock starts
        return super().read(address)

    def pull(self, address: Address) -> Bytes | None:
        if not self.ask("send", address, "gloo"):
            return None
        content = self.allocate(address.size)
        self._receive_by("gloo", address, import_torch().from_numpy(content))
        return content

    def reaches(self, place: CudaAddress) -> bool:
        # NCCL refuses two ranks on what it takes for one GPU.
        device = cuda.home()
        theirs = place.gpu, place.buffer
        return device.type == "cuda" and (cuda.identify(device.index), _host_id()) != theirs

    def pull_cuda(self, address: Address, place: CudaAddress) -> Any:
        content = cuda.empty(place.size, cuda.home())
        group = f"{place.gpu} to {content.device}"
        if not self.ask("send", address, group):
            return None
        self._receive_by(group, address, content)
        return content

    def release(self, wait: float) -> None:
        if self._pair:
            self._pair.close(wait)

    def _receive_by(self, group: str, address: Address, content: Any) -> None:
        from omni_connectors.transports.pair import Pair

        pair = self._pair = self._pair or Pair(1, self.options)
        done = pair.move(group, content)
        keys: dict[str, bytes] = {}
        while not concurrent.futures.wait([done], 0.02).done:
            self.check()
            keys = self.ask("keys", address, pair.trade(keys))  # also learns of the sender's failure
            pair.trade(keys)
        done.result()


class NcclConnector(NetworkConnector):
    name, server, link, needs = "nccl", _Server, _Link, ("torch", "psutil")

"""The connector over NIXL and UCX: the receiver reads from the sender's registered outbox.

It reads into a small buffer of its own, registered once, and copies one half out while the other fills.
"""

import importlib
import os
import secrets
import struct
import time
from typing import Any

import numpy as np

from omni_connectors.channel import cuda
from omni_connectors.channel.connector import NetworkConnector
from omni_connectors.channel.cuda import CudaAddress
from omni_connectors.channel.link import Link
from omni_connectors.channel.outbox import Address, Outbox, Parcel
from omni_connectors.channel.server import Request, Server
from omni_connectors.codec import Bytes
from omni_connectors.errors import ConnectorConfigError
from omni_connectors.options import NetworkOptions

_HOST_STEP, _CUDA_STEP = 2**20, 2**23  # bytes in one read
_REGION = struct.Struct("<QQ")  # address, GPU


def _region(memory: Any) -> tuple[int, int]:
    return (
        (memory.ctypes.data, 0)
        if isinstance(memory, np.ndarray)
        else (memory.data_ptr(), memory.device.index)
    )


class _Agent:
    """NIXL's bindings, since its Python class cannot keep the progress thread from spinning."""

    def __init__(self, options: NetworkOptions, *, serves: bool) -> None:
        self._registered: list[Any] = []  # a peer may read it for as long as the agent lives
        # UCX would listen on every interface.
        settings = [] if "UCX_NET_DEVICES" in os.environ else [f"NET_DEVICES={options.interface}"]
        try:
            self.api = importlib.import_module("nixl")._bindings
            config = self.api.nixlAgentConfig()
            config.useProgThread, config.pthrDelay = serves, 100_000  # µs; traffic wakes it sooner
            config.syncMode = self.api.NIXL_THREAD_SYNC_STRICT
            self.core = self.api.nixlAgent(secrets.token_hex(8), config)
            self.core.createBackend("UCX", {"engine_config": ",".join(settings)})
        except Exception as error:  # its errors have no common base
            raise ConnectorConfigError(f"NIXL cannot start its UCX backend: {error!r}") from error

    def register(self, memory: Any) -> Any:
        address, gpu = _region(memory)
        self.core.registerMem(self.api.nixlRegDList(self.kind(memory), [(address, len(memory), gpu, "")]), [])
        self._registered.append(memory)
        return memory

    def kind(self, memory: Any) -> Any:
        return self.api.DRAM_SEG if isinstance(memory, np.ndarray) else self.api.VRAM_SEG

    def close(self) -> None:
        self.core = None  # before the memory
        self._registered.clear()


class _Server(Server):
    def __init__(self, outbox: Outbox, options: NetworkOptions) -> None:
        self._agent = _Agent(options, serves=True)
        self._base, _ = _region(self._agent.register(outbox.memory))
        super().__init__(outbox, options)

    def new_cuda_buffer(self, size: int, device: Any) -> tuple[Any, bytes]:
        buffer = self._agent.register(cuda.empty(size, device))
        return buffer, _REGION.pack(*_region(buffer))

    def answer(self, receiver: bytes, request: Request, parcel: Parcel | None) -> Any:
        """The verb "agent" asks for this agent's description, and the address of the outbox."""
        if request.verb != "agent":
            return super().answer(receiver, request, parcel)
        return parcel and (self._agent.core.getLocalMD(), self._base)

    def close(self) -> None:
        super().close()
        self._agent.close()


class _Link(Link):
    """A link with its own agent, so that an abandoned read can harm no other link's buffer."""

    way = cuda_way = "nixl"

    def __init__(self, endpoint: str, options: NetworkOptions) -> None:
        super().__init__(endpoint, options)
        self._agent: _Agent | None = None
        self._remote, self._base = b"", 0
        self._known: set[bytes] = set()  # the sender's buffers that the agent has been told of
        self._landings: dict[Any, Any] = {}  # by device

    def pull(self, address: Address) -> Bytes | None:
        if address.cuda and self.reaches(address.cuda):
            cuda.empty(1, cuda.home())  # UCX finds the direct way to a GPU only from a thread with a context
        if (agent := self._meet(address, b"host")) is None:
            return None
        if "cpu" not in self._landings:
            self._landings["cpu"] = agent.register(np.empty(2 * _HOST_STEP, np.uint8))
        content = self.allocate(address.size)
        self._read(agent, content, self._landings["cpu"], self._base + address.offset, 0)
        return content

    def reaches(self, place: CudaAddress) -> bool:
        return cuda.home().type == "cuda"

    def pull_cuda(self, address: Address, place: CudaAddress) -> Any:
        if (agent := self._meet(address, place.buffer)) is None:
            return None
        if (device := cuda.home()) not in self._landings:
            self._landings[device] = agent.register(cuda.empty(2 * _CUDA_STEP, device))
        content, (base, gpu) = cuda.empty(place.size, device), _REGION.unpack(place.buffer)
        self._read(agent, content, self._landings[device], base + place.offset, gpu)
        return content

    def release(self, wait: float) -> None:
        if self._agent:
            self._agent.close()
        self._landings.clear()

    def _meet(self, address: Address, buffer: bytes) -> _Agent | None:
        """The agent, once it knows the sender's `buffer`. None if the payload is absent."""
        if not (answer := self.ask("check" if buffer in self._known else "agent", address)):
            return None
        agent = self._agent = self._agent or _Agent(self.options, serves=False)
        if buffer not in self._known:
            self._remote, self._base = agent.core.loadRemoteMD(answer[0]), answer[1]
            self._known.add(buffer)
        return agent

    def _read(self, agent: _Agent, content: Any, landing: Any, source: int, gpu: int) -> None:
        api, core, kind, step = agent.api, agent.core, agent.kind(landing), len(landing) // 2
        target, own_gpu = _region(landing)
        landed = None
        for start in range(0, len(content), step):
            half, count = start % (2 * step), min(step, len(content) - start)
            local = api.nixlXferDList(kind, [(target + half, count, own_gpu)])
            remote = api.nixlXferDList(kind, [(source + start, count, gpu)])
            request = core.createXferReq(api.NIXL_READ, local, remote, self._remote)
            try:
                status, began = core.postXferReq(request), time.monotonic()
                if landed:
                    _copy(*landed)
                while status == api.NIXL_IN_PROG:
                    if time.monotonic() > began + 0.01:  # the sender is stalled, so stop spinning
                        self.check()
                        time.sleep(1e-4)
                    status = core.getXferStatus(request)
            finally:
                core.releaseXferReq(request)
            landed = content[start : start + count], landing[half : half + count]
        if landed:
            _copy(*landed)


def _copy(target: Any, source: Any) -> None:
    target[:] = source
    if not isinstance(target, np.ndarray):
        cuda.finish(target)


class NixlConnector(NetworkConnector):
    name, server, link, needs = "nixl", _Server, _Link, ("nixl", "psutil")

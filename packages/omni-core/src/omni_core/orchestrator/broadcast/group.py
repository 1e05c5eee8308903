"""`TrainerGroup`: the engine's place in a trainer's NCCL group."""

import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection

from omni_core.errors import ConfigError, InvalidRequestError, OmniError, UnavailableError
from omni_core.ipc.commands import WeightBucket
from omni_core.ipc.messages import Outcome, decode, encode
from omni_core.orchestrator.broadcast.protocol import (
    LIBRARY,
    InitInfo,
    Join,
    Packing,
    Receive,
    Report,
    UpdateInfo,
)
from omni_core.orchestrator.orchestrator import Orchestrator
from omni_core.orchestrator.updates import Incoming

FIRST_TO_CUT = (0, 35)
"""The first vLLM whose packing is "cut"."""
JOIN_AGAIN = "Call init_weight_transfer_engine again."
logger = logging.getLogger("omni")


class _Receiver:
    """The receiver's process. Whatever goes wrong ends it, since it would be out of step with the trainer."""

    def __init__(self, orchestrator: Orchestrator, info: InitInfo) -> None:
        self.info, self._orchestrator = info, orchestrator
        self.last: dict[int, UpdateInfo] = {}
        """Each rank's last announcement."""
        self.fed: int | None = None
        """The count of weight changes when it last gave weights."""
        ours, theirs = socket.socketpair()
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                # Or PyTorch prints a stack trace whenever a trainer exits.
                env={"TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ, "PYTHONPATH": paths},
            )
        self._link = Connection(ours.detach())

    def ask(self, message: Join | Receive | None) -> WeightBucket | None:
        seconds = self._orchestrator.deployment.stage_init_timeout
        deadline = time.monotonic() + seconds
        cause = f"The trainer did not do its part for {seconds:g} s (stage_init_timeout)."
        try:
            self._link.send_bytes(encode(message))
            while time.monotonic() < deadline and self._orchestrator.is_running:
                if self._link.poll(0.1):
                    report = decode(self._link.recv_bytes(), Report)
                    if not (cause := report.error):
                        return report.bucket
                    break
        except (OSError, EOFError):
            cause = "The trainer has gone, or its group was closed."
        self.process.kill()
        self.process.wait()
        raise UnavailableError(f"The weight transfer failed. {cause} {JOIN_AGAIN}")

    def buckets(self, update: Receive) -> Iterator[WeightBucket]:
        message: Receive | None = update
        while bucket := self.ask(message):
            yield bucket
            message = None


class TrainerGroup:
    """Calls block. The engine is one rank, however many workers it has, and follows one trainer at a time."""

    def __init__(self, orchestrator: Orchestrator, trainers_vllm: tuple[int, ...]) -> None:
        """`trainers_vllm` is the version of the vLLM that the trainer sends with."""
        self._orchestrator, self._lifecycle = orchestrator, orchestrator.lifecycle
        self._packing: Packing = "cut" if trainers_vllm >= FIRST_TO_CUT else "whole"
        devices = (options.device for options in orchestrator.options.values())
        self._device = next((device for device in devices if device.startswith("cuda")), "cpu")
        if self._device == "cpu" and not os.environ.get(LIBRARY):
            raise ConfigError(
                "NCCL needs a stage on a CUDA GPU. Leave out --weight-transfer-config, and give weights to "
                "/v1/omni/update_weights, or adapters to /v1/load_lora_adapter.",
                "weight_transfer_config",
            )
        self._joined: _Receiver | None = None
        self._newest: _Receiver | None = None
        self._lock = threading.Lock()

    def join(self, info: InitInfo) -> None:
        """Join a trainer's group, and leave the last one. It must not wait behind a call to that one."""
        address = {info.master_address is None, info.master_port is None}
        if address != {info.nccl_unique_id_b64 is not None}:
            message = "Give master_address and master_port, or else nccl_unique_id_b64."
            raise InvalidRequestError(message, "init_info")
        if not 0 < info.rank_offset < info.world_size:
            raise InvalidRequestError("rank_offset must be above 0 and below world_size.", "init_info")
        self.leave()
        with self._lock:
            if self._newest:  # Of a call that came at the same time.
                self._newest.process.kill()
            self._newest = receiver = _Receiver(self._orchestrator, info)
        threading.Thread(target=self._watch, args=[receiver], name="omni-trainer", daemon=True).start()
        links = self._lifecycle.links
        receiver.ask(Join(info, self._device, links.deployment, links.node, os.getpid()))
        with self._lock:
            if self._newest is receiver:
                self._joined = receiver

    def leave(self) -> None:
        with self._lock:
            if self._newest:
                self._newest.process.kill()
            self._joined = self._newest = None

    def receive(self, info: UpdateInfo) -> list[Outcome]:
        """Take the weights that `info` announces. A failure breaks an open update that has written anything:
        trainers finish theirs whatever has happened, and half of it must not be served."""
        try:
            receiver, update = self._prepare(info)
            buckets = receiver.buckets(update)
            try:
                receiver.fed = self._lifecycle.weights.count
                return self._lifecycle.update(Incoming(_shapes(update.info), buckets))
            finally:
                # The trainer sends refused weights too, and waits until they are taken.
                with suppress(UnavailableError):
                    for _ in buckets:
                        pass
        except OmniError:
            self._lifecycle.interrupt_update()
            raise

    def _prepare(self, info: UpdateInfo) -> tuple[_Receiver, Receive]:
        if (receiver := self._joined) is None or receiver.process.poll() is not None:
            raise InvalidRequestError("No trainer's group is joined. Call init_weight_transfer_engine first.")
        if not len(info.names) == len(info.dtype_names) == len(info.shapes):
            raise InvalidRequestError("names, dtype_names and shapes must be equally long.", "update_info")
        if info.src >= (senders := receiver.info.rank_offset):
            raise InvalidRequestError(f"src must be a trainer's rank, below {senders}.", "update_info")
        if not (info.names or info.src in receiver.last):
            raise InvalidRequestError("names is empty, and there is no update to repeat.", "update_info")
        receiver.last[info.src] = info = info if info.names else receiver.last[info.src]
        is_packed = receiver.info.packed if info.packed is None else info.packed
        size = info.packed_buffer_size_bytes or receiver.info.packed_buffer_size_bytes
        return receiver, Receive(info, self._packing if is_packed else "single", size)

    def _watch(self, receiver: _Receiver) -> None:
        """A trainer may also die between two calls of one update."""
        receiver.process.wait()
        weights = self._lifecycle.weights
        if self._joined is receiver and receiver.fed == weights.count and weights.status == "open":
            logger.error("The trainer has gone in the middle of a weight update.")
            with suppress(OmniError):
                self._lifecycle.interrupt_update()


def _shapes(info: UpdateInfo) -> dict[str, tuple[str, list[int]]]:
    shapes: dict[str, tuple[str, list[int]]] = {}
    for name, dtype, shape in zip(info.names, info.dtype_names, info.shapes, strict=True):
        if name in shapes:
            raise InvalidRequestError(f"Send {name!r:.200} once.", "update_info")
        shapes[name] = dtype, shape
    return shapes

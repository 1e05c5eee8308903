"""What a trainer announces, where each tensor lies in its broadcasts, and the receiver's messages."""

import itertools
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from omni_core.deployment import Deployment
from omni_core.ipc.commands import WeightBucket
from omni_core.ipc.connectors import Node

LIBRARY = "VLLM_NCCL_SO_PATH"
"""The variable that names another NCCL than PyTorch's."""
ALIGNMENT = 16
Rank = Annotated[int, msgspec.Meta(ge=0, lt=1 << 16)]
BufferBytes = Annotated[int, msgspec.Meta(ge=ALIGNMENT, le=1 << 40)]
Shape = list[Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]]
Dtype = Literal[
    "float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2",
    "int64", "int32", "int16", "int8", "uint8", "bool",
]  # fmt: skip
Packing = Literal["single", "whole", "cut"]
"""How tensors are put into broadcasts: one in each; whole, until they exceed the buffer (vLLM up to 0.34); or
aligned, and cut at the buffer's size (from 0.35). Nothing that a trainer sends tells the last two apart."""


class InitInfo(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The group to join: by the address of the trainer's store, or by NCCL's id."""

    master_address: str | None = None
    master_port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None
    nccl_unique_id_b64: Annotated[bytes, msgspec.Meta(min_length=128, max_length=128)] | None = None
    rank_offset: Rank
    world_size: Rank
    packed: bool = False
    packed_buffer_size_bytes: BufferBytes = 1 << 30
    packed_num_buffers: Any = None
    """This and the next two tune vLLM's own side, and change no broadcast."""
    use_load_plan: Any = None
    metadata: Any = None


class UpdateInfo(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The tensors that rank `src` is about to send. Without any, they are those of its last update."""

    names: list[str] = []
    dtype_names: list[Dtype] = []
    shapes: list[Shape] = []
    src: Rank = 0
    packed: bool | None = None
    """Before vLLM 0.28, this and the next two come with each update."""
    packed_buffer_size_bytes: BufferBytes | None = None
    packed_num_buffers: Any = None


class Join(msgspec.Struct):
    info: InitInfo
    device: str
    deployment: Deployment
    node: Node
    parent: int


class Receive(msgspec.Struct):
    info: UpdateInfo
    packing: Packing
    buffer_bytes: int


class Report(msgspec.Struct):
    """The receiver's answer. It keeps a bucket until the next message, which is empty."""

    bucket: WeightBucket | None = None
    error: str = ""


def lay_out(
    sizes: Sequence[int], packing: Packing, buffer_bytes: int
) -> tuple[list[int], list[tuple[int, int]]]:
    """Where each tensor starts in the stream of bytes, and where each broadcast starts and ends."""
    step = ALIGNMENT if packing == "cut" else 1
    starts = [0, *itertools.accumulate(-(-size // step) * step for size in sizes)][:-1]
    tensors = [(start, start + size) for start, size in zip(starts, sizes, strict=True) if size]
    if packing == "single":
        return starts, tensors
    ends: dict[int, int] = {}
    first, room = 0, buffer_bytes // step * step
    for start, end in tensors:
        if packing == "cut":
            ends |= {cut: min(end, cut + room) for cut in range(start - start % room, end, room)}
        else:
            ends[first] = end
            first = end if end - first > room else first
    return starts, [*ends.items()]

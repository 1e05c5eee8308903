"""The thinker's states for a prompt reach a talker in runs, each with a digest of all that formed it. The
talker's block hashes cover the digests, since hashing the numbers would delay the first audio."""

import hashlib
from collections.abc import Container
from itertools import accumulate, pairwise

import numpy as np

from omni_core.device.budget import BLOCK_SIZE
from omni_core.errors import StageError
from omni_core.runners.autoregressive.handler import Encoding, Rows
from omni_models.qwen_thinker.messages import ThinkerChunk


def state_runs(prompt: Rows, wanted: Container[int]) -> list[tuple[int, bytes]]:
    """`ThinkerChunk.runs`. A run is the text of one block, or adjacent rows of one encoder's piece. It is
    wanted whole or not at all. Its digest covers nothing after it, so it stays as a prompt grows."""
    owners = -1 - np.arange(len(prompt.ids)) // BLOCK_SIZE
    for number, encoding in enumerate(prompt.encodings):
        owners[encoding.rows] = number
    ends = [*(np.flatnonzero(np.diff(owners)) + 1).tolist(), len(owners)]
    digest, runs = hashlib.sha256(), []
    for start, end in pairwise([0, *ends]):
        digest.update((end - start).to_bytes(4) + prompt.ids[start:end].tobytes())
        if prompt.positions is not None:
            digest.update(prompt.positions[start:end].tobytes())
        if owners[start] >= 0:
            digest.update(prompt.encodings[owners[start]].digest)
        if start in wanted:
            runs.append((end - start, digest.digest()))
    return runs


def state_encodings(chunk: ThinkerChunk, rows: np.ndarray) -> list[Encoding]:
    """The prompt's states in the thinker's first chunk, for these rows of a talker's prompt."""
    ends = [0, *accumulate(count for count, _ in chunk.runs)]
    states = np.zeros((0, 0), np.float32) if chunk.states is None else chunk.states
    if ends[-1] != len(rows) or len(states) < len(rows):
        raise StageError(f"the thinker sent {min(len(states), ends[-1])} states for {len(rows)} rows")
    return [
        Encoding(rows[start:end], states[start:end], digest)
        for (start, end), (_, digest) in zip(pairwise(ends), chunk.runs, strict=True)
    ]

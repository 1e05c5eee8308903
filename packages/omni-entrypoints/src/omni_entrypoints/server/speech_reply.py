"""What the replies of the speech routes share."""

import asyncio
from collections.abc import AsyncIterator
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from omni_entrypoints.call import Call

BLOCK_BYTES = (1 << 20) // 3 * 3
"""A multiple of 3, so that the blocks' base64 joins. WebSocket clients commonly take up to 1 MiB."""


def spool() -> IO[bytes]:
    """For a whole reply. A long one moves from memory to the temporary folder."""
    return SpooledTemporaryFile(4 * BLOCK_BYTES)


async def blocks(file: IO[bytes]) -> AsyncIterator[bytes]:
    while block := file.read(BLOCK_BYTES):
        yield block
        if len(block) == BLOCK_BYTES:
            await asyncio.sleep(0)  # A client that keeps up would otherwise have the loop to itself.


def finish_reason(call: Call) -> str:
    return call.finished[call.plan.legs[-1].stage].reason


def usage(call: Call) -> dict[str, Any]:
    text, audio = len(call.plan.prompt_token_ids), call.plan.audio_tokens
    made = next(iter(call.numbered.values())).tokens_out
    return {
        "input_tokens": text + audio,
        "output_tokens": made,
        "total_tokens": text + audio + made,
        "input_token_details": {"text_tokens": text, "audio_tokens": audio},
    }

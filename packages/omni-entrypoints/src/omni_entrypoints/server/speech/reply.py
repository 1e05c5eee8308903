"""What the replies of the speech routes share."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from tempfile import SpooledTemporaryFile, gettempdir
from typing import IO, Any

from omni_entrypoints.engine.call import Call
from omni_entrypoints.server.http.errors import HttpError

BLOCK_BYTES = (1 << 20) // 3 * 3
"""A multiple of 3, so that the blocks' base64 joins. WebSocket clients commonly take up to 1 MiB."""


class _Spool(SpooledTemporaryFile[bytes]):
    def write(self, data: Any) -> int:
        try:
            count = super().write(data)
            self.flush()  # So that a full disk shows here, and not in a later seek or close.
        except OSError as error:
            with suppress(OSError):
                self.close()  # Other replies can use the space at once.
            raise HttpError(
                507,
                f"The reply is too long for memory, and cannot be written to the temporary folder "
                f"{gettempdir()}: {error.strerror}. Ask for a stream, or make room there or set TMPDIR.",
            ) from None
        return count


def spool() -> IO[bytes]:
    """A buffer for a whole reply. A long one moves from memory to the temporary folder."""
    return _Spool(4 * BLOCK_BYTES)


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

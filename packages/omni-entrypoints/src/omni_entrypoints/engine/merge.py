"""Reads several of the engine's streams at once, since one that is left unread would stall."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from typing import TypeVar

T = TypeVar("T")


async def merged(sources: Sequence[AsyncIterable[T]]) -> AsyncGenerator[list[T], None]:
    """Yield all items that have arrived, as one list. A source's error is raised after those items."""
    if len(sources) == 1:
        async for one in sources[0]:
            yield [one]
        return
    queue: asyncio.Queue[tuple[T] | Exception | None] = asyncio.Queue(len(sources))

    async def read(source: AsyncIterable[T]) -> None:
        try:
            async for one in source:
                await queue.put((one,))
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    readers = [asyncio.create_task(read(source)) for source in sources]
    running = len(readers)
    try:
        while running:
            # No deadline of its own: the engine ends every stream.
            items = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
            running -= items.count(None)
            yield [item[0] for item in items if isinstance(item, tuple)]
            if error := next((item for item in items if isinstance(item, Exception)), None):
                raise error
    finally:
        for reader in readers:
            reader.cancel()

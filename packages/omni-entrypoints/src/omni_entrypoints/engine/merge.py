"""Reads several of the engine's streams at once, since one that is left unread would stall."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Coroutine, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")


@asynccontextmanager
async def task_group() -> AsyncGenerator[asyncio.TaskGroup, None]:
    """A task group that raises its first error bare."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def gathered(works: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """The results, in order. An error ends the other works."""
    if len(works) == 1:
        return [await works[0]]
    async with task_group() as group:
        tasks = [group.create_task(work) for work in works]
    return [task.result() for task in tasks]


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


async def in_order(
    sources: AsyncGenerator[AsyncGenerator[T, None], None], limit: Callable[[], int]
) -> AsyncGenerator[T, None]:
    """Yield all of the first source's items, then the second's, and so on. Up to `limit()` sources run at
    once, and their items are kept until their turn. So is an error."""
    running: set[asyncio.Task[None]] = set()
    has_room, begun, read = asyncio.Event(), 0, 0

    def start(source: AsyncGenerator[Any, None]) -> asyncio.Queue[tuple[Any] | Exception | None]:
        async def run() -> None:
            try:
                async with aclosing(source):
                    async for one in source:
                        queue.put_nowait((one,))
                queue.put_nowait(None)
            except Exception as error:
                queue.put_nowait(error)

        queue: asyncio.Queue[tuple[Any] | Exception | None] = asyncio.Queue()
        running.add(task := asyncio.create_task(run()))
        task.add_done_callback(running.discard)
        return queue

    async def started() -> AsyncGenerator[asyncio.Queue[Any], None]:
        nonlocal begun
        async with aclosing(sources):
            async for source in sources:
                yield start(source)
                begun += 1
                while begun - read >= limit():
                    has_room.clear()
                    await has_room.wait()

    queues = start(started())
    try:
        # No deadline of its own: the engine ends every stream.
        while queue := _unpacked(await queues.get()):
            while item := _unpacked(await queue[0].get()):
                yield item[0]
            read += 1
            has_room.set()
    finally:
        for task in running:
            task.cancel()
        if running:
            await asyncio.wait(running)


def _unpacked(item: tuple[Any] | Exception | None) -> tuple[Any] | None:
    if isinstance(item, Exception):
        raise item
    return item

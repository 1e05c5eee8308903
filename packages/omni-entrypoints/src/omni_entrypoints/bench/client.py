"""A client process, which sends its share of the load."""

import asyncio
import contextlib
import gc
import os
import random
import signal
import time
from collections.abc import Iterator
from multiprocessing import parent_process
from multiprocessing.connection import Connection

import aiohttp
import msgspec
import uvloop

from omni_entrypoints.bench.replies import BadReplyError, Received, RefusedError, read
from omni_entrypoints.bench.stats import Record
from omni_entrypoints.bench.texts import text
from omni_entrypoints.bench.workload import Workload, arrivals
from omni_entrypoints.server.http import open_files

_LEAST_PAUSE = 0.05  # seconds before a refused request is sent again, whatever Retry-After says


def main(workload: Workload, process: int, pipe: Connection) -> None:
    """Report ready, then twice wait for a start time and send back records: warm-up, and the timed run."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets Ctrl-C too, and ends this process
    open_files.raise_limit()
    with contextlib.suppress(EOFError, ConnectionError):  # the parent is gone
        uvloop.run(_run(workload, process, pipe))


async def _run(workload: Workload, process: int, pipe: Connection) -> None:
    if parent := parent_process():
        asyncio.get_running_loop().add_reader(parent.sentinel, os._exit, 1)
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if workload.api_key is not None:
        headers["Authorization"] = f"Bearer {workload.api_key}"
    # Idle connections are dropped sooner than servers drop them (uvicorn: 5 s), or a request could race that.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=aiohttp.ClientTimeout(total=None)
    ) as session:
        client = _Client(workload, session)
        clients = workload.clients(process)
        # Negative indices give the warm-up texts of its own, so that it fills no cache for the timed run.
        warmup = [-1 - index for index in workload.share(process, workload.warmup)]
        timed = workload.share(process, workload.requests)
        offsets = arrivals(workload.rate, workload.requests, workload.seed) if workload.rate else None
        client.prepare([*warmup, *timed])
        gc.freeze()  # a full collection over the imported modules would show as the server's latency
        pipe.send(None)

        await _sleep_until(await asyncio.to_thread(pipe.recv))
        pipe.send(await client.by_concurrency(iter(warmup), clients))

        start = await asyncio.to_thread(pipe.recv)
        await _sleep_until(start)
        cpu = time.process_time()
        if offsets is None:
            records = await client.by_concurrency(iter(timed), clients)
        else:
            records = await client.by_schedule({index: start + offsets[index] for index in timed})
        pipe.send((records, time.process_time() - cpu))


async def _sleep_until(moment: float) -> None:
    while (left := moment - time.monotonic()) > 0:  # the loop's timers round to milliseconds
        await asyncio.sleep(left)


class _Client:
    def __init__(self, workload: Workload, session: aiohttp.ClientSession) -> None:
        self._workload, self._session = workload, session
        self._prepared: dict[int, bytes] = {}

    def prepare(self, indices: list[int]) -> None:
        """Build bodies with media in advance: encoding them later would delay reading other replies."""
        if self._workload.clip_seconds or (self._workload.chat and self._workload.chat.media):
            self._prepared = {index: self._body(index) for index in indices}

    async def by_concurrency(self, indices: Iterator[int], clients: int) -> list[Record]:
        async def one_after_another() -> list[Record]:
            return [await self._request(index) for index in indices]

        batches = await asyncio.gather(*(one_after_another() for _ in range(clients)))
        return [record for batch in batches for record in batch]

    async def by_schedule(self, due: dict[int, float]) -> list[Record]:
        tasks = []
        for index, moment in due.items():
            await _sleep_until(moment)
            tasks.append(asyncio.create_task(self._request(index, moment)))
        return await asyncio.gather(*tasks)

    async def _request(self, index: int, due: float | None = None) -> Record:
        """After a 429, a request that was `due` at a set time is given up, and any other is sent again."""
        workload = self._workload
        body = self._prepared.pop(index, None) or self._body(index)
        received, failure, refusals = None, None, 0
        sent = time.monotonic()
        try:
            async with asyncio.timeout(workload.timeout):
                while received is None:
                    try:
                        async with self._session.post(
                            workload.url, data=body, allow_redirects=False
                        ) as reply:
                            received = await read(reply, workload)
                    except RefusedError as refusal:
                        refusals += 1
                        if due is not None:
                            return Record(
                                sent, time.monotonic(), [], lag=sent - due, refusals=1, turned_away=True
                            )
                        # Clients that were refused together must not all come back together.
                        await asyncio.sleep(max(refusal.seconds, _LEAST_PAUSE) * random.uniform(1, 1.5))
        except BadReplyError as error:
            failure = str(error)
        except TimeoutError:
            failure = f"not finished within --timeout ({workload.timeout:g} s)"
            failure += ", after HTTP 429" if refusals else ""
        except aiohttp.ClientPayloadError:
            failure = "the stream broke off"
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            failure = f"{type(error).__name__}: {error}"
        received, lag = received or Received(), 0.0 if due is None else sent - due
        return Record(
            sent, time.monotonic(), received.chunks, failure, lag, received.texts, received.tokens, refusals
        )

    def _body(self, index: int) -> bytes:
        workload = self._workload
        own: dict[str, object] = {}
        if workload.chat or workload.clip_seconds:
            from omni_entrypoints.bench import media  # other clients need no NumPy
        if workload.chat:
            own["messages"] = media.messages(workload.chat, workload.seed, index)
        else:
            own["input"] = text(workload.seed, index)
        if workload.clip_seconds:
            own |= media.voice_to_clone(workload.clip_seconds, workload.seed, index)
        if workload.voices:
            own["voice"] = workload.voices[index % len(workload.voices)]
        return msgspec.json.encode(workload.body | own)

"""A client process: it sends its share of the load, and records each request."""

import asyncio
import contextlib
import gc
import os
import random
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import parent_process
from multiprocessing.connection import Connection

import aiohttp
import msgspec
import uvloop

from omni_entrypoints.bench.formats import BadReplyError
from omni_entrypoints.bench.realtime import Caller, sleep_until
from omni_entrypoints.bench.replies import Received, RefusedError, read
from omni_entrypoints.bench.stats import Record
from omni_entrypoints.bench.texts import text
from omni_entrypoints.bench.workload import Workload
from omni_entrypoints.server.http import open_files

_LEAST_PAUSE = 0.05  # seconds before a refused request is sent again, whatever Retry-After says
_MEDIA_THREADS = 4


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
        offsets = workload.schedule()
        client.prepare([*warmup, *timed])
        gc.freeze()  # a full collection over the imported modules would show as the server's latency
        pipe.send(None)

        await sleep_until(await asyncio.to_thread(pipe.recv))
        pipe.send(await client.by_concurrency(iter(warmup), clients))

        start = await asyncio.to_thread(pipe.recv)
        await sleep_until(start)
        cpu = time.process_time()
        if offsets is None:
            records = await client.by_concurrency(iter(timed), clients)
        else:
            records = await client.by_schedule({index: start + offsets[index] for index in timed})
        pipe.send((records, time.process_time() - cpu))


class _Client:
    def __init__(self, workload: Workload, session: aiohttp.ClientSession) -> None:
        self._workload, self._session = workload, session
        self._prepared: dict[int, bytes] = {}
        self._callers: dict[int, Caller] = {}

    def prepare(self, indices: list[int]) -> None:
        """Build bodies with media in advance: encoding them later would delay reading other replies."""
        workload = self._workload
        if workload.call:
            self._callers = {index: Caller(workload, index) for index in indices}
        elif workload.clip_seconds or (workload.chat and workload.chat.media):
            with ThreadPoolExecutor(_MEDIA_THREADS) as pool:
                self._prepared = dict(zip(indices, pool.map(self._body, indices), strict=True))

    async def by_concurrency(self, indices: Iterator[int], clients: int) -> list[Record]:
        async def one_after_another() -> list[Record]:
            return [record for index in indices for record in await self._send(index)]

        batches = await asyncio.gather(*(one_after_another() for _ in range(clients)))
        return [record for batch in batches for record in batch]

    async def by_schedule(self, due: dict[int, float]) -> list[Record]:
        tasks = []
        for index, moment in due.items():
            await sleep_until(moment)
            tasks.append(asyncio.create_task(self._send(index, moment)))
        return [record for batch in await asyncio.gather(*tasks) for record in batch]

    async def _send(self, index: int, due: float | None = None) -> list[Record]:
        if self._workload.call:
            return await self._callers.pop(index).call(self._session)
        return [await self._request(index, due)]

    async def _request(self, index: int, due: float | None) -> Record:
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
            own["messages"] = media.messages(workload.chat, workload.words, workload.seed, index)
        else:
            own["input"] = text(workload.seed, index, workload.words)
        if workload.clip_seconds:
            own |= media.voice_to_clone(workload.clip_seconds, workload.seed, index)
        if workload.voices:
            own["voice"] = workload.voices[index % len(workload.voices)]
        return msgspec.json.encode(workload.body | own)

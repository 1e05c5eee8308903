"""One process's part of the load."""

import asyncio
import contextlib
import gc
import os
import signal
import time
from collections.abc import Iterator
from multiprocessing import parent_process
from multiprocessing.connection import Connection

import aiohttp
import msgspec
import uvloop

from omni_entrypoints.bench.replies import BadReplyError, Heard, read
from omni_entrypoints.bench.stats import Record
from omni_entrypoints.bench.texts import text
from omni_entrypoints.bench.workload import Workload, arrivals


def main(workload: Workload, process: int, pipe: Connection) -> None:
    """Report ready, then twice wait for a start time and send back records: warm-up, and the timed run."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets Ctrl-C too, and ends this process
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
        """Encoding media while the clock runs would delay the reading of other replies."""
        if self._workload.chat and self._workload.chat.media:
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
        workload = self._workload
        body = self._prepared.pop(index, None) or self._body(index)
        heard = Heard()
        failure = None
        sent = time.monotonic()
        try:
            async with (
                asyncio.timeout(workload.timeout),
                self._session.post(workload.url, data=body, allow_redirects=False) as response,
            ):
                heard = await read(response, workload)
        except BadReplyError as error:
            failure = str(error)
        except TimeoutError:
            failure = f"not finished within --timeout ({workload.timeout:g} s)"
        except aiohttp.ClientPayloadError:
            failure = "the stream broke off"
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            failure = f"{type(error).__name__}: {error}"
        lag = 0.0 if due is None else sent - due
        return Record(sent, time.monotonic(), heard.chunks, failure, lag, heard.texts, heard.tokens)

    def _body(self, index: int) -> bytes:
        workload = self._workload
        if workload.chat is None:
            return msgspec.json.encode({**workload.body, "input": text(workload.seed, index)})
        from omni_entrypoints.bench.media import messages  # a speech client needs no NumPy

        return msgspec.json.encode(
            {**workload.body, "messages": messages(workload.chat, workload.seed, index)}
        )

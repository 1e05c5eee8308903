"""The soak's clients: patient, slow, fickle and wrong. Each keeps what it heard, to be judged later."""

import asyncio
import base64
import json
import random
import socket
import time
from collections import Counter, defaultdict
from contextvars import ContextVar
from typing import NamedTuple

import aiohttp
import numpy as np

from testing.checkpoints.tiny_tts import WIDTH
from testing.harness import serving

KINDS = {"bad": 10, "disconnect": 10, "slow": 1, "clone": 20, "plain": 59}
"""In each hundred requests."""
VOICES = 24
RATE = 24000
LONG_FRAMES = 80
"""More sound than a narrow socket, the server's buffer and the request's credits hold."""
BAD_FIELDS = [
    {"input": " "},
    {"input": "Half a pair: \ud800"},
    {"input": 7},
    {"voice": "nobody"},
    {"language": "Klingon"},
    {"max_new_tokens": 0},
    {"response_format": "midi"},
    {"no_such_field": 1},
    {"speaker_embedding": [1.0]},
    {"extra_params": {"temperature": -1}},
    {"speaker_embedding": None, "ref_text": "Hi.", "ref_audio": serving.data_url(b"not sound")},
]
BAD_BODIES = [b"", b"{", b"[" * 5000, b'{"input": "\xff"}']


def clip_of(case):
    return np.random.default_rng(case[1]).integers(-9000, 9000, (RATE, 1), np.int16)


def body(case):
    """A request that its kind and number decide."""
    kind, number = case
    fields = {"input": f"Request {number}, {kind}."}
    if kind == "clone":
        fields["ref_audio"] = serving.data_url(serving.wav_bytes(clip_of(case), RATE))
        fields |= {"x_vector_only_mode": True} if number % 4 else {"ref_text": "Some noise."}
    else:
        fields["speaker_embedding"] = np.random.default_rng(number).normal(size=WIDTH).tolist()
    return serving.frames({"clone": 2, "slow": LONG_FRAMES}.get(kind, 2 + number % 5), **fields)


PORT = ContextVar("port")
"""The client's own port in the running task's request."""


def _session(narrow=False):
    """A session for one connection."""
    client = socket.socket()
    client.bind(("127.0.0.1", 0))
    PORT.set(client.getsockname()[1])
    if narrow:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)  # The server's buffer grows with it.
    connector = aiohttp.TCPConnector(socket_factory=lambda _: client)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(), read_bufsize=8192)


class Failure(NamedTuple):
    began: float
    ended: float
    why: str
    by_worker: bool
    """Whether a worker's death may look like this."""
    port: int | None
    """The client's port, if its connection broke."""


class Clients:
    def __init__(self, url, deadline):
        self.counts = Counter()
        self.faults = defaultdict(list)
        self.failures = []
        """A `Failure` for each failed request. Only a kill excuses one."""
        self.heard = defaultdict(Counter)
        """By case: the distinct replies, and how many of each."""
        self._url, self._deadline = f"{url}/v1/audio/speech", deadline

    async def load(self, seeds, at_once=32, before=lambda: None):
        seeds = iter(seeds)

        async def client():
            for seed in seeds:
                before()
                await self._one(seed)

        await asyncio.gather(*(client() for _ in range(at_once)))

    async def compare(self, has_tie):
        """Each reply must be that of the same request run alone, unless `has_tie(case, its body)`."""
        for case, replies in self.heard.items():
            async with asyncio.timeout(self._deadline):
                alone = np.frombuffer(await self._speak(body(case), None), "<i2").astype(int)
            assert len(alone) == body(case)["max_new_tokens"] * serving.FRAME and np.ptp(alone) > 1000
            for reply, count in replies.items():
                sound = np.frombuffer(reply, "<i2")
                # Waveforms agree within 1e-4 of their peak, and each is rounded once.
                if len(sound) != len(alone) or (
                    abs(sound - alone).max() > 1 + 1e-4 * abs(alone).max() and not has_tie(case, body(case))
                ):
                    self.faults["audio"] += [f"{case} differs from the same request run alone"] * count

    async def _one(self, seed):
        rng, began = random.Random(seed), time.monotonic()
        kind = [kind for kind, share in KINDS.items() for _ in range(share)][seed * 37 % 100]
        case = kind, {"clone": seed, "slow": seed // 100 % 2}.get(kind, rng.randrange(VOICES))
        mode = "audio" if kind == "slow" else rng.choice([None, "audio", "sse"])
        self.counts[kind] += 1
        try:
            async with asyncio.timeout(self._deadline):
                if kind == "bad":
                    await self._be_refused(rng, body(case) | {"stream_format": mode})
                elif kind == "disconnect":
                    await self._leave(rng, body(("slow", seed)) | {"stream_format": mode})
                else:
                    reply = await self._speak(body(case), mode, 3 if kind == "slow" else 0)
                    self.heard[case][reply] += 1
        except TimeoutError:
            self.faults["hang"].append(f"request {seed} ({kind}) took over {self._deadline} s")
        except (aiohttp.ClientError, Died) as error:
            why = f"request {seed} ({kind}): {error!r}"
            by_worker = isinstance(error, aiohttp.ClientPayloadError | Died)
            port = None if isinstance(error, Died) else PORT.get()
            self.failures.append(Failure(began, time.monotonic(), why, by_worker, port))
        except AssertionError as error:
            self.faults["reply"].append(f"request {seed} ({kind}): {error!r}")

    async def _speak(self, fields, mode, dawdle=0):
        async with (
            _session(narrow=bool(dawdle)) as session,
            session.post(self._url, json=fields | {"stream_format": mode}) as response,
        ):
            if response.status != 200:
                message = f"{response.status}: {await response.text()}"
                assert response.status == 503 or "second death" in message, message
                raise Died(message)
            await asyncio.sleep(dawdle)
            data = await response.read()
        if mode != "sse":
            return data
        *deltas, done = [json.loads(line[6:]) for line in data.splitlines() if line.startswith(b"data: ")]
        assert done["type"] == "speech.audio.done", done
        return b"".join(base64.b64decode(delta["audio"]) for delta in deltas)

    async def _be_refused(self, rng, fields):
        data = rng.choice([*BAD_BODIES, *(json.dumps(fields | bad).encode() for bad in BAD_FIELDS)])
        async with _session() as session, session.post(self._url, data=data) as response:
            assert response.status == 400, f"{response.status} for {data[-200:]}"
            assert (await response.json())["error"]["message"]

    async def _leave(self, rng, fields):
        """While it waits, while it is being made, or after the first sound of a stream."""
        patience = None if fields["stream_format"] and rng.random() < 0.5 else rng.uniform(0, 0.3)
        try:
            async with (
                _session() as session,
                asyncio.timeout(patience),
                session.post(self._url, json=fields) as response,
            ):
                await response.content.readany()
        except TimeoutError:
            pass


class Died(Exception):
    """The server says that a worker died with the request."""

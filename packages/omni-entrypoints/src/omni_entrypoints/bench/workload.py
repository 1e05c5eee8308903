"""What to send, when, and from which process."""

import itertools
import random
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

_FRAMES_A_SECOND = 12.5


class BenchError(Exception):
    """The benchmark cannot run. A request that fails is a result, not an error."""


@dataclass(frozen=True)
class Workload:
    """One run. Exactly one of `concurrency` and `rate` is set."""

    url: str
    body: dict[str, Any]  # every field but `input`
    api_key: str | None = field(repr=False)
    concurrency: int | None
    rate: float | None
    requests: int
    warmup: int
    processes: int
    frames: int | None
    seed: int
    timeout: float

    @property
    def sample_rate(self) -> int:
        return self.body.get("sample_rate", 24000)

    @property
    def expected_samples(self) -> int | None:
        return self.frames and round(self.frames * self.sample_rate / _FRAMES_A_SECOND)

    def clients(self, process: int) -> int:
        """How many of the clients live in `process`. A run by rate has one in each, for its warm-up."""
        return len(range(process, self.concurrency or self.processes, self.processes))

    def share(self, process: int, count: int) -> list[int]:
        """Which of `count` requests `process` sends: as many for each of its clients as any other gets."""
        clients = self.concurrency or self.processes
        return [index for index in range(count) if index % clients % self.processes == process]


def arrivals(rate: float, count: int, seed: int) -> list[float]:
    """The first `count` times of a Poisson process, in seconds from the first."""
    draw = random.Random(seed)
    return list(itertools.accumulate((draw.expovariate(rate) for _ in range(count - 1)), initial=0.0))


def speech_url(base_url: str) -> str:
    """The speech route, from a server's address, its /v1 or the route itself."""
    try:
        parts = urlsplit(base_url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise BenchError(f"--base-url must look like http://127.0.0.1:8000, not {base_url!r}")
    if parts.username is not None:
        raise BenchError("--base-url must not hold a user or password, since reports show it: use --api-key")
    path = parts.path.rstrip("/").removesuffix("/audio/speech").removesuffix("/v1")
    return parts._replace(path=f"{path}/v1/audio/speech").geturl()


def request_body(
    model: str | None, voice: str | None, frames: int | None, extra: dict[str, Any]
) -> dict[str, Any]:
    """Every field of a request but its text."""
    body: dict[str, Any] = {"stream": True, "stream_format": "audio", "response_format": "pcm"}
    optional = {"model": model, "voice": voice, "max_new_tokens": frames}
    body |= {key: value for key, value in optional.items() if value is not None}
    if taken := sorted(extra.keys() & {"input", *body}):
        raise BenchError(f"--extra-body cannot set {', '.join(taken)}: the benchmark or another option does")
    body |= extra
    if type(sample_rate := body.get("sample_rate", 1)) is not int or sample_rate < 1:
        raise BenchError("sample_rate in --extra-body must be a positive whole number")
    if frames is not None:
        params = extra.get("extra_params", {})
        if not isinstance(params, dict) or "min_tokens" in params:
            raise BenchError(
                "With --frames, extra_params in --extra-body must be an object without min_tokens"
            )
        body["extra_params"] = {**params, "min_tokens": frames}
    return body

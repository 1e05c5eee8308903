"""What to send, when, and from which process."""

import itertools
import random
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

_FRAMES_A_SECOND = 12.5
CALL_FORMATS: dict[str, dict[str, Any]] = {
    "mulaw": {"type": "audio/pcmu"},
    "pcm": {"type": "audio/pcm", "rate": 24000},
}


class BenchError(Exception):
    """The benchmark cannot run. A request that fails is a result, not an error."""


@dataclass(frozen=True)
class Chat:
    """The contents of a chat request, and the requirements on its reply."""

    media: tuple[str, ...]  # the kinds that each item is drawn from
    items: int
    size: tuple[int, int]  # width and height
    seconds: tuple[float, float]  # the shortest and the longest
    fps: int
    speaks: bool
    tokens: int | None


@dataclass(frozen=True)
class Call:
    """What a caller does in a realtime session."""

    turns: int
    seconds: float | None  # of noise in a turn, without recordings
    spread: float  # the seconds within which the callers begin
    speech: tuple[str, ...] = ()  # the recordings' names


@dataclass(frozen=True)
class Recording:
    """What a caller says in one turn."""

    pcm: bytes  # 16-bit mono at the call's rate
    speech_seconds: float  # from its start to the end of its last word


@dataclass(frozen=True)
class Workload:
    """One run. Exactly one of `concurrency` and `rate` is set."""

    url: str
    body: dict[str, Any]  # the fields that all requests share
    api_key: str | None = field(repr=False)
    concurrency: int | None
    rate: float | None
    requests: int
    warmup: int
    processes: int
    frames: int | None
    seed: int
    timeout: float
    chat: Chat | None = None
    voices: tuple[str, ...] = ()  # taken in turn
    clip_seconds: int | None = None  # of a new voice to clone in each request
    call: Call | None = None  # with it, a request is a whole call
    recordings: tuple[Recording, ...] = field(default=(), repr=False)  # taken in turn
    words: int = 30

    @property
    def sample_rate(self) -> int:
        if self.call:
            return self.body["audio"]["input"]["format"].get("rate", 8000)
        return self.body.get("sample_rate", 8000 if self.body.get("response_format") == "mulaw" else 24000)

    def expected_samples(self, rate: int) -> int | None:
        return self.frames and round(self.frames * rate / _FRAMES_A_SECOND / self.body.get("speed", 1))

    def schedule(self) -> list[float] | None:
        """When each request is sent, in seconds from the first. None if each follows its client's last."""
        if not self.call:
            return arrivals(self.rate, self.requests, self.seed) if self.rate else None
        draw = random.Random(self.seed)
        starts = sorted(draw.uniform(0, self.call.spread) for _ in range(self.requests))
        return [start - starts[0] for start in starts]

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


def route_url(base_url: str, route: str) -> str:
    """A route under /v1, from a server's address, its /v1 or the route itself."""
    try:
        parts = urlsplit(base_url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise BenchError(f"--base-url must look like http://127.0.0.1:8000, not {base_url!r}")
    if parts.username is not None:
        raise BenchError("--base-url must not hold a user or password, since reports show it: use --api-key")
    path = parts.path.rstrip("/").removesuffix(route).removesuffix("/v1")
    return parts._replace(path=f"{path}/v1{route}").geturl()


def speech_body(
    model: str | None, voices: list[str], clones: bool, frames: int | None, form: str, extra: dict[str, Any]
) -> dict[str, Any]:
    """The request fields that all speech requests share."""
    if voices and clones:
        raise BenchError("Give --voice or --clip-seconds, not both")
    body: dict[str, Any] = {"stream": True, "stream_format": "audio", "response_format": form}
    body |= {"model": model, "voice": voices[0] if len(voices) == 1 else None, "max_new_tokens": frames}
    varying = ["voice"] if voices else ["ref_audio", "ref_text"] if clones else []
    body = _with_extra(body, extra, "input", *varying)
    if type(sample_rate := body.get("sample_rate", 1)) is not int or sample_rate < 1:
        raise BenchError("sample_rate in --extra-body must be a positive whole number")
    if type(speed := body.get("speed", 1)) not in (int, float) or not 0.01 <= speed <= 100:
        raise BenchError("speed in --extra-body must be a number from 0.01 to 100")
    if frames is not None:
        params = extra.get("extra_params", {})
        if not isinstance(params, dict) or "min_tokens" in params:
            raise BenchError(
                "With --frames, extra_params in --extra-body must be an object without min_tokens"
            )
        body["extra_params"] = {**params, "min_tokens": frames}
    return body


def chat_body(
    model: str | None, voice: str | None, frames: int | None, chat: Chat, extra: dict[str, Any]
) -> dict[str, Any]:
    """Every field of a request but its messages."""
    if not chat.speaks and (frames or voice):
        raise BenchError("--frames and --voice are for speech: leave out --no-speech")
    talker = {"max_tokens": frames, "ignore_eos": True}
    body = {
        "stream": True,
        "stream_options": {"include_usage": True},
        "return_token_ids": True,
        "modalities": ["text", "audio"] if chat.speaks else ["text"],
        "audio": {"format": "pcm16"} if chat.speaks else None,
        "model": model,
        "voice": voice,
        "max_tokens": chat.tokens,
        "ignore_eos": True if chat.tokens else None,
        "sampling_params_list": [{}, talker, {}] if frames else None,
    }
    return _with_extra(body, extra, "messages")


def session_body(
    voice: str | None, tokens: int | None, form: str, detection: dict[str, Any] | None, extra: dict[str, Any]
) -> dict[str, Any]:
    """Every field of a realtime session but its instructions."""
    audio = {"format": CALL_FORMATS[form]}
    output = audio if voice is None else audio | {"voice": voice}
    body = {
        "type": "realtime",
        "output_modalities": ["audio"],
        "audio": {"input": audio | {"turn_detection": detection}, "output": output},
        "max_output_tokens": tokens,
    }
    return _with_extra(body, extra, "instructions")


def _with_extra(body: dict[str, Any], extra: dict[str, Any], *varying: str) -> dict[str, Any]:
    """Merge `--extra-body` into `body`, dropping the fields that are None."""
    body = {key: value for key, value in body.items() if value is not None}
    if taken := sorted(extra.keys() & {*varying, *body}):
        raise BenchError(f"--extra-body cannot set {', '.join(taken)}: the benchmark or another option does")
    return body | extra

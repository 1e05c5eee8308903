"""What a realtime caller sends: recordings or noise, in the packets of a telephone line."""

from pathlib import Path

import numpy as np

from omni_entrypoints.audio.g711 import MU_LAW
from omni_entrypoints.bench.workload import BenchError, Recording, Workload

PACKET_SECONDS = 0.02
MAX_SECONDS = 120
SPEECH_FLOOR = 1e-3
"""The last word ends with the last 10 ms that have this share of the loudest 10 ms's power."""
HISS = 3e-4
"""The line's noise, at -70 dB. It differs in every turn, so that no cache of the server holds a recording."""
LEAD_SECONDS = (0.2, 0.3)
"""The quiet before a recording. It varies, so that the words fall anywhere in a packet."""


def read(path: Path, rate: int) -> Recording:
    import soxr

    from omni_entrypoints.inputs.media import audio

    try:
        with path.open("rb") as file:
            clip = audio.decode(file, MAX_SECONDS)
    except (ValueError, RuntimeError, OSError) as error:
        raise BenchError(f"Cannot use --speech {path}: {error}") from None
    samples, frame = soxr.resample(clip.samples, clip.rate, rate), rate // 100
    power = np.square(np.pad(samples, (0, -len(samples) % frame))).reshape(-1, frame).mean(1)
    if not power.any():
        raise BenchError(f"--speech {path} is silent")
    last = int(np.flatnonzero(power >= SPEECH_FLOOR * power.max())[-1])
    return Recording(_pcm(samples), (last + 1) / 100)


class Line:
    """One caller's audio."""

    def __init__(self, workload: Workload, index: int) -> None:
        self._workload, self._index, self._rate = workload, index, workload.sample_rate
        self._is_mu_law = workload.body["audio"]["input"]["format"]["type"] == "audio/pcmu"
        self._draw = np.random.default_rng([workload.seed % 2**64, index % 2**64])
        self.bytes_per_second = self._rate * (1 if self._is_mu_law else 2)

    def turn(self, number: int) -> tuple[list[bytes], float]:
        """A turn's packets, and the seconds from their start to the end of its speech."""
        call, recordings = self._workload.call, self._workload.recordings
        if call and call.seconds:
            return self._packets(
                self._draw.uniform(-0.25, 0.25, round(call.seconds * self._rate))
            ), call.seconds
        recording = recordings[(self._index + number) % len(recordings)]
        lead = round(self._draw.uniform(*LEAD_SECONDS) * self._rate)
        samples = np.pad(np.frombuffer(recording.pcm, "<i2") / 32768, (lead, 0))
        return self._packets(samples), lead / self._rate + recording.speech_seconds

    def quiet(self) -> list[bytes]:
        return self._packets(np.zeros(self._rate))

    def _packets(self, samples: np.ndarray) -> list[bytes]:
        samples = np.pad(samples, (0, -len(samples) % round(PACKET_SECONDS * self._rate)))
        samples += self._draw.normal(0, HISS, len(samples))
        data = MU_LAW.encode(samples) if self._is_mu_law else _pcm(samples)
        size = round(PACKET_SECONDS * self.bytes_per_second)
        return [data[start : start + size] for start in range(0, len(data), size)]


def _pcm(samples: np.ndarray) -> bytes:
    return np.round(samples.clip(-1, 1) * 32767).astype("<i2").tobytes()

"""Whether a frame's time and the host's memory stay as they are over one long reply."""

import time
from collections.abc import Callable, Iterable

from benchmarks.harness import Rows, Server, resident_mib
from benchmarks.setting import FRAME_SAMPLES, FRAME_SECONDS, Run


def growth(paces: list[float]) -> float:
    """The slower of the last two windows against the fastest before. The first has a thinker's steps and
    small chunks in it, and the last gains from what the talker had made ahead."""
    return max(paces[1:][-2:]) / min(paces[:-1])


def over_a_reply(run: Run, server: Server, reply: Callable[[int], Iterable[bytes]], lead: int = 0) -> Rows:
    """`reply(frames)` streams pcm, `lead` samples short, which is cut into windows. One window warms up."""
    window, (frontends, workers) = run.sizes.window, server.processes()

    def marks(windows: int) -> list[tuple[float, float, float, float]]:
        """Frames, time and memory at the first audio and at the end of each window."""
        found, size, frames = [], 0, 0
        for data in reply(window * windows):
            size += len(data)
            if (frames := (size / 2 + lead) / FRAME_SAMPLES) >= len(found) * window:
                found.append((frames, time.monotonic(), resident_mib(frontends), resident_mib(workers)))
        if frames != window * windows or len(found) != windows + 1:
            raise RuntimeError(f"Expected {windows} windows of {window} frames; got {size} bytes")
        return found

    marks(1)
    frames, times, fronts, behind = zip(*marks(run.sizes.windows), strict=True)
    paces = [1000 * (times[n] - times[n - 1]) / (frames[n] - frames[n - 1]) for n in range(1, len(frames))]
    yield "speech_seconds", [count * FRAME_SECONDS for count in frames[1:]]
    yield from {"frame_ms": paces, "front_mib": fronts[1:], "workers_mib": behind[1:]}.items()
    yield "time_growth", growth(paces)
    yield "memory_growth", max(fronts[-1] / fronts[1], behind[-1] / behind[1])

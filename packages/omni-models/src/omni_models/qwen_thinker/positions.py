"""Where media lie in a prompt: the order of their rows, and each row's time, height and width."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from omni_models.qwen_thinker.config import Config, Kind


@dataclass(frozen=True)
class Span:
    """The consecutive rows of one clip, image or video, without the markers around them."""

    kind: Kind
    start: int
    """Its first row in the thinker's prompt."""
    grid: tuple[int, int, int] = (0, 0, 0)
    """Rows of pixels along time, height and width, after merging."""
    seconds_per_grid: float = 0.0
    """The time between two steps of a video's grid."""
    audio_rows: int = 0
    """The rows of a clip, or of the audio that is interleaved with a video."""

    @property
    def rows(self) -> int:
        return math.prod(self.grid) + self.audio_rows

    @property
    def is_interleaved(self) -> bool:
        return self.kind == "video" and self.audio_rows > 0


def interleave(config: Config, span: Span) -> np.ndarray:
    """For each row of a video with audio, whether it is audio. Qwen3-Omni sorts the rows by time;
    Qwen2.5-Omni alternates in chunks of a few seconds. Pixels go first."""
    thinker = config.thinker
    steps, height, width = span.grid
    video = np.arange(steps).repeat(height * width) * span.seconds_per_grid * thinker.position_id_per_seconds
    audio = np.arange(span.audio_rows)
    if config.variant.interleaves_in_chunks:
        size = int(thinker.position_id_per_seconds * thinker.seconds_per_chunk)
        # The reference moves on by at most one chunk a row, however far apart two frames are.
        row = np.arange(len(video))
        video, audio = row + np.minimum.accumulate(video // size - row), audio // size
    return np.argsort(np.concatenate([video, audio]), kind="stable") >= len(video)


def positions(
    config: Config, ids: Sequence[int] | np.ndarray, spans: Sequence[Span], use_audio_in_video: bool = True
) -> np.ndarray:
    """Rotary positions, float32 `[len(ids), 3]`. `spans` are those with rows in `ids`, in order. They are
    found by their placeholder ids and not by `start`, so `ids` may leave turns of the thinker's prompt out.

    Qwen3-Omni's talker passes `use_audio_in_video=False`, as the reference does: it numbers a video with
    audio as if it were text, unless an image follows.
    """
    thinker, ids = config.thinker, np.asarray(ids)
    media = np.flatnonzero(np.isin(ids, list(thinker.placeholders)))
    last_image = max((n for n, span in enumerate(spans) if span.kind == "image"), default=-1)
    result = np.empty((len(ids), 3), np.float32)
    row, seen, position = 0, 0, np.float32(0)

    def count(until: int, shared: bool = False) -> None:
        nonlocal row, position
        if until > row:
            result[row:until] = position + np.arange(until - row, dtype=np.float32)[:, None] * (not shared)
            row, position = until, result[until - 1, 0] + 1

    for n, span in enumerate(spans):
        start = int(media[seen])
        end, seen = start + span.rows, seen + span.rows
        if span.kind == "audio" or (span.is_interleaved and not use_audio_in_video and n > last_image):
            continue
        markers = config.variant.shared_markers if span.is_interleaved else 0
        count(start - markers)
        count(start, shared=True)
        own, is_audio = result[start:end], ids[start:end] == thinker.audio_token_id
        own[~is_audio] = position + _grid(config, span)
        own[is_audio] = position + np.arange(span.audio_rows, dtype=np.float32)[:, None]
        row, position = end, own[-1].max() + 1
        count(end + markers, shared=True)
    count(len(ids))
    return result


def _grid(config: Config, span: Span) -> np.ndarray:
    """A span's visual positions, float32 `[rows, 3]`, from zero and rounded as in the reference."""
    grid = np.indices(span.grid, np.float32).reshape(3, -1).T
    time = grid[:, 0] * np.float32(span.seconds_per_grid) * np.float32(config.thinker.position_id_per_seconds)
    grid[:, 0] = np.floor(time) if config.variant.floors_time else time
    return grid

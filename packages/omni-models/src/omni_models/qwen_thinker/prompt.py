"""Gives each placeholder of a prompt its media and its rows. Only the media's sizes are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from omni_core.errors import InvalidRequestError
from omni_core.request import Clip, Request
from omni_models.qwen_thinker.config import Config, Kind
from omni_models.qwen_thinker.fit import FreeContext, fit
from omni_models.qwen_thinker.media import AudioItem, VisualItem, measure_audio, measure_image, measure_video
from omni_models.qwen_thinker.options import Options
from omni_models.qwen_thinker.positions import Span, interleave, positions

Media = tuple[VisualItem | None, AudioItem | None]
"""The media of one placeholder. A video with audio has both."""


class ContextLimit(NamedTuple):
    """A stage whose context must hold the prompt, or a part of it, and then the stage's own output."""

    context: int
    """The stage's context, less the rows that it adds to the prompt."""
    max_tokens: int | None
    reads: np.ndarray
    """For each of `Prompt.short_ids`, whether the stage reads it."""


class TalkerPrompt(NamedTuple):
    """What a talker reads of a prompt."""

    ids: list[int]
    """Token ids, with -1 at media rows."""
    positions: np.ndarray | None
    """Float32 `[rows, 3]`, with the rows that the talker adds. None means each row's index on every axis."""
    room: int
    """The steps that are left for speech."""


@dataclass(frozen=True)
class Prompt:
    config: Config
    short_ids: list[int]
    """Token ids with one placeholder for each clip, image and video, as the chat template writes it."""
    ids: list[int]
    """Token ids with a placeholder at every media row, as the thinker reads it."""
    spans: list[Span]
    items: list[tuple[AudioItem | VisualItem, np.ndarray]]
    """The encoder's items, each with its rows in the prompt. A video's audio comes after it."""

    @cached_property
    def media_rows(self) -> np.ndarray:
        """The indices of the media rows, ascending."""
        return np.flatnonzero(np.isin(self.ids, list(self.config.thinker.placeholders)))

    @cached_property
    def positions(self) -> np.ndarray:
        """The thinker's rotary positions: float32 `[len(ids), 3]`."""
        return positions(self.config, self.ids, self.spans)

    def for_talker(
        self, kept: np.ndarray, tail: int, context: int, use_audio_in_video: bool = True
    ) -> TalkerPrompt:
        """The prompt of a talker that reads the rows where `kept` is true, and adds `tail` rows."""
        ids = np.array(self.ids)
        if (rows := int(kept.sum()) + tail) >= context:
            raise InvalidRequestError(
                f"The prompt takes {rows} positions in the talker, which leaves no room for speech in its "
                f"max_model_len of {context}. Shorten it, ask for text alone, or raise the talker's "
                "max_model_len.",
                "prompt",
            )
        spans, places = [span for span in self.spans if kept[span.start]], None
        if any(span.kind != "audio" for span in spans):
            places = positions(self.config, np.append(ids[kept], [-1] * tail), spans, use_audio_in_video)
        ids[self.media_rows] = -1
        return TalkerPrompt(ids[kept].tolist(), places, context - rows)


def lay_out(
    config: Config,
    options: Options,
    short_ids: list[int],
    request: Request,
    context_limits: Sequence[ContextLimit],
    limit: int,
) -> Prompt:
    """Images and videos are fitted to the `context_limits`. A prompt of `limit` tokens or more is refused."""
    thinker = config.thinker
    placeholders = thinker.placeholders
    slots = [(at, placeholders[id]) for at, id in enumerate(short_ids) if id in placeholders]
    media = _measure(config, options, [kind for _, kind in slots], request)
    media = _fitted(media, [at for at, _ in slots], context_limits, options)
    _check_fit(len(short_ids), media, limit, options)
    ids: list[int] = []
    spans, items = [], []
    done = 0
    for (at, kind), (visual, audio) in zip(slots, media, strict=True):
        ids += short_ids[done:at]
        done = at + 1
        interleaved = visual and audio
        if visual and audio:
            around = short_ids[max(at - 1, 0) : at + 2 : 2]
            if around != [thinker.vision_start_token_id, thinker.vision_end_token_id]:
                raise InvalidRequestError(
                    f"The placeholder of {visual.name} must stand between the markers of vision, as the chat "
                    "template writes it.",
                    "video",
                )
            ids.append(thinker.audio_start_token_id)
        grid, seconds = (visual.grid, visual.seconds_per_grid) if visual else ((0, 0, 0), 0.0)
        span = Span(kind, len(ids), grid, seconds, audio.rows if audio else 0)
        is_audio = interleave(config, span) if interleaved else np.full(span.rows, visual is None)
        ids += np.where(is_audio, thinker.audio_token_id, short_ids[at]).tolist()
        if interleaved:
            ids.append(thinker.audio_end_token_id)
        spans.append(span)
        for item, own in ((visual, ~is_audio), (audio, is_audio)):
            if item:
                items.append((item, span.start + np.flatnonzero(own)))
    return Prompt(config, short_ids, ids + short_ids[done:], spans, items)


def _measure(config: Config, options: Options, kinds: list[Kind], request: Request) -> list[Media]:
    """The media of each placeholder. Clips are handed out in the prompt's order, to videos too."""
    videos_with_clip = _videos_that_take_a_clip(options, request, len(request.audio) - kinds.count("audio"))
    given = {"audio": len(request.audio) - len(videos_with_clip), "image": len(request.images)}
    for kind, count in (given | {"video": len(request.videos)}).items():
        if count != (wanted := sum(k == kind for k in kinds)):
            fault = f"{kind} {wanted} has no place" if count > wanted else f"{kind} {count} is missing"
            raise InvalidRequestError(
                f"The prompt has {wanted} {kind} placeholders and the request {count} {kind} items, so "
                f"{fault}. Give each item one placeholder, or one part of a message.",
                kind,
            )
    clips = ((f"audio {n}", clip) for n, clip in enumerate(request.audio))
    images, videos = enumerate(request.images), enumerate(request.videos)
    found: list[tuple[VisualItem | None, tuple[str, Clip] | None]] = []
    for kind in kinds:
        if kind == "audio":
            found.append((None, next(clips)))
        elif kind == "image":
            n, image = next(images)
            found.append((measure_image(config, options, f"image {n}", image), None))
        else:
            n, video = next(videos)
            own = (f"the sound of video {n}", video.sound) if video.sound else None
            track = next(clips) if n in videos_with_clip else own if options.use_audio_in_video else None
            found.append((measure_video(config, options, f"video {n}", video), track))
    beside = [named[1] for _, named in found if named]
    return [(visual, measure_audio(config, *named, beside) if named else None) for visual, named in found]


def _videos_that_take_a_clip(options: Options, request: Request, spare_clips: int) -> list[int]:
    if options.use_audio_in_video:
        silent = [n for n, video in enumerate(request.videos) if video.sound is None]
        for videos_with_clip in (list(range(len(request.videos))), silent):
            if len(videos_with_clip) == spare_clips:
                return videos_with_clip
    return []


def _added_rows(visual: VisualItem | None, audio: AudioItem | None) -> int:
    """A placeholder gives way to its rows; a video with audio also gains two markers."""
    return sum(item.rows for item in (visual, audio) if item) - 1 + (2 if visual and audio else 0)


def _fitted(
    media: list[Media], places: list[int], context_limits: Sequence[ContextLimit], options: Options
) -> list[Media]:
    """Shrink the media to fit. `places` are the indices of their placeholders in the short ids."""
    visuals = [visual for visual, _ in media if visual]
    if not visuals:
        return media
    # What each placeholder adds that cannot be scaled.
    fixed = np.array([_added_rows(visual, audio) - (visual.rows if visual else 0) for visual, audio in media])
    slots = [at for at, (visual, _) in zip(places, media, strict=True) if visual]
    rooms = [
        FreeContext(size - int(reads.sum() + fixed[reads[places]].sum()), max_tokens, reads[slots].tolist())
        for size, max_tokens, reads in context_limits
    ]
    fitted = iter(fit(visuals, rooms, options))
    return [(visual and next(fitted), audio) for visual, audio in media]


def _check_fit(short: int, media: list[Media], context: int, options: Options) -> None:
    total = short + sum(_added_rows(*pair) for pair in media)
    if media and total >= context:
        largest = max((item for pair in media for item in pair if item), key=lambda item: item.rows)
        fixed = {"min_pixels": largest.kind != "audio", "fps": largest.kind == "video"}
        given = " or ".join(name for name, applies in fixed.items() if applies and getattr(options, name))
        advice = (
            f"Lower {given} in mm_processor_kwargs or leave it out" if given else "Send less text or audio"
        )
        raise InvalidRequestError(
            f"The prompt has {total} tokens, {largest.rows} of them for {largest.name}, and the context of "
            f"{context} must also hold the answer. {advice}, or raise max_model_len.",
            largest.kind,
        )

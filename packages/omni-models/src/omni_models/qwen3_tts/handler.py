"""Lays out the talker's prompt, feeds it the rest of the text, and passes its frames on."""

import numpy as np

from omni_core.runners.autoregressive.handler import Feed, FrameHandler, Rows
from omni_core.runners.vocoder.frames import Frames
from omni_core.stage import Job
from omni_models.qwen3_tts.config import Config
from omni_models.qwen3_tts.messages import TalkerInput, Voice

Row = tuple[int, int]
"""A text id, and an id of the first codebook or -1. Their embeddings are summed."""
BASE_FRAMES, FRAMES_PER_TOKEN = 50, 12


def frames_for(text_tokens: int) -> int:
    """The model sometimes misses its end token. This allows 4 s, and about a second more for each token."""
    return BASE_FRAMES + FRAMES_PER_TOKEN * text_tokens


def prompt_length(input: TalkerInput, reference_frames: int) -> int:
    """The rows that `lay_out` will make. `reference_frames` is the clip's length, encoded or not."""
    tags = 3 + (input.language_id is not None)
    embedded = input.voice.speaker is not None if input.voice else reference_frames > 0
    speaker = input.speaker_id is not None or input.adapter_voice or embedded
    audio_rows = 1 + (reference_frames if input.transcript else 0)
    text = 0 if input.streaming_text else len(input.transcript) + len(input.text) + 1
    return len(input.instruction) + len(input.role) + tags + speaker + 1 + text + audio_rows


def lay_out(config: Config, input: TalkerInput, voice: Voice | None) -> tuple[Rows, list[int]]:
    """The prompt, and the text ids left to feed one a frame."""
    model, talker = config.model, config.model.talker_config
    pad = model.tts_pad_token_id
    if input.language_id is None:
        tags = [talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id]
    else:
        tags = [
            talker.codec_think_id,
            talker.codec_think_bos_id,
            input.language_id,
            talker.codec_think_eos_id,
        ]
    rows: list[Row] = [(id_, -1) for id_ in input.instruction + input.role]
    rows += [(pad, tag) for tag in tags]
    embeddings = {}
    if voice is not None and voice.speaker is not None:
        embeddings[len(rows)] = voice.speaker
        rows.append((pad, -1))
    elif input.speaker_id is not None:
        rows.append((pad, input.speaker_id))
    rows.append((model.tts_bos_token_id, talker.codec_pad_id))

    text = [*input.transcript, *input.text, model.tts_eos_token_id]
    if not input.streaming_text:
        rows += [(id_, talker.codec_pad_id) for id_ in text]
        text = []
    # Cloning in context is the general case: without a clip, the audio so far is the start token alone.
    clip = voice.codes if voice else None
    audio_rows = 1 if clip is None else 1 + len(clip)
    beside, queue = text[:audio_rows], text[audio_rows:]
    ids = np.full((len(rows) + audio_rows, talker.num_code_groups + 1), -1)
    ids[:, -1] = [*(id_ for id_, _ in rows), *beside, *[pad] * (audio_rows - len(beside))]
    ids[: len(rows) + 1, 0] = [*(code for _, code in rows), talker.codec_bos_id]
    if clip is not None:
        ids[len(rows) + 1 :, :-1] = clip
    return Rows(ids, embeddings), queue


class TalkerHandler(FrameHandler):
    def __init__(self, config: Config, job: Job, silence_ban_frames: int = 0) -> None:
        super().__init__(job)
        # A clone in context goes on as its clip does, pauses and all, and a trained voice as it was taught.
        if not (job.input.transcript or job.input.adapter_voice):
            self.first_steps = silence_ban_frames
        self._config = config
        self._queue: list[int] = []
        self._pad = Feed((config.model.tts_pad_token_id,))
        self.eos_ids = (config.model.talker_config.codec_eos_token_id,)
        self.residual_filter = job.input.residual_filter
        if not job.has_upstream:
            self._begin(job.input, job.input.voice)

    def receive(self, payload: Voice) -> None:
        self._begin(self.job.input, payload)
        self.job.consumed()

    def feed(self, step: int) -> Feed | None:
        return Feed((self._queue[step],)) if step < len(self._queue) else self._pad

    def _begin(self, input: TalkerInput, voice: Voice | None) -> None:
        self.prompt, self._queue = lay_out(self._config, input, voice)
        if voice and voice.codes is not None:
            self.job.send(Frames(voice.codes, silent=True))

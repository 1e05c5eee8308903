"""Has a model speak the same sentences one at a time, all at once, and whole."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
from msgspec.structs import replace

from omni_core import ConfigError, Deployment, InvalidRequestError, OmniError
from omni_core.outputs import Audio, Text
from omni_core.request import Clip, Message, Request, Speech
from omni_entrypoints.api.prompts import stage_sampling
from omni_entrypoints.cli.speak.record import dry_run, speech_engine
from omni_entrypoints.cli.verify import numbers
from omni_entrypoints.cli.verify.checks import Evidence, Take
from omni_entrypoints.config.options import translate
from omni_entrypoints.engine import progress
from omni_entrypoints.engine.call import join
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.inputs.media.sources import REFERENCE_SECONDS, load_clip
from omni_entrypoints.transcription.options import Options
from omni_entrypoints.transcription.transcriber import Transcriber
from omni_models.cascade.parts import LEFT_OUT
from omni_models.processing.speech import sentences
from omni_models.processing.speech.clauses import AnswerSplitter
from omni_models.processing.speech.word_stream import WordStream

SENTENCES = (
    "Please close the window.",
    "My sister bought fresh bread at the market this morning.",
    "Could you tell me when the next train leaves, and where I can buy a ticket?",
    "The children played in the garden until it began to rain. Then they came inside, took off their wet "
    "shoes, and listened to a story about a ship that sailed around the world.",
)
QUESTION = "Repeat this word for word, and say nothing else: {}"
DESIGN = "A calm adult voice that speaks clear English at an even pace."
CLIP_TEXT = "This short recording gives the model a voice to copy."
SPARE_TOKENS, SECONDS_PER_TOKEN = 12, 0.6
"""A sentence's limits: 1.5 tokens per word plus the spare ones, spoken very slowly."""
LARGEST_CHUNK = 128


@dataclass(frozen=True)
class VoiceOptions:
    """How the user wants the model to speak."""

    voice: str | None
    instructions: str | None
    ref_audio: str | None
    ref_text: str | None
    seed: int


def run(
    model: str, keywords: Mapping[str, Any], whisper: str, wav2vec2: str, manner: VoiceOptions
) -> Evidence:
    deployment, options = translate(keywords)
    clip = (
        asyncio.run(load_clip(manner.ref_audio, "ref_audio", REFERENCE_SECONDS)) if manner.ref_audio else None
    )
    with speech_engine(model, deployment, options, answers=True) as engine:
        builder = _RequestBuilder(engine, manner, clip)
        with _start_listener(whisper, speaks=builder.lacks_clip) as recogniser:
            speller = numbers.Speller(wav2vec2)
            builder.prepare(recogniser)
            requests = builder.requests()
            single = _record(engine, requests, "one at a time")
            evidence = Evidence(
                model=model,
                whisper=whisper,
                wav2vec2=wav2vec2,
                deployment=deployment,
                options=options,
                stages=engine.orchestrator.options,
                task=builder.task,
                rate=engine.pipeline.sample_rate,
                single=single,
                batched=_record(engine, requests, "all at once", together=True),
                whole=[],
                whole_method="",
                numbers=_record(engine, [builder.numbers()], "numbers")[0],
            )
            _record_whole(engine, builder, evidence)
            _listen(recogniser, evidence)
            evidence.numbers.heard = speller.hear(evidence.numbers.samples, evidence.rate)
    return evidence


class _RequestBuilder:
    """Builds the requests for one model, using dry runs to find which kinds it accepts."""

    def __init__(self, engine: Engine, manner: VoiceOptions, clip: Clip | None) -> None:
        self._engine, self._manner = engine, manner
        self._frames_per_second: float | None = None
        tone = Clip(np.sin(np.arange(48000, dtype=np.float32) / 10) / 2, 24000)
        plain = self._takes(speech=Speech(text="Hello."))
        designs = not plain and self._takes(speech=Speech(text="Hello.", instructions=DESIGN))
        clones = not plain and self._takes(speech=Speech(text="Hello.", ref_audio=tone, ref_text="Hello."))
        self.reads = plain or designs or clones
        self.answers = self._takes(messages=[Message("user", "Hello.")])
        self.lacks_clip = clones and clip is None and manner.voice is None
        self._speech = Speech(
            text="",
            voice=manner.voice,
            instructions=manner.instructions or (DESIGN if designs else None),
            ref_audio=clip,
            ref_text=manner.ref_text,
            x_vector_only_mode=True if clip and not manner.ref_text else None,
        )
        if not (self.reads or self.answers):
            raise ConfigError(
                "This model neither reads a text aloud nor answers one, as it was started. If it should, "
                "`omni speak` or `omni chat` with the same flags says what is in the way."
            )
        if not self.reads and (manner.instructions or clip or manner.ref_text):
            raise ConfigError(
                "This model only answers. Leave out --instructions, --ref-audio and --ref-text."
            )
        if self.lacks_clip and find_spec("piper") is None:
            raise ConfigError(
                "This model needs a voice to clone. Give --ref-audio and --ref-text, or a saved --voice; or "
                "install piper-tts, which then records one."
            )
        if manner.ref_text and clip is None:
            raise ConfigError("--ref-text gives the words of --ref-audio. Give both.")

    @property
    def task(self) -> str:
        done = ["read aloud"] * self.reads + ["repeated in an answer, scored by its own text"] * self.answers
        voice = f"voice {self._manner.voice or 'default'}"
        if self._speech.ref_audio:
            voice = "voice cloned from " + ("Piper's speech" if self.lacks_clip else "--ref-audio")
        elif self._speech.instructions:
            voice += f", instructions {self._speech.instructions!r:.200}"
        return f"{len(SENTENCES)} sentences {', and '.join(done)}; {voice}; seed {self._manner.seed}"

    def prepare(self, recogniser: Engine) -> None:
        """Make a clip if one is needed, and find from a few frames how many the model makes in a second."""
        if self.lacks_clip:
            reading = Request(sampling=recogniser.default_sampling_params_list, speech=Speech(text=CLIP_TEXT))
            clip = Clip(asyncio.run(_take(recogniser, reading)).samples, recogniser.pipeline.sample_rate)
            self._speech = replace(self._speech, ref_audio=clip, ref_text=CLIP_TEXT)
        self._frames_per_second = 1
        take = asyncio.run(_take(self._engine, self.requests()[0]))
        self._frames_per_second = None
        if take.codes is not None and len(take.samples):
            self._frames_per_second = len(take.codes) * self._engine.pipeline.sample_rate / len(take.samples)

    def requests(self) -> list[Request]:
        kinds = [self.reading] * self.reads + [self._question] * self.answers
        return [make(sentence) for make in kinds for sentence in SENTENCES]

    def numbers(self) -> Request:
        return (self.reading if self.reads else self._question)(numbers.SENTENCE)

    def reading(self, text: str) -> Request:
        return self._bounded(text, speech=replace(self._speech, text=text))

    @cached_property
    def is_fed(self) -> bool:
        """Whether the speaker is given an answer word by word, as it can be a text."""
        return self._takes(speech=replace(self._speech, text=SENTENCES[0], non_streaming_mode=False))

    def rereading(self, answer: str) -> Request:
        """The request to read an answer's text as the speaker was given it."""
        if not self.is_fed:
            return self.reading(answer)
        words = WordStream()
        text = "".join(words.add(answer) + words.flush())
        return self._bounded(text, speech=replace(self._speech, text=text, non_streaming_mode=False))

    def _question(self, sentence: str) -> Request:
        messages = [Message("user", QUESTION.format(sentence))]
        return self._bounded(sentence, messages=messages, voice=self._manner.voice)

    def _bounded(self, text: str, **fields: Any) -> Request:
        """A request with the model's own sampling, a seed, and limits: a broken model may never stop."""
        tokens = len(text.split()) * 3 // 2 + SPARE_TOKENS
        frames = self._frames_per_second and math.ceil(tokens * SECONDS_PER_TOKEN * self._frames_per_second)
        limits = {"text": tokens, None: frames, "audio": None}  # A talker has no output of its own.
        changes = [
            {"seed": self._manner.seed} | ({"max_tokens": limit} if (limit := limits[spec.output]) else {})
            for spec in self._engine.pipeline.numbered
        ]
        return Request(sampling=stage_sampling(changes, self._engine.default_sampling_params_list), **fields)

    def _takes(self, **fields: Any) -> bool:
        try:
            asyncio.run(
                dry_run(self._engine, Request(sampling=self._engine.default_sampling_params_list, **fields))
            )
        except InvalidRequestError:
            return False
        return True


def _has_clauses(answer: str) -> bool:
    """Whether it is spoken in parts of a sentence, which sound different from the sentence read whole."""
    return [*sentences.split(answer)] != (splitter := AnswerSplitter()).add(answer) + splitter.flush()


def _record_whole(engine: Engine, builder: _RequestBuilder, evidence: Evidence) -> None:
    """Record the unstreamed takes, in a way that depends on the model. This may close the engine."""
    streamed, requests = evidence.single, builder.requests()
    if builder.reads and builder.answers:
        streamed = [take for take in streamed[len(SENTENCES) :] if len(take.samples)]
        if not builder.is_fed:
            streamed = [take for take in streamed if not _has_clauses(take.text)]
        takes = _record(engine, [builder.rereading(take.text) for take in streamed], "whole")
        evidence.whole_method = "each answer spoken while it is written, against its finished text read aloud"
    elif _decodes_whole(engine, requests[0]):
        takes = _record(engine, list(map(_whole, requests)), "whole")
        evidence.whole_method = "the streamed decode, which is an approximation, against the exact one"
        evidence.whole_is_exact = False
    elif any(take.codes is not None for take in streamed):
        deployment = _in_largest_chunks(engine.orchestrator.deployment, engine.pipeline.numbered[-1].name)
        engine.close()  # The next one needs its memory.
        options = replace(evidence.options, layers=(), trace=None, async_chunk=True)
        with speech_engine(evidence.model, deployment, options, answers=True) as second:
            takes = _record(second, requests, "whole")
        chunks = [sum(take.chunks for take in side) for side in (streamed, takes)]
        evidence.whole_method = (
            f"{chunks[0]} chunks against {chunks[1]}, from a second start whose vocoder takes up to "
            f"{LARGEST_CHUNK} frames at once"
        )
        if chunks[0] == chunks[1]:  # Then both did the same, and could not differ.
            return
    else:
        evidence.whole_method = "the model has no second way to make the same speech"
        return
    evidence.whole = list(zip(streamed, takes, strict=True))


def _whole(request: Request) -> Request:
    *first, last = request.sampling
    return replace(request, sampling=[*first, replace(last, extra_args={"whole": True})])


def _decodes_whole(engine: Engine, request: Request) -> bool:
    try:
        return bool(getattr(asyncio.run(dry_run(engine, _whole(request))).legs[-1].input, "whole", False))
    except InvalidRequestError:
        return False


def _in_largest_chunks(deployment: Deployment, vocoder: str) -> Deployment:
    """The deployment with the largest vocoder chunks, unbatched and eager so that they fit in memory."""
    own = replace(
        deployment.stages[vocoder],
        codec_chunk_frames=LARGEST_CHUNK,
        initial_codec_chunk_frames=LARGEST_CHUNK,
        max_num_seqs=1,
        enforce_eager=True,
    )
    return replace(deployment, stages=deployment.stages | {vocoder: own})


def _record(engine: Engine, requests: Sequence[Request], how: str, together: bool = False) -> list[Take]:
    async def takes() -> list[Take]:
        if engine.is_running:
            await engine.reset_caches()  # Or this round would reuse what the last one computed.
        if together:
            return await asyncio.gather(*(_take(engine, request) for request in requests))
        return [await _take(engine, request) for request in requests]

    with progress.activity() as show:
        show(f"Speaking, {how}")
        return asyncio.run(takes())


async def _take(engine: Engine, request: Request) -> Take:
    """Run one request. A refusal raises, as the user must fix it; a later failure is recorded."""
    take, sounds = Take(request.speech.text if request.speech else ""), []
    await dry_run(engine, request)
    try:
        with engine.call() as call:
            await call.start(request)
            async for _, chunk in call:
                if isinstance(chunk, Text):
                    take.text += chunk.text
                elif isinstance(chunk, Audio):
                    sounds.append(join([chunk]))
            call.require_complete()
            talkers = [n for n, spec in enumerate(engine.pipeline.numbered) if not spec.output]
            # A talker also says "length" if the text before it was cut off, which is no fault of the speech.
            take.cut_off = any(
                end.reason == "length" and end.tokens_out >= (request.sampling[n].max_tokens or 0)
                for n, end in call.numbered.items()
                if n in talkers
            )
    except OmniError as error:
        take.error = str(error)
    sound = join(sounds)
    take.samples, take.codes, take.chunks = sound.samples, sound.codes, len(sounds)
    return take


def _listen(recogniser: Engine, evidence: Evidence) -> None:
    pairs = [*zip(evidence.single, evidence.batched, strict=True), *evidence.whole]
    diverged = [] if evidence.is_exact else [other for take, other in pairs if not take.follows(other)]
    with progress.activity() as show:
        for number, take in enumerate(takes := [*evidence.single, *diverged], 1):
            show(f"Listening, {number} of {len(takes)}")
            take.heard = _transcribe(recogniser, Clip(take.samples, evidence.rate))


def _start_listener(whisper: str, speaks: bool) -> Engine:
    """Start Whisper as the cascade's listener, on the CPU in float32. `speaks` adds its speaker."""
    parts = {"listener": {"model": whisper}, "thinker": {"model": LEFT_OUT}}
    parts |= {} if speaks else {"speaker": {"model": LEFT_OUT}}
    return Engine("cascade", *translate({"device": "cpu", "stage_overrides": parts}))


def _transcribe(listener: Engine, clip: Clip) -> str:
    """A clip's transcript. Empty for silence, and for noise in which Whisper finds no words or no end."""
    try:
        return asyncio.run(Transcriber(listener, Options(language="en")).run(clip)).text
    except InvalidRequestError:
        return ""

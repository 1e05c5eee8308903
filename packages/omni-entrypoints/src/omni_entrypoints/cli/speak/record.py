"""Starts an engine that speaks, and runs one prompt into an audio file."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from omni_core import ConfigError, Deployment, OmniError, SamplingParams, UnavailableError
from omni_core.outputs import Audio, Text
from omni_core.request import Plan, Request
from omni_entrypoints.api.prompts import Prompt, stage_sampling, to_request
from omni_entrypoints.audio.encode import ENCODERS
from omni_entrypoints.audio.writer import AudioFormat, Writer
from omni_entrypoints.cli import signals
from omni_entrypoints.cli.speak.drafts import check_output, replacing
from omni_entrypoints.cli.speak.subtitles import check_subtitles, write_subtitles
from omni_entrypoints.config.options import FrontendOptions, translate
from omni_entrypoints.engine import progress, segments
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.engine.speech_times import SpeechTimes
from omni_entrypoints.inputs.media.loader import Loader
from omni_models.processing.reply import prose_of

log = logging.getLogger("omni")


class Written(NamedTuple):
    prose: str
    """Of an answer."""
    cut_off: bool
    times: SpeechTimes | OmniError | None
    """If they were asked for. The aligner's error is not raised, so that it does not cost the audio."""


def record(
    model: str,
    keywords: Mapping[str, Any],
    prompt: Prompt,
    sampling: dict[str, int],
    path: Path,
    limit_flag: str,
    speed: float | None = None,
    sample_rate: int | None = None,
    inputs: Sequence[str | Path | None] = (),
    subtitles: Path | None = None,
) -> None:
    """Run a prompt into `path`, checking all it can before the model loads. `inputs` are its input files."""
    form = AudioFormat(format_of(path), speed, sample_rate)
    check_output(path, inputs)
    if subtitles:
        check_subtitles(subtitles, [path, *inputs])
    deployment, options = translate(keywords)
    request = asyncio.run(
        to_request(prompt, stage_sampling(sampling, [SamplingParams()]), Loader(deployment))
    )
    if request.speech:
        segments.check(request.speech.text)
        if subtitles:
            request.speech.times = "word" if deployment.forced_aligner else "sentence"
    answers, hears = request.speech is None, bool(request.audio or request.videos)
    with (
        speech_engine(model, deployment, options, answers=answers, hears=hears) as engine,
        replacing(path) as file,
    ):
        request.sampling = stage_sampling(sampling, engine.default_sampling_params_list)
        with progress.activity() as show:
            show("Generating")
            text, cut_off, times = asyncio.run(write(engine, request, form, file, show))
    if answers:
        print(text.strip(), flush=True)
    if cut_off:
        log.warning("The output was cut off at its length limit. Raise %s.", limit_flag)
    if isinstance(times, OmniError):
        raise ConfigError(f"{str(path)!r} was written, but no subtitles. {times}")
    if subtitles and times:
        write_subtitles(subtitles, times.at_speed(speed))


def format_of(path: Path) -> str:
    if (name := path.suffix[1:].lower()) not in ENCODERS:
        raise ConfigError(
            f"Cannot tell the format of {str(path)!r:.200}: end its name in .{', .'.join(ENCODERS)}."
        )
    return name


async def write(
    engine: Engine,
    request: Request,
    form: AudioFormat,
    file: IO[bytes],
    show: Callable[[str], None] = lambda line: None,
) -> Written:
    """Write a request's audio to `file`."""
    words: list[str] = []
    rate = engine.pipeline.sample_rate

    async def audio() -> AsyncIterator[np.ndarray]:
        seconds = 0.0
        async for _, chunk in call:
            if isinstance(chunk, Text):
                words.append(chunk.text)
            elif isinstance(chunk, Audio):
                seconds += len(chunk.samples) / rate
                show(f"Generating: {seconds:.1f} s of audio")
                yield chunk.samples

    with engine.call() as call:
        await call.start(request)
        await Writer(form, rate).save(audio(), file)
        if not call.complete:
            raise UnavailableError("The request was aborted before its end, so nothing was written.")
        times: SpeechTimes | OmniError | None = None
        try:
            times = await call.times() if call.samples[0].timer else None
        except OmniError as error:
            times = error
    text = prose_of("".join(words), call.plan.reply_prefix)
    return Written(text, any(end.reason == "length" for end in call.numbered.values()), times)


def needed_stages(deployment: Deployment, *, answers: bool, hears: bool = False) -> Deployment:
    """The deployment without the stages for answering or for audio input, unless they are needed."""
    limits = dict(deployment.limit_mm_per_prompt)
    if not hears:
        limits.setdefault("audio", 0)
    return replace(deployment, speech_only=not answers, limit_mm_per_prompt=limits)


@contextmanager
def speech_engine(
    model: str, deployment: Deployment, options: FrontendOptions, *, answers: bool, hears: bool = False
) -> Iterator[Engine]:
    """A running engine that makes audio."""
    engine = Engine(model, needed_stages(deployment, answers=answers, hears=hears), options)
    try:
        if engine.pipeline.imaging:
            raise ConfigError(f"{model!r} cannot speak: it makes images or video. Try it with `omni image`.")
        if not any(stage.output == "audio" for stage in engine.pipeline.stages):
            raise ConfigError(
                f"{model!r} cannot speak: it has no stage that makes audio, or a flag left that out. "
                "Choose a model that speaks, such as 'cascade'."
            )
        yield engine
    finally:
        with signals.deferred():
            engine.close()


async def dry_run(engine: Engine, request: Request) -> Plan:
    """Plan a request without submitting it, to raise any error that starting it would."""
    return segments.begin(engine.orchestrator, await engine.voices.resolve(request))[0]

"""`omni chat` and `omni speak`."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from omni_core import ConfigError
from omni_entrypoints.cli import flags
from omni_entrypoints.cli.logs import log_to_stderr
from omni_entrypoints.config.options import DEFAULT_MODEL

FILE_HELP = "The audio file to write: .wav, .pcm, .mp3, .flac, .aac or .opus."
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]


@flags.with_engine_flags
def chat(
    text: Annotated[str | None, Argument(help="The question.")] = None,
    *,
    output: Annotated[Path, Option("--output", "-o", help=FILE_HELP)],
    model: Annotated[str, Option(help=flags.MODEL_HELP)] = DEFAULT_MODEL,
    audio: Annotated[str | None, Option(metavar="FILE", help="A spoken question.")] = None,
    image: Annotated[list[str] | None, Option(metavar="FILE", help="A picture. Repeatable.")] = None,
    video: Annotated[list[str] | None, Option(metavar="FILE", help="A video. Repeatable.")] = None,
    voice: flags.Voice = None,
    language: Annotated[str | None, Option(help="The language to speak in, such as English.")] = None,
    instructions: flags.Instructions = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The longest answer, in tokens.")] = None,
    seed: Seed = None,
    keywords: dict[str, Any],
) -> None:
    """Answer a question aloud, and print the answer."""
    from omni_entrypoints.cli.speak.record import record

    if not (text and text.strip()) and not (audio or image or video):
        raise ConfigError("Ask a question: give TEXT, or a FILE with --audio, --image or --video.")
    prompt = {
        "messages": [{"role": "user", "content": text}] if text else [],
        "multi_modal_data": {"audio": audio, "image": image, "video": video},
        "additional_information": {"speaker": voice, "language": language, "instruct": instructions},
    }
    sampling = {
        key: value for key, value in {"max_tokens": max_tokens, "seed": seed}.items() if value is not None
    }
    log_to_stderr(logging.WARNING)
    inputs = [audio, *(image or ()), *(video or ())]
    record(model, keywords, prompt, sampling, output, "--max-tokens", inputs=inputs)


@flags.with_engine_flags
def speak(
    text: Annotated[str | None, Argument(help="The words to read aloud.")] = None,
    *,
    output: Annotated[Path, Option("--output", "-o", help=f"{FILE_HELP} With --batch, a folder.")],
    file: Annotated[Path | None, Option(metavar="FILE", help="Plain text to read, in place of TEXT.")] = None,
    batch: Annotated[
        Path | None, Option(metavar="FILE", help="JSON lines, each with `input` and `output`. It resumes.")
    ] = None,
    overwrite: Annotated[
        bool,
        Option("--overwrite", help="Let a batch replace files that it did not write, or that you edited."),
    ] = False,
    subtitles: Annotated[
        Path | None, Option(metavar="FILE", help="Subtitles to write too: .srt or .vtt.")
    ] = None,
    speed: Annotated[float | None, Option(help="From 0.25 to 4. The pitch stays.")] = None,
    sample_rate: Annotated[int | None, Option(help="A usual rate from 8000 to 48000.")] = None,
    model: Annotated[str, Option(help=flags.MODEL_HELP)] = DEFAULT_MODEL,
    voice: flags.Voice = None,
    language: Annotated[str | None, Option(help="The text's language, such as English.")] = None,
    instructions: flags.Instructions = None,
    ref_audio: flags.RefAudio = None,
    ref_text: flags.RefText = None,
    x_vector_only_mode: Annotated[
        bool, Option("--x-vector-only-mode", help="Clone without --ref-text.")
    ] = False,
    max_new_tokens: Annotated[int | None, Option(min=1, help="Frame limit for each piece.")] = None,
    seed: Seed = None,
    keywords: dict[str, Any],
) -> None:
    """Read a text aloud into a file, or many into a folder."""
    from omni_entrypoints.cli.speak.record import record
    from omni_entrypoints.cli.speak.texts import read_text

    if sum(source is not None for source in (text, file, batch)) != 1:
        raise ConfigError("Give the words to read aloud in one way: TEXT, --file or --batch.")
    if subtitles and batch:
        raise ConfigError("--subtitles is for one text. Give TEXT or --file in place of --batch.")
    log_to_stderr(logging.WARNING)
    shared: dict[str, Any] = {
        "language": language,
        "ref_audio": ref_audio,
        "ref_text": ref_text,
        "x_vector_only_mode": x_vector_only_mode or None,
        "max_new_tokens": max_new_tokens,
    }
    if batch is not None:
        from omni_entrypoints.cli.speak.batch import speak_batch
        from omni_entrypoints.server.speech.body import Fields

        defaults = Fields(
            voice=voice, instructions=instructions, seed=seed, speed=speed, sample_rate=sample_rate, **shared
        )
        return speak_batch(model, keywords, batch, defaults, output, overwrite)
    text = text if file is None else read_text(file)
    if not (text and text.strip()):
        raise ConfigError("The text is empty. Give the words to read aloud.")
    information = {"text": text, "speaker": voice, "instruct": instructions, **shared}
    sampling = {} if seed is None else {"seed": seed}
    prompt = {"additional_information": information}
    inputs = [file, ref_audio]
    record(
        model, keywords, prompt, sampling, output, "--max-new-tokens", speed, sample_rate, inputs, subtitles
    )

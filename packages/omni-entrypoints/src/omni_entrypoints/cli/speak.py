"""`omni chat` and `omni speak`."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from omni_core import ConfigError
from omni_entrypoints.cli.flags import with_engine_flags
from omni_entrypoints.cli.logs import log_to_stderr
from omni_entrypoints.options import DEFAULT_MODEL

Output = Annotated[Path, Option("--output", "-o", help="The audio file to write: .wav, .mp3 or .pcm.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]


@with_engine_flags
def chat(
    text: Annotated[str | None, Argument(help="The question.")] = None,
    *,
    output: Output,
    model: Annotated[str, Option(help="A hub name or a folder.")] = DEFAULT_MODEL,
    audio: Annotated[str | None, Option(metavar="FILE", help="A spoken question.")] = None,
    image: Annotated[list[str] | None, Option(metavar="FILE", help="A picture. Repeatable.")] = None,
    video: Annotated[list[str] | None, Option(metavar="FILE", help="A video. Repeatable.")] = None,
    voice: Annotated[str | None, Option(help="One of the model's speakers.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The longest answer, in tokens.")] = None,
    seed: Seed = None,
    keywords: dict[str, Any],
) -> None:
    """Answer a question aloud, and print the answer."""
    from omni_entrypoints.cli.record import record

    if not (text and text.strip()) and not (audio or image or video):
        raise ConfigError("Ask a question: give TEXT, or a FILE with --audio, --image or --video.")
    prompt = {
        "messages": [{"role": "user", "content": text}] if text else [],
        "multi_modal_data": {"audio": audio, "image": image, "video": video},
        "additional_information": {"speaker": voice},
    }
    sampling = {
        key: value for key, value in {"max_tokens": max_tokens, "seed": seed}.items() if value is not None
    }
    log_to_stderr(logging.WARNING)
    record(model, keywords, prompt, sampling, output, limit_flag="--max-tokens")


@with_engine_flags
def speak(
    text: Annotated[str, Argument(help="The words to read aloud.")],
    *,
    output: Output,
    model: Annotated[str, Option(help="A hub name or a folder.")] = DEFAULT_MODEL,
    voice: Annotated[str | None, Option(help="One of the model's speakers.")] = None,
    language: Annotated[str | None, Option(help="The text's language, such as English.")] = None,
    instructions: Annotated[str | None, Option(help="How to speak, or the voice to design.")] = None,
    ref_audio: Annotated[str | None, Option(metavar="FILE", help="A voice to clone, 1 to 30 s.")] = None,
    ref_text: Annotated[str | None, Option(help="The words spoken in --ref-audio.")] = None,
    x_vector_only_mode: Annotated[
        bool, Option("--x-vector-only-mode", help="Clone without --ref-text.")
    ] = False,
    max_new_tokens: Annotated[int | None, Option(min=1, help="The longest audio, in codec frames.")] = None,
    seed: Seed = None,
    keywords: dict[str, Any],
) -> None:
    """Read a text aloud into a file."""
    from omni_entrypoints.cli.record import record

    if not text.strip():
        raise ConfigError("The text is empty. Give the words to read aloud.")
    information = {
        "text": text,
        "speaker": voice,
        "language": language,
        "instruct": instructions,
        "ref_audio": ref_audio,
        "ref_text": ref_text,
        "x_vector_only_mode": x_vector_only_mode or None,
        "max_new_tokens": max_new_tokens,
    }
    sampling = {} if seed is None else {"seed": seed}
    log_to_stderr(logging.WARNING)
    record(model, keywords, {"additional_information": information}, sampling, output, "--max-new-tokens")

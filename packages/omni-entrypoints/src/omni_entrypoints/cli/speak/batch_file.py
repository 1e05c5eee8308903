"""Reads and checks the lines of a batch file, as far as that needs no model."""

import asyncio
import hashlib
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from omni_core import ConfigError, InvalidRequestError, OmniError, SamplingParams
from omni_core.request import Clip
from omni_entrypoints.audio.encode import ENCODERS
from omni_entrypoints.audio.writer import AudioFormat
from omni_entrypoints.cli.speak import journal, texts
from omni_entrypoints.cli.speak.record import format_of
from omni_entrypoints.engine import segments
from omni_entrypoints.server.http.body import is_openai_model, require
from omni_entrypoints.server.speech.body import Fields, Item, LoadClip, clips, parse, to_request

MAX_LISTED = 20


class BatchLine(Item, kw_only=True):
    output: str


@dataclass
class Task:
    number: int
    line: BatchLine
    name: str
    """The output file's path, relative to the output folder."""
    form: AudioFormat
    digest: str
    """A hash of the line, its clip and the model's name."""
    voice: str | None
    """The voice's name. None if the line brings a clip or an embedding."""


class LineErrors:
    """Gathers the errors of many lines into one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._found: list[tuple[int, str]] = []

    @contextmanager
    def at(self, number: int) -> Iterator[None]:
        try:
            yield
        except OmniError as error:
            self._found.append((number, str(error)))
        except OSError as error:
            self._found.append((number, f"Cannot use its output file: {error.strerror}."))

    def raise_if_any(self, outcome: str = "Nothing was spoken") -> None:
        if self._found:
            listed = [f"{self._path}, line {n}: {cause}" for n, cause in sorted(self._found)[:MAX_LISTED]]
            raise ConfigError("\n".join([f"{outcome}. Lines that failed: {len(self._found)}.", *listed]))


def read_tasks(path: Path, model: str, defaults: Fields, folder: Path, errors: LineErrors) -> list[Task]:
    lines = list(texts.lines(path))  # Outside the event loop, so that a signal ends the wait for a pipe.
    if lines and lines[0][1].startswith("["):
        raise ConfigError(
            f"{str(path)!r} is a JSON array. Give one object on each line, as `jq -c '.[]'` writes them."
        )
    tasks = asyncio.run(_check(lines, path.expanduser().parent, model, defaults, folder, errors))
    errors.raise_if_any()
    if not tasks:
        raise ConfigError(f'{str(path)!r} is empty. Give lines like {{"input": "Hi.", "output": "hi.wav"}}.')
    return tasks


def clip_loader() -> LoadClip:
    return lru_cache(16)(lambda url: asyncio.ensure_future(clips(None)(url)))


async def _check(
    lines: Iterable[tuple[int, str]],
    home: Path,
    model: str,
    defaults: Fields,
    folder: Path,
    errors: LineErrors,
) -> list[Task]:
    tasks: dict[str, Task] = {}
    load = clip_loader()
    for number, text in lines:
        await asyncio.sleep(0)  # Lets a signal through.
        with errors.at(number):
            line = _located(_parse(text), home).over(defaults)
            name = _name(line.output, folder)
            form = line.form(suffix := format_of(Path(line.output)))
            twin = tasks.get(folded := unicodedata.normalize("NFC", name).casefold())  # As macOS compares.
            is_as_named = ENCODERS[form.format] is ENCODERS[suffix]
            is_own = line.model in (None, model) or is_openai_model(line.model)
            require(
                [
                    ("output", twin is None, f"is that of line {twin and twin.number} too"),
                    ("response_format", is_as_named, f"contradicts the output's .{suffix}"),
                    ("model", is_own, "is not that of --model"),
                    ("word_timestamps", not line.word_timestamps, "has no place in a file: use --subtitles"),
                ]
            )
            segments.check(line.input)
            speech = (await to_request(line, line.input, [SamplingParams(max_tokens=None)], 0, load)).speech
            assert speech is not None
            is_named = speech.ref_audio is None and speech.speaker_embedding is None
            voice = (speech.voice or "default") if is_named else None
            tasks[folded] = Task(number, line, name, form, _digest(model, line, speech.ref_audio), voice)
    return list(tasks.values())


def _parse(text: str) -> BatchLine:
    """A line is the body of a speech request with one more field, so the server's parser checks it.

    Tables are exported with `3.0` or `"3"` for 3, and with empty cells, so a line may have those too.
    """
    try:
        try:
            line = msgspec.json.decode(text, type=BatchLine, strict=False)
        except (ValueError, RecursionError):
            return parse(text.encode(), BatchLine)  # For its message.
        parse(msgspec.json.encode(replace(line, input="Hello.")), BatchLine)
        return line
    except InvalidRequestError as error:
        raise ConfigError(re.sub("^The body", "It", str(error).removeprefix("Bad request body: "))) from None


def _digest(model: str, line: BatchLine, clip: Clip | None) -> str:
    """A line's hash. Journals store it, so it must not change: unset fields, like new ones, do not count."""
    given = {key: value for key, value in asdict(line).items() if value is not None} | {"model": model}
    if clip:  # Hashed by its samples, not by its path.
        transcript = line.references[0].text if line.references else None
        given |= {"ref_audio": hashlib.sha256(clip.samples.tobytes()).hexdigest(), "references": transcript}
    return hashlib.sha256(msgspec.json.encode(given)).hexdigest()


def _located(line: BatchLine, folder: Path) -> BatchLine:
    """Resolve the line's clip paths relative to the batch file's folder."""

    def locate(clip: str) -> str:
        return clip if re.match("(?i)(https?|data|file):|~", clip) else str(folder / clip)

    line.ref_audio = line.ref_audio and locate(line.ref_audio)
    for reference in line.references or ():
        reference.audio_path = locate(reference.audio_path)
    return line


def _name(output: str, folder: Path) -> str:
    is_plain = output.isprintable() and all(len(os.fsencode(part)) < 256 for part in Path(output).parts)
    require([("output", is_plain, "must be printable, with at most 255 bytes between slashes")])
    path = Path(os.path.realpath(folder / output))
    is_inside = folder in path.parents and folder / journal.FOLDER not in path.parents
    is_blocked = (os.path.exists(path) and not os.path.isfile(path)) or any(map(os.path.isfile, path.parents))
    rule = f"must be a name inside the output folder; got {output!r:.200}"
    require([("output", is_inside and not os.path.isabs(output), rule)])
    require([("output", not is_blocked, "names a folder or a device, or lies inside a file")])
    return str(path.relative_to(folder))

"""`omni speak --batch`: a file for each line of JSON."""

import asyncio
import hashlib
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from omni_core import ConfigError, InvalidRequestError, OmniError, SamplingParams
from omni_core.request import Clip
from omni_entrypoints import long_text, progress
from omni_entrypoints.async_omni import AsyncOmni
from omni_entrypoints.audio.writer import Form
from omni_entrypoints.cli import journal, texts
from omni_entrypoints.cli.engine import rehearse, speaking
from omni_entrypoints.cli.record import format_of, write
from omni_entrypoints.options import translate
from omni_entrypoints.server.body import require
from omni_entrypoints.server.speech_body import (
    OPENAI_MODELS,
    Fields,
    Item,
    LoadClip,
    clips,
    parse,
    to_request,
)

AT_ONCE = 64
MAX_LISTED = 20
log = logging.getLogger("omni")


class Line(Item, kw_only=True):
    output: str


@dataclass
class Task:
    number: int
    line: Line
    name: str
    """Of its file, from the output folder."""
    form: Form
    source: str
    """A digest of all that the file is made from."""


class Faults:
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

    def settle(self, outcome: str = "Nothing was spoken") -> None:
        if self._found:
            listed = [f"{self._path}, line {n}: {cause}" for n, cause in sorted(self._found)[:MAX_LISTED]]
            raise ConfigError("\n".join([f"{outcome}. Lines that failed: {len(self._found)}.", *listed]))


def speak_batch(model: str, keywords: Mapping[str, Any], path: Path, defaults: Fields, folder: Path) -> None:
    folder, faults = Path(os.path.realpath(folder.expanduser())), Faults(path)
    deployment, options = translate(keywords)
    tasks = asyncio.run(_read(path, model, defaults, folder, faults))
    faults.settle()
    if not tasks:
        raise ConfigError(f'{str(path)!r} is empty. Give lines like {{"input": "Hi.", "output": "hi.wav"}}.')
    with journal.opened(folder) as written:
        if due := [task for task in tasks if task.source not in written.sources(task.name)]:
            with speaking(model, deployment, options, answers=False) as engine:
                asyncio.run(_speak(engine, due, written, faults))
    faults.settle("The other files were written; run the command again for the rest")
    print(f"Files written: {len(due)}. Already there: {len(tasks) - len(due)}.", file=sys.stderr)


async def _read(path: Path, model: str, defaults: Fields, folder: Path, faults: Faults) -> list[Task]:
    """Check all that needs no model."""
    tasks: dict[str, Task] = {}
    load = _loader()
    for number, text in texts.lines(path):
        with faults.at(number):
            line = _located(_parse(text), path.expanduser().parent).over(defaults)
            name = _name(line.output, folder)
            form = line.form(suffix := format_of(Path(line.output)))
            twin = tasks.get(name.casefold())
            require(
                [
                    ("output", twin is None, f"is that of line {twin and twin.number} too"),
                    ("response_format", form.format == suffix, f"contradicts the output's .{suffix}"),
                    ("model", line.model in (None, model, *OPENAI_MODELS), "is not that of --model"),
                ]
            )
            long_text.check(line.input)
            speech = (await to_request(line, line.input, [SamplingParams(max_tokens=None)], load)).speech
            assert speech is not None
            tasks[name.casefold()] = Task(number, line, name, form, _digest(model, line, speech.ref_audio))
    return list(tasks.values())


async def _speak(engine: AsyncOmni, tasks: list[Task], written: journal.Journal, faults: Faults) -> None:
    load, sampling, queue = _loader(), engine.default_sampling_params_list, iter(tasks)
    for task in tasks:  # The plans are not kept: each may hold a clip.
        with faults.at(task.number):
            await rehearse(engine, await to_request(task.line, task.line.input, sampling, load))
    faults.settle()
    for task in tasks:
        written.discard(task.name)

    async def work(advance: Callable[[], None]) -> None:
        for task in queue:
            draft = written.drafts / str(task.number)
            with faults.at(task.number):
                request = await to_request(task.line, task.line.input, sampling, load)
                _, cut_off = await write(engine, request, task.form, draft)
                written.finish(draft, task.name, task.source)
                if cut_off:
                    log.warning("%r was cut off at its length limit. Raise max_new_tokens.", task.name)
            advance()

    with progress.batch(len(tasks), True) as advance:
        await asyncio.gather(*(work(advance) for _ in range(AT_ONCE)))


def _parse(text: str) -> Line:
    """A line is the body of a speech request with one more field, so the server's parser reads it."""
    try:
        return parse(text.encode(), Line)
    except InvalidRequestError as error:
        raise ConfigError(re.sub("^The body", "It", str(error).removeprefix("Bad request body: "))) from None


def _digest(model: str, line: Line, clip: Clip | None) -> str:
    """Fields that are unset do not count, since a release may add some."""
    given = {key: value for key, value in asdict(line).items() if value is not None} | {"model": model}
    if clip:  # By its sound, wherever the file lies.
        transcript = line.references[0].text if line.references else None
        given |= {"ref_audio": hashlib.sha256(clip.samples.tobytes()).hexdigest(), "references": transcript}
    return hashlib.sha256(msgspec.json.encode(given)).hexdigest()


def _loader() -> LoadClip:
    return lru_cache(16)(lambda url: asyncio.ensure_future(clips(None)(url)))


def _located(line: Line, folder: Path) -> Line:
    """A clip's path counts from the batch file's folder."""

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
    is_blocked = os.path.isdir(path) or any(map(os.path.isfile, path.parents))
    require(
        [
            (
                "output",
                is_inside and not os.path.isabs(output),
                f"must be a name inside the output folder; got {output!r:.200}",
            ),
            ("output", not is_blocked, "names a folder, or lies inside a file"),
        ]
    )
    return str(path.relative_to(folder))

"""`omni speak --batch`: a file for each line of JSON."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from omni_core import ConfigError
from omni_core.orchestrator.plan.spec import EngineSpec
from omni_entrypoints.audio.writer import AudioFormat, Writer
from omni_entrypoints.cli import signals
from omni_entrypoints.cli.speak import journal
from omni_entrypoints.cli.speak.batch_file import LineErrors, Task, clip_loader, read_tasks
from omni_entrypoints.cli.speak.journal import Fingerprints, Journal, Source
from omni_entrypoints.cli.speak.record import dry_run, needed_stages, speech_engine, write
from omni_entrypoints.config.options import translate
from omni_entrypoints.config.resolve import fit
from omni_entrypoints.engine import progress
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.server.speech.body import Fields, to_request
from omni_models.processing.speech.plain import has_speech

AT_ONCE = 64
SILENCE_SECONDS = 0.5
"""The length of the silence written for a line with nothing to say, such as `* * *`."""
log = logging.getLogger("omni")


def speak_batch(
    model: str, keywords: Mapping[str, Any], path: Path, defaults: Fields, folder: Path, overwrite: bool
) -> None:
    folder, errors = Path(os.path.realpath(os.path.expanduser(folder))), LineErrors(path)
    deployment, options = translate(keywords)
    tasks = read_tasks(path, model, defaults, folder, errors)
    with journal.opened(folder) as written:
        batch = Batch(tasks, written, errors, overwrite)
        batch.check_outputs()
        with progress.downloads():
            engine_spec = EngineSpec.fetch(
                model, needed_stages(deployment, answers=False), partial(fit, model, options)
            )
        batch.find_due(Fingerprints(engine_spec, options.custom_voice_dir, written.checksum))
        try:
            if batch.due:
                with (
                    speech_engine(model, deployment, options, answers=False) as engine,
                    written.drafts() as drafts,
                ):
                    asyncio.run(batch.speak(engine, drafts))
        except signals.Stopped:
            print(f"Stopped. {batch.summary()} Run the command again for the rest.", file=sys.stderr)
            raise
        errors.raise_if_any(f"{batch.summary()} Run the command again for the rest")
        print(batch.summary(), file=sys.stderr)


class Batch:
    """One run of a batch. It removes no file: an outdated one stays until its successor is whole."""

    def __init__(self, tasks: list[Task], written: Journal, errors: LineErrors, overwrite: bool) -> None:
        self.due: list[tuple[Task, Source]] = []
        self._tasks, self._journal, self._errors, self._overwrite = tasks, written, errors, overwrite
        self._done: set[str] = set()

    def check_outputs(self) -> None:
        for task in self._tasks:
            with self._errors.at(task.number):
                self._require_replaceable(task)
        self._errors.raise_if_any()

    def find_due(self, fingerprints: Fingerprints) -> None:
        for task in self._tasks:
            with self._errors.at(task.number):
                source = Source(task.digest, fingerprints.of(task.voice))
                if not self._journal.is_current(task.name, source):
                    self.due.append((task, source))
        self._errors.raise_if_any()

    async def speak(self, engine: Engine, drafts: Path) -> None:
        load, sampling, queue = clip_loader(), engine.default_sampling_params_list, iter(self.due)
        wordless = set()
        for task, _ in self.due:  # The plans are not kept: each may hold a clip.
            await asyncio.sleep(0)  # Lets a signal through.
            if not has_speech(task.line.input):
                wordless.add(task.number)
            with self._errors.at(task.number):
                # A wordless line still has its other fields checked.
                text = "Hello." if task.number in wordless else task.line.input
                await dry_run(
                    engine, await to_request(task.line, text, sampling, engine.pipeline.reader, load)
                )
        self._errors.raise_if_any()
        if wordless:
            log.warning("Lines with nothing to say, which give silence: %.200s", str(sorted(wordless))[1:-1])

        async def make(task: Task, file: IO[bytes]) -> None:
            if task.number in wordless:
                return await _write_silence(task.form, engine.pipeline.sample_rate, file)
            request = await to_request(task.line, task.line.input, sampling, engine.pipeline.reader, load)
            if (await write(engine, request, task.form, file)).cut_off:
                log.warning("%r was cut off at its length limit. Raise max_new_tokens.", task.name)

        async def work(advance: Callable[[], None]) -> None:
            for task, source in queue:
                draft = drafts / str(task.number)
                with self._errors.at(task.number):
                    with draft.open("wb") as file:
                        await make(task, file)
                    await asyncio.to_thread(self._finish, draft, task, source)
                draft.unlink(missing_ok=True)
                advance()

        with progress.batch(len(self.due), True) as advance:
            await asyncio.gather(*(work(advance) for _ in range(AT_ONCE)))

    def summary(self) -> str:
        line = f"Files written: {len(self._done)}. Already there: {len(self._tasks) - len(self.due)}."
        if left := [task.name for task, _ in self.due if task.name not in self._done]:
            old = sum(map(self._journal.exists, left))
            line += f" Still old: {old}. Missing: {len(left) - old}."
        return line

    def _finish(self, draft: Path, task: Task, source: Source) -> None:
        self._require_replaceable(task)  # Again: the user may have saved a file there in the meantime.
        self._journal.finish(draft, task.name, source)
        self._done.add(task.name)

    def _require_replaceable(self, task: Task) -> None:
        if not self._overwrite and self._journal.exists(task.name) and not self._journal.wrote(task.name):
            raise ConfigError(
                f"{task.name!r} exists, and no batch wrote it or it has been edited since. Move it away, "
                "remove its line, or replace it with --overwrite."
            )


async def _write_silence(form: AudioFormat, rate: int, file: IO[bytes]) -> None:
    async def chunks() -> AsyncIterator[np.ndarray]:
        yield np.zeros(round(SILENCE_SECONDS * rate), np.float32)

    await Writer(form, rate).save(chunks(), file)

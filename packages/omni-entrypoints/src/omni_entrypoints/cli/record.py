"""Runs one prompt into an audio file, for `omni chat` and `omni speak`."""

import asyncio
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from omni_core import ConfigError, Deployment, SamplingParams, UnavailableError
from omni_core.outputs import Audio, Text
from omni_core.request import Request
from omni_entrypoints import progress
from omni_entrypoints.async_omni import AsyncOmni
from omni_entrypoints.audio.encode import ENCODERS
from omni_entrypoints.call import join
from omni_entrypoints.media.loader import Loader
from omni_entrypoints.options import FrontOptions, translate
from omni_entrypoints.prompts import Prompt, stage_sampling, to_request

log = logging.getLogger("omni")


def record(
    model: str,
    keywords: Mapping[str, Any],
    prompt: Prompt,
    sampling: dict[str, int],
    path: Path,
    limit_flag: str,
) -> None:
    """Whatever can fail without the model fails before it loads."""
    encoder = ENCODERS.get(path.suffix[1:].lower())
    if encoder is None:
        raise ConfigError(
            f"Cannot tell the format of {str(path)!r}: end its name in .{', .'.join(ENCODERS)}."
        )
    with _draft(path):
        pass
    deployment, options = translate(keywords)
    request = asyncio.run(
        to_request(prompt, stage_sampling(sampling, [SamplingParams()]), Loader(deployment))
    )
    with _Engine(model, _narrowed(deployment, request), options) as engine:
        if not any(stage.output == "audio" for stage in engine._pipeline.stages):
            raise ConfigError(f"{model!r} makes no audio as it was started. Choose a model that speaks.")
        request.sampling = stage_sampling(sampling, engine.default_sampling_params_list)
        text, audio, cut_off = asyncio.run(_run(engine, request))
    data = encoder(engine._pipeline.sample_rate).whole(audio.samples)
    with _draft(path) as (draft, target):
        draft.write_bytes(data)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    if request.speech is None:
        print(text.strip(), flush=True)
    if cut_off:
        log.warning("The output was cut off at its length limit. Raise %s.", limit_flag)


class _Engine(AsyncOmni):
    def __init__(self, model: str, deployment: Deployment, options: FrontOptions) -> None:
        self._start(model, deployment, options)


def _narrowed(deployment: Deployment, request: Request) -> Deployment:
    """Tells the family that this is the only request, so that it loads no more than that needs."""
    limits = dict(deployment.limit_mm_per_prompt)
    if not request.audio and not request.videos:
        limits.setdefault("audio", 0)
    return replace(deployment, speech_only=request.speech is not None, limit_mm_per_prompt=limits)


async def _run(engine: AsyncOmni, request: Request) -> tuple[str, Audio, bool]:
    text, chunks, seconds = "", [], 0.0
    with engine._call() as call, progress.activity() as show:
        show("Generating")
        await call.start(request)
        async for _, chunk in call:
            if isinstance(chunk, Text):
                text += chunk.text
            elif isinstance(chunk, Audio):
                chunks.append(chunk)
                seconds += len(chunk.samples) / engine._pipeline.sample_rate
                show(f"Generating: {seconds:.1f} s of audio")
        if not call.complete:
            raise UnavailableError("The request was aborted before its end, so nothing was written.")
    return text, join(chunks), any(end.reason == "length" for end in call.numbered.values())


@contextmanager
def _draft(path: Path) -> Iterator[tuple[Path, Path]]:
    """A place to write beside `path`, and the file that the draft is to replace in one step."""
    target = Path(os.path.realpath(path.expanduser()))
    try:
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise ConfigError(
                f"Cannot write {str(path)!r}: it is not a writable file. Choose another --output."
            )
        with tempfile.TemporaryDirectory(prefix=".omni-", dir=target.parent) as folder:
            yield Path(folder, target.name), target
    except OSError as error:
        raise ConfigError(f"Cannot write {str(path)!r}: {error.strerror}. Choose another --output.") from None

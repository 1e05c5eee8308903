"""The engine of a command that writes speech."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from omni_core import ConfigError, Deployment
from omni_core.request import Plan, Request
from omni_entrypoints import long_text
from omni_entrypoints.async_omni import AsyncOmni
from omni_entrypoints.options import FrontOptions


@contextmanager
def speaking(
    model: str, deployment: Deployment, options: FrontOptions, *, answers: bool, hears: bool = False
) -> Iterator[AsyncOmni]:
    """It loads nothing that only serves to answer or to hear, unless it is to."""
    limits = dict(deployment.limit_mm_per_prompt)
    if not hears:
        limits.setdefault("audio", 0)
    narrowed = replace(deployment, speech_only=not answers, limit_mm_per_prompt=limits)
    with AsyncOmni._translated(model, narrowed, options) as engine:
        if not any(stage.output == "audio" for stage in engine._pipeline.stages):
            raise ConfigError(
                f"{model!r} cannot speak: it has no stage that makes audio, or a flag left that out. "
                "Choose a model that speaks, such as 'cascade'."
            )
        yield engine


async def rehearse(engine: AsyncOmni, request: Request) -> Plan:
    """Raises what starting the request would, and starts nothing."""
    return long_text.begin(engine._orchestrator, await engine._voices.resolve(request))[0]

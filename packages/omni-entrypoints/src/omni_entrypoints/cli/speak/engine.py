"""The engine of a command that writes speech."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from omni_core import ConfigError, Deployment
from omni_core.request import Plan, Request
from omni_entrypoints.cli import signals
from omni_entrypoints.config.options import FrontendOptions
from omni_entrypoints.engine import segments
from omni_entrypoints.engine.engine import Engine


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

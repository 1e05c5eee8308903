"""The thinker: its files, its stage, and its planning from messages and the listener's transcripts.

The stage is named "thinker". It is sent each clip's transcript as `TextChunk`s, and sends its prose as such.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from omni_core.deployment import Deployment
from omni_core.errors import ConfigError
from omni_core.pipeline import Files, StageSpec, deferred
from omni_core.request import Plan, Request
from omni_models.cascade.parts import SAMPLING
from omni_models.remote import is_url, remote_spec
from omni_models.remote.server import ChatServer
from omni_models.text import fetch_thinker, thinker_spec
from omni_models.text.config import read_thinker


class Planner(Protocol):
    """The thinker's side of the cascade's `Processor`, whose properties these are."""

    @property
    def tokenizer(self) -> object: ...

    @property
    def calls_tools(self) -> bool: ...

    @property
    def prefills(self) -> bool: ...

    def plan(self, request: Request, max_model_len: int, output: bool) -> Plan:
        """A plan with the thinker's leg alone. The listener will send the words of `request.audio`."""


@dataclass(frozen=True)
class Thinker:
    stage: StageSpec
    planner: Callable[[], Planner]


def fetch_files(model: str, deployment: Deployment) -> Files:
    if not is_url(model):
        return fetch_thinker(model, deployment)
    ChatServer(model)  # A bad URL is refused before anything is loaded.
    if deployment.revision or deployment.tokenizer:
        raise ConfigError("revision and tokenizer do not apply to a thinker at a URL. Remove them.")
    return {}


def read(model: str, files: Files, deployment: Deployment) -> Thinker:
    if is_url(model):
        planner = deferred("omni_models.cascade.remote_thinking:RemoteThinking", model, deployment)
        return Thinker(remote_spec(model), planner)
    config = read_thinker(files, deployment)
    planner = deferred("omni_models.cascade.thinking:Thinking", config, deployment)
    return Thinker(thinker_spec(config, SAMPLING.clone()), planner)

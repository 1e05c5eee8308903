"""Plans a remote thinker's work: a chat request's body, with a place for each clip's transcript."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from omni_core.deployment import Deployment
from omni_core.errors import InvalidRequestError
from omni_core.request import Leg, Plan, Request
from omni_models.cascade.thinking import TRANSCRIPT, conversation
from omni_models.processing.chat import prompt_field
from omni_models.processing.validate import check_unicode
from omni_models.remote.body import chat_body
from omni_models.remote.client import only_model
from omni_models.remote.messages import RemoteInput
from omni_models.remote.server import ChatServer

DEFAULT_CONTEXT = 8192
BYTES_PER_TOKEN = 3
"""A low estimate, for any language."""


class RemoteThinking:
    tokenizer, calls_tools, prefills = None, True, False

    def __init__(self, url: str, deployment: Deployment) -> None:
        self._template_kwargs = deployment.default_chat_template_kwargs
        self._context = deployment.options("thinker", 0).max_model_len or DEFAULT_CONTEXT
        with ThreadPoolExecutor(1) as thread:  # This thread may be running an event loop.
            self._model = (
                deployment.remote_model or thread.submit(asyncio.run, only_model(ChatServer(url))).result()
            )

    def plan(self, request: Request, max_model_len: int, output: bool) -> Plan:
        if (field := prompt_field(request) or "prompt") == "prompt_token_ids":
            raise InvalidRequestError("A remote thinker takes no token ids. Send text or messages.", field)
        turns, question_clips = conversation(request, field)
        body = chat_body(request, turns, self._model, self._template_kwargs)
        check_unicode(body, field)
        asked = RemoteInput(around=tuple(body.split(TRANSCRIPT)), question_clips=question_clips)
        share = len(body.encode()) / BYTES_PER_TOKEN / self._context
        return Plan(legs=[Leg("thinker", asked, request.sampling[0], output)], context_share=share)

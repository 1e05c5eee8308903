"""`POST /tokenize` and `POST /detokenize`."""

from typing import Annotated, Any

import msgspec

from omni_core import InvalidRequestError
from omni_core.request import Request
from omni_entrypoints.api import tokenization
from omni_entrypoints.api.tokenization import MAX_CHARACTERS
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.inputs.chat import Turns, to_messages, to_tools, with_system
from omni_entrypoints.server.context import ServerContext, require_thinker
from omni_entrypoints.server.http.body import read, require
from omni_entrypoints.server.http.endpoint import Reply, send_json
from omni_entrypoints.server.text.chat_body import Tools
from omni_entrypoints.threads import PER_BYTE, PER_CHARACTER, PER_TOKEN, characters, offload, planning_seconds

MAX_TOKENS = 1 << 18
"""The most tokens to detokenize, or in messages with media."""
MAX_TEXT_TOKENS = 8 * MAX_CHARACTERS
"""The token limit for text. It is more than `MAX_CHARACTERS` can give, so it refuses nothing."""


class TokenizeBody(msgspec.Struct, forbid_unknown_fields=True):
    model: str | None = None
    prompt: str | None = None
    messages: Turns | None = None
    tools: Tools | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(msgspec.Struct, forbid_unknown_fields=True):
    tokens: Annotated[list[int], msgspec.Meta(max_length=MAX_TOKENS)]
    model: str | None = None


async def tokenize(context: ServerContext, data: bytes, reply: Reply) -> None:
    engine = context.engine
    body = await read(data, TokenizeBody)
    context.model(body.model)
    chat_only = ("tools", "mm_processor_kwargs", "chat_template_kwargs", "add_generation_prompt")
    require([("prompt", (body.prompt is None) != (body.messages is None), "or messages is needed, not both")])
    if body.prompt is not None:
        require((name, not getattr(body, name), "goes with messages") for name in chat_only)
        ids = await encode(engine, body.prompt, body.add_special_tokens is not False)
    else:
        ids = await _encode_chat(context, body, len(data))
    names = None
    if body.return_token_strs:
        names = await offload(len(ids) * PER_TOKEN, (await _tokenizer(engine)).convert_ids_to_tokens, ids)
    max_model_len = engine.orchestrator.max_model_len[engine.pipeline.numbered[0].name]
    result = {"count": len(ids), "max_model_len": max_model_len, "tokens": ids, "token_strs": names}
    await send_json(reply, result)


async def detokenize(context: ServerContext, data: bytes, reply: Reply) -> None:
    engine = context.engine
    body = await read(data, DetokenizeBody)
    context.model(body.model)
    tokenizer = await _tokenizer(engine)

    def decode() -> str:
        # A model's vocabulary may be padded with ids that have no text, and it may write them.
        if wrong := [token for token in body.tokens if not 0 <= token < 2**31]:
            raise InvalidRequestError(f"tokens holds {wrong[0]}, which is no token's id.", "tokens")
        return tokenizer.decode(body.tokens)

    await send_json(reply, {"prompt": await offload(len(body.tokens) * PER_TOKEN, decode)})


async def encode(engine: Engine, text: str, add_special_tokens: bool) -> list[int]:
    rule = f"has {len(text)} characters, and the limit is {MAX_CHARACTERS}"
    require([("prompt", len(text) <= MAX_CHARACTERS, rule)])
    tokenizer = await _tokenizer(engine)
    return await offload(len(text) * PER_CHARACTER, tokenization.encode, tokenizer, text, add_special_tokens)


async def _encode_chat(context: ServerContext, body: TokenizeBody, size: int) -> list[int]:
    """The ids that the chat route would give the thinker, media included. `size` is the body's."""
    engine, settings = context.engine, context.settings
    require_thinker(engine)
    await context.fill_transcripts(body.messages or [])
    require([("add_special_tokens", not body.add_special_tokens, "is for prompt: the template adds its own")])
    messages, items = await offload(size * PER_BYTE, to_messages, body.messages or [])
    request = Request(
        sampling=engine.default_sampling_params_list,
        messages=messages,
        tools=to_tools(body.tools or []),
        mm_processor_kwargs=body.mm_processor_kwargs or {},
        chat_template_kwargs=body.chat_template_kwargs or {},
        modalities=engine.default_modalities,  # A talker's context may bound the media too.
    )
    count = characters(request)
    rule = f"and tools have {count} characters, and the limit is {MAX_CHARACTERS}"
    require([("messages", count <= MAX_CHARACTERS, rule)])
    await engine.media.fill(request, items, settings.access)
    orchestrator, request = engine.orchestrator, with_system(engine.pipeline.system_prompt, request)
    engine.pipeline.check(request)
    # Beyond the context too, since a client counts tokens to learn whether a prompt fits.
    limit, contexts = MAX_TOKENS if items else MAX_TEXT_TOKENS, orchestrator.max_model_len
    ids = await offload(planning_seconds(request), orchestrator.processor.tokenize, request, contexts, limit)
    require([("messages", bool(ids), "hold audio, whose tokens this model knows only once it has listened")])
    if body.add_generation_prompt is False:
        variables = orchestrator.deployment.default_chat_template_kwargs | request.chat_template_kwargs
        ids = ids[: len(ids) - await offload(0, _opening_length, await _tokenizer(engine), variables)]
    return ids


def _opening_length(tokenizer: Any, variables: dict[str, Any]) -> int:
    """The tokens with which the template opens an answer."""
    turns = [{"role": "user", "content": "Hello."}]
    closed, opened = (
        tokenizer.apply_chat_template(turns, add_generation_prompt=opens, return_dict=False, **variables)
        for opens in (False, True)
    )
    return len(opened) - len(closed)


async def _tokenizer(engine: Engine) -> Any:
    if (tokenizer := await engine.get_tokenizer()) is None:
        raise InvalidRequestError("This model has no tokenizer.", "model")
    return tokenizer

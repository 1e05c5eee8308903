"""`POST /v1/chat/completions/render`: a chat request, as the body for `/inference/v1/generate`."""

import msgspec

from omni_entrypoints.inputs.chat import to_messages, with_system
from omni_entrypoints.server.context import ServerContext, require_thinker
from omni_entrypoints.server.http.body import read, require
from omni_entrypoints.server.http.endpoint import Reply, send_json
from omni_entrypoints.server.rollouts.features import Features
from omni_entrypoints.server.text.chat_body import ChatBody, to_request
from omni_entrypoints.threads import PER_BYTE, offload, planning_seconds

INSTEAD = "cannot be rendered. For its ids, send the chat with return_token_ids, or to /tokenize"


async def render(context: ServerContext, data: bytes, reply: Reply) -> None:
    engine = context.engine
    body = await read(data, ChatBody)
    model = context.model(body.model, body.lora_scale).name
    require_thinker(engine)
    require([("modalities", body.modalities in (None, ["text"]) and not body.audio, f"with audio {INSTEAD}")])
    await context.fill_transcripts(body.messages)
    _, items = await offload(len(data) * PER_BYTE, to_messages, body.messages)
    require((item.field, item.kind == "image", INSTEAD) for item in items)
    require([("mm_processor_kwargs", not (items and body.mm_processor_kwargs), INSTEAD)])
    body.modalities = ["text"]
    request = with_system(engine.pipeline.system_prompt, await to_request(body, body.messages, context))
    is_bound = any(tool.forced or tool.definition["function"].get("strict") for tool in request.tools)
    require([("tools", not is_bound, f"with a forced or strict call {INSTEAD}")])
    plan = await offload(planning_seconds(request), engine.orchestrator.plan, request)
    features = None
    if items:
        image_token = (await engine.get_tokenizer()).image_token_id
        features = await offload(len(data) * PER_BYTE, Features.of, items, plan.prompt_token_ids, image_token)
    # Not only what differs from the class's defaults: the other route's are the model's.
    sampling = msgspec.structs.asdict(request.sampling[0])
    rendered = {
        "token_ids": plan.prompt_token_ids,
        "features": features,
        "sampling_params": {key: value for key, value in sampling.items() if value is not None},
        "model": model,
    }
    passed_on = ("stream", "stream_options", "return_token_ids", "lora_scale", "cache_salt")
    await send_json(reply, rendered | {name: getattr(body, name) for name in passed_on})

"""The fields that the routes for images and video share, and their translation into a `Request`."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, TypeVar

import msgspec
from starlette.types import Scope

from omni_core import InvalidRequestError
from omni_core.adapters import LoraInfo
from omni_core.request import Lora, Request
from omni_entrypoints.images.mask import Mask
from omni_entrypoints.images.request import joined, read_size, to_request
from omni_entrypoints.inputs.media.loader import Item
from omni_entrypoints.inputs.validate import check_depth
from omni_entrypoints.server.context import JSON, ServerContext
from omni_entrypoints.server.http.body import Ignored, decode, read, require, unsupported
from omni_entrypoints.server.http.form import read_form

T = TypeVar("T", bound=msgspec.Struct)
MAX_JSON = 1 << 16
Extra = Annotated[dict[str, Any], msgspec.Meta(max_length=64)]


class Parameters(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The fields that are passed on under their own names. Null counts as left out."""

    negative_prompt: str | None = None
    width: int | None = None
    height: int | None = None
    num_outputs_per_prompt: int | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    guidance_scale_2: float | None = None
    true_cfg_scale: float | None = None
    strength: float | None = None
    seed: int | None = None
    generator_device: str | None = None
    flow_shift: float | None = None
    boundary_ratio: float | None = None
    layers: int | None = None
    resolution: int | None = None


class Adapter(msgspec.Struct, forbid_unknown_fields=True):
    """A loaded adapter, in any of vLLM-Omni's spellings. A path is never opened."""

    name: str | None = None
    lora_name: str | None = None
    adapter: str | None = None
    scale: float | None = None
    lora_scale: float | None = None
    path: str | None = None
    lora_path: str | None = None
    local_path: str | None = None
    int_id: Ignored = None
    lora_int_id: Ignored = None

    def find(self, loaded: Mapping[str, LoraInfo]) -> Lora:
        name, path = (
            self.name or self.lora_name or self.adapter,
            self.path or self.lora_path or self.local_path,
        )
        info = loaded.get(name or "")
        if not info or (path and os.path.abspath(path) != os.path.abspath(info.path or "")):
            raise InvalidRequestError(
                "lora must name one of the adapters in /v1/models, with no other path than that one's. "
                "Give the server its adapters with --lora-modules.",
                "lora",
            )
        return Lora(info.name, self.lora_scale if self.scale is None else self.scale)


class DiffusionBody(Parameters, kw_only=True):
    model: str | None = None
    lora: Adapter | str | None = None
    lora_scale: float | None = None
    size: str | None = None
    extra_params: Extra | str | None = None

    user: Ignored = None
    safety_identifier: Ignored = None
    return_stage_metrics: Ignored = None
    vae_use_slicing: Ignored = None

    vae_use_tiling: Annotated[bool | None, unsupported(False, advice="it is a flag of the server")] = None
    bot_task: Annotated[Any, unsupported()] = None
    system_prompt: Annotated[Any, unsupported()] = None
    use_system_prompt: Annotated[Any, unsupported()] = None

    @property
    def parameters(self) -> dict[str, Any]:
        named = {name: getattr(self, name) for name in Parameters.__struct_fields__}
        return joined(named, read_size(self.size), from_json(self.extra_params, Extra, "extra_params") or {})

    async def request(
        self,
        context: ServerContext,
        more: Mapping[str, Any],
        items: Sequence[Item] = (),
        mask: Mask | None = None,
    ) -> Request:
        """`more` has the parameters that the route spells in its own way."""
        engine, given = context.engine, joined(self.parameters, more)
        _, lora = context.model(self.model, self.lora_scale)
        if adapter := from_json(self.lora, Adapter, "lora"):
            require([("lora", lora is None, "cannot be given beside an adapter as model, or lora_scale")])
            lora = adapter.find(engine.orchestrator.loras)
        request = await to_request(engine.pipeline, engine.media, given, items, mask, context.settings.access)
        request.lora = lora
        return request


class ImageUrl(msgspec.Struct, forbid_unknown_fields=True):
    image_url: str | None = None
    file_id: Annotated[Any, unsupported(advice="the server keeps no files, so send image_url")] = None


def source_of(given: bytes | str | ImageUrl, field: str) -> bytes | str:
    if not isinstance(given, ImageUrl):
        return given
    if given.image_url is None or given.file_id is not None:
        raise InvalidRequestError(f"{field} needs an image_url, and no file_id.", field)
    return given.image_url


def from_json(value: object, kind: Any, field: str) -> Any:
    """A field's value. In a form, an object is JSON text."""
    if not isinstance(value, str):
        return value
    require([(field, len(value) <= MAX_JSON or kind is ImageUrl, f"may have {MAX_JSON} characters")])
    try:
        parsed = msgspec.json.decode(value, type=kind)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{field} must be a JSON object: {error!s:.200}.", field) from None
    check_depth(parsed, field)
    return parsed


async def read_form_or_json(data: bytes, scope: Scope, kind: type[T]) -> T:
    """OpenAI's SDKs send a form if there is a file, and may send JSON if there is none."""
    if dict(scope["headers"]).get(b"content-type", b"").lower().startswith(JSON.encode()):
        return await read(data, kind, partial(decode, strict=False))
    return await read(data, kind, lambda data, kind: read_form(data, scope, kind))

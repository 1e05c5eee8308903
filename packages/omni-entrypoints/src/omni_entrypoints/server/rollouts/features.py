"""The `features` that carry a rendered chat's images to `/inference/v1/generate`.

vLLM's hold its processor's tensors. These hold the images themselves, so that a request's images are read
under the rules of every other route. Clients pass them on unopened.
"""

import hashlib
import itertools
from typing import Annotated, Literal, Self

import msgspec

from omni_core import InvalidRequestError
from omni_core.request import Request
from omni_entrypoints.inputs.media.loader import Item
from omni_entrypoints.server.context import ServerContext
from omni_entrypoints.server.http.body import Ignored, require

NOT_OURS = "features must come from this server's /v1/chat/completions/render."


class _Image(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    url: str
    max_pixels: Annotated[int, msgspec.Meta(ge=1 << 10, le=1 << 30)] | None


class Placeholder(msgspec.Struct, forbid_unknown_fields=True):
    offset: Annotated[int, msgspec.Meta(ge=0)]
    length: Annotated[int, msgspec.Meta(ge=1)]


class Features(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    mm_placeholders: dict[Literal["image"], list[Placeholder]]
    kwargs_data: dict[Literal["image"], list[str]]
    mm_hashes: Ignored = None

    @classmethod
    def of(cls, items: list[Item], ids: list[int], image_token: int) -> Self:
        places, offset = [], 0
        for token, run in itertools.groupby(ids):
            length = len([*run])
            places += [Placeholder(offset, length)] if token == image_token else []
            offset += length
        data = [msgspec.json.encode(_Image(item.source, item.max_pixels)) for item in items]
        return cls(
            mm_placeholders={"image": places},
            kwargs_data={"image": [one.decode() for one in data]},
            mm_hashes={"image": [hashlib.sha256(one).hexdigest() for one in data]},
        )

    async def fill(self, request: Request, context: ServerContext) -> None:
        """Give a request its images, and placeholders of one token: the model lengthens them itself."""
        engine, ids = context.engine, request.prompt_token_ids or []
        try:
            images = [msgspec.json.decode(one, type=_Image) for one in self.kwargs_data.get("image", [])]
        except ValueError:
            raise InvalidRequestError(NOT_OURS, "features") from None
        short, end = list[int](), 0
        for place in self.mm_placeholders.get("image", []):
            is_inside = end <= place.offset <= len(ids) - place.length
            require([("features", is_inside, "must list placeholders in order, and inside token_ids")])
            short += ids[end : place.offset + 1]
            end = place.offset + place.length
        request.prompt_token_ids = short + ids[end:]
        items = [Item("image", one.url, f"features[{n}]", one.max_pixels) for n, one in enumerate(images)]
        await engine.media.fill(request, items, context.settings.access)

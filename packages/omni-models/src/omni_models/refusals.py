"""What several families refuse alike."""

from omni_core.deployment import Deployment
from omni_core.errors import ConfigError, InvalidRequestError
from omni_core.request import Request

_NO_KWARGS = "This model reads no mm_processor_kwargs. Leave them out."


def refuse_media(request: Request) -> None:
    for kind, items in (("image", request.images), ("video", request.videos)):
        if items:
            raise InvalidRequestError(
                f"This model takes no {kind}. Leave it out, or use Qwen3-Omni or Qwen2.5-Omni.", kind
            )
    if request.mm_processor_kwargs:
        raise InvalidRequestError(_NO_KWARGS, "mm_processor_kwargs")


def refuse_media_options(deployment: Deployment) -> None:
    if deployment.mm_processor_kwargs:
        raise ConfigError(_NO_KWARGS, "mm_processor_kwargs")


def check_unicode(text: str, field: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"{field} is not valid Unicode at character {error.start}. Send it as UTF-8.", field
        ) from None

"""`tokenization_kwargs`: how a prompt's text becomes ids, if not in the model's own way."""

from typing import Any

import msgspec

from omni_core import InvalidRequestError
from omni_core.deployment import Count
from omni_core.request import Request

MAX_CHARACTERS = 1 << 20


class Tokenization(msgspec.Struct, forbid_unknown_fields=True):
    add_special_tokens: bool = True
    truncation: bool | None = None
    """As in Transformers, `max_length` cuts unless this is false."""
    max_length: Count | None = None

    def apply(self, request: Request, tokenizer: Any) -> None:
        if request.prompt is None or tokenizer is None or len(request.prompt) > MAX_CHARACTERS:
            raise InvalidRequestError(
                f"tokenization_kwargs go with a thinker's `prompt`, of at most {MAX_CHARACTERS} characters.",
                "tokenization_kwargs",
            )
        ids = tokenizer.encode(request.prompt, add_special_tokens=self.add_special_tokens, verbose=False)
        request.prompt, request.prompt_token_ids = (
            None,
            ids if self.truncation is False else ids[: self.max_length],
        )

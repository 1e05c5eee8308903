"""Text to ids outside a processor: for `tokenization_kwargs`, `/tokenize` and `/v1/completions`."""

from typing import Any

import msgspec

from omni_core import InvalidRequestError
from omni_core.deployment import Count
from omni_core.request import Request

MAX_CHARACTERS = 1 << 20


def encode(tokenizer: Any, text: str, add_special_tokens: bool) -> list[int]:
    """`tokenizer.encode` without the offsets and token strings that it builds. They double its time, and are
    freed with the GIL held. It blocks."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or backend.truncation or backend.padding:  # Transformers' own call turns these off.
        return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
    return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


class Tokenization(msgspec.Struct, forbid_unknown_fields=True):
    """The supported keys of `tokenization_kwargs`."""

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
        ids = encode(tokenizer, request.prompt, self.add_special_tokens)
        request.prompt = None
        request.prompt_token_ids = ids if self.truncation is False else ids[: self.max_length]

"""vLLM's and vLLM-Omni's names for the dict of a prompt. Calling one makes a plain dict."""

from typing import Any, TypedDict


class OmniTextPrompt(TypedDict, total=False):
    prompt: str
    negative_prompt: str
    prompt_token_ids: list[int]
    multi_modal_data: dict[str, Any]
    mm_processor_kwargs: dict[str, Any]
    modalities: list[str]
    additional_information: dict[str, Any]


TextPrompt = TokensPrompt = OmniTokensPrompt = OmniTextPrompt

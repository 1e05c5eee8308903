"""What a worker and its grammar process say to each other."""

import msgspec

from omni_models.processing.constraints import Grammar


class Start(msgspec.Struct):
    """The process's argument."""

    tokenizer_folder: str
    vocab: int
    eos_ids: list[int]


class Orders(msgspec.Struct):
    """Each of `opened` and `tokens` gets one answer, even if its request is closed meanwhile."""

    opened: list[tuple[int, Grammar, list[int]]] = []
    """Each with its tokens so far, if another process began it."""
    tokens: list[tuple[int, int]] = []
    closed: list[int] = []


class Answers(msgspec.Struct):
    masks: list[tuple[memoryview, list[int]]] = []
    """Each with the requests that it is for. Inside a JSON string, most have the same."""
    refusals: list[tuple[int, str, str | None]] = []
    """Each is a request, an error's message and its parameter."""

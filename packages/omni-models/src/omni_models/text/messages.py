"""What the processor tells the thinker, and what crosses the edges on either side of it."""

import msgspec


class ThinkerInput(msgspec.Struct, kw_only=True):
    ids: list[int] = []
    around: tuple[str, str] | None = None
    """In place of `ids`: the prompt's text before and after the words that the stage before will send."""
    reply_prefix: str = ""
    """As in `Plan`."""


class Words(msgspec.Struct):
    text: str

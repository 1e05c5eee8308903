"""What the processor tells the thinker, and what crosses the edges on either side of it."""

import msgspec

from omni_models.processing.constraints import Constraints


class ThinkerInput(msgspec.Struct, kw_only=True):
    ids: list[int] = []
    around: tuple[str, ...] | None = None
    """In place of `ids`: the prompt's text before, between and after the transcripts of the request's clips,
    which the stage before will send."""
    question_clips: list[int] = []
    """The clips of a question without typed text. It fails unless one of them holds speech."""
    reply_prefix: str = ""
    """See `Plan.reply_prefix`."""
    constraints: Constraints | None = None


class TextChunk(msgspec.Struct):
    text: str
    clip: int = 0
    """In a transcript, the index of the clip that the text is from."""

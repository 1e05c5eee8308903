"""What the processor tells a remote thinker."""

import msgspec


class RemoteInput(msgspec.Struct, kw_only=True):
    around: tuple[str, ...]
    """The JSON body before, between and after the transcripts of the request's clips."""
    question_clips: list[int] = []
    """The clips of a question without typed text. It fails unless one of them holds speech."""

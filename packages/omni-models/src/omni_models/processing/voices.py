"""Which preset speaker a voice's name stands for: its own, "default", or one of OpenAI's."""

from collections.abc import Collection

from omni_core.errors import InvalidRequestError

ALIASES = {
    "alloy": ("vivian", "chelsie"),
    "ash": ("ryan", "ethan"),
    "ballad": ("aiden", "ethan"),
    "cedar": ("ryan", "ethan"),
    "coral": ("serena", "chelsie"),
    "echo": ("aiden", "ethan"),
    "fable": ("ryan", "ethan"),
    "marin": ("serena", "chelsie"),
    "nova": ("vivian", "chelsie"),
    "onyx": ("uncle_fu", "ethan"),
    "sage": ("sohee", "chelsie"),
    "shimmer": ("ono_anna", "chelsie"),
    "verse": ("aiden", "ethan"),
}
"""OpenAI's voices. Each is the first speaker the checkpoint has, or its default. None has a dialect."""


def preset(voice: str | None, speakers: Collection[str], default: str) -> str:
    """The speaker that `voice` names, in any case. If `default` is no speaker, the first by name is used."""
    names = {name.lower(): name for name in sorted(speakers)}
    wanted = "default" if voice is None else voice.lower()
    if wanted in names:
        return names[wanted]
    if wanted == "default":
        return names.get(default) or min(speakers)
    raise InvalidRequestError(
        f"Unknown voice {voice!r:.60}. Choose one of: default, {', '.join(names)}.", "voice"
    )


CLIENT_DEFAULT = "vivian"
"""The voice that vLLM-Omni's speech clients name in every request, also when they clone or design one."""

"""Takes out of a piece of text what is there for the eye."""

import re

_RULES = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in (
        (r"(?s)<tool_call>.*?(?:</tool_call>|\Z)", ""),
        (r"^ *```\w*\s*$", ""),
        (r"^[ \t>]*(?:#{1,6}|[-*+•])[ \t]|^[ \t>]+", ""),
        (r"!?\[([^\[\]]*)\]\([^()\s]*\)", r"\1"),
        # A star between two numbers is a product, not emphasis.
        (r"(?<=\d)( ?\*)(?= ?\d)|\*|`|~~", r"\1"),
        # Piper would also take what is in [[double brackets]] for phonemes, and control codes for commands.
        (r"[_|\\\[\]\x00-\x1f\x7f\ufeff\ufffd]", " "),
    )
]


def spoken(text: str) -> str:
    """The text without its Markdown marks; empty if no letter or digit is left."""
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return " ".join(text.split()) if any(character.isalnum() for character in text) else ""

"""Takes out of a sentence what nobody reads aloud, in any language: Markdown, emoji and decoration."""

import re
import unicodedata

from omni_models.processing.speech.markdown import strip_marks
from omni_models.processing.speech.sentences import split

_READ_SYMBOLS = "°©№℃℉♭"
"""The few of Unicode's "other symbols" that are read. The rest are emoji, dingbats and box drawing."""
_READ_PUNCTUATION = "%‰&@#§/\\"
_JOINERS = "\u200c\u200d"
"""Zero-width joiners, which are part of the spelling in Persian and the scripts of India."""
_KEYCAP = re.compile("([0-9#*])\ufe0f?\u20e3")
# Whatever asks to be drawn as an emoji, and the emoji that Unicode files under mathematics or letters.
_EMOJI = re.compile("[^©‼⁉]\ufe0f|[ℹ◻◼◽◾⤴⤵〰〽\U0001f3fb-\U0001f3ff]|[\ufe00-\ufe0f\u20e3]")
_EMOTICON = re.compile(r"(?<!\S)(?:[:;]-?[()DPp]|:'\(|:-?/|\^_?\^)(?=[\s.,!]|\Z)")
_DECORATION = re.compile(r"(?<!\w )([^\w\s.$])\1{2,}|([^\w\s.$])\2{3,}|(?<=\s)\*{3}(?!\S)|_{2,}|[•‣·](?!\d)")


def plain_text(sentence: str) -> str:
    """What there is to read in a sentence of the splitter's, on one line. Empty if there is nothing."""
    text = strip_marks(without_symbols(sentence))
    text = without_symbols(text)  # An HTML entity may stand for any character.
    text = " ".join(_DECORATION.sub(" ", _EMOTICON.sub("", text)).split())
    return text if any(map(is_read, text)) else ""


def has_speech(text: str) -> bool:
    """Whether a text of any length has a word, a number or a sign that a person would read aloud."""
    return any(plain_text(sentence.text) for sentence in split(text))


def without_symbols(text: str) -> str:
    if not text.isascii():
        text = _EMOJI.sub(" ", _KEYCAP.sub(r"\1 ", unicodedata.normalize("NFC", text)))
    return "".join(map(_kept, text))


def _kept(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Cf":
        return character if character in _JOINERS else " " * (character == "\u200b")
    if category == "So":
        is_squared_unit = "\u3300" <= character <= "\u33ff"
        return character if character in _READ_SYMBOLS or is_squared_unit else " "
    return " " if category[0] == "C" and not character.isspace() else character


def is_read(character: str) -> bool:
    is_sign = unicodedata.category(character) in ("Sm", "Sc", "So") and character not in "|~"
    return character.isalnum() or is_sign or character in _READ_PUNCTUATION

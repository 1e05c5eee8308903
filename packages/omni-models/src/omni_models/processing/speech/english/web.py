"""E-mail and web addresses, paths and file names."""

import re

from omni_models.processing.speech.abbreviations import TITLES, table
from omni_models.processing.speech.english import words
from omni_models.processing.speech.english.rules import Match, Rules
from omni_models.processing.speech.stops import STARTERS

RULES = Rules()
_MARKS = table("""
    . dot, @ at, / slash, \\ backslash, : colon, - dash, _ underscore, + plus, = equals, & and, # hash,
    ? question mark, % percent, ~ tilde, * star
""")
_SPELLED = {
    "www",
    "http",
    "https",
    "ftp",
    "io",
    "ai",
    "uk",
    "us",
    "edu",
    "eu",
    "ca",
    "de",
    "api",
    "usr",
    "py",
}
_DOMAINS = "com|org|net|edu|gov|io|ai|dev|app|info|co|uk|de|fr|ca|au|eu|me|tv"
_REST = r"(?:[^\s<>\"]*[\w/])?"


@RULES.reads(r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+")
@RULES.reads(rf"(?<![\w.@-])(?:[a-z]{{2,10}}://|www\.){_REST}")
def _address(match: Match) -> str:
    # As people do, leave out the scheme that every web address has.
    return _spell_out(re.sub(r"^https?://(?=.)|(?<=\w)/$", "", match[0]))


RULES.reads(rf"(?<![\w.@-])(?:[A-Za-z\d-]+\.)+(?:{_DOMAINS})\b(?:[/:](?=\w){_REST})?")(_address)
RULES.reads(r"(?<![^\s(\"'])(?:~|\.{1,2})?/[A-Za-z_.][\w.-]*(?:/[\w.*-]+)*(?<!\.)")(_address)
RULES.reads(r"\b[A-Z]:\\[\w\\.-]*(?<!\.)")(_address)


@RULES.reads(r"(?<![\w.])(\d{1,3}(?:\.\d{1,3}){3})(?::(\d{1,5})|/(\d\d?))?(?!\w|\.\d)")
def _ip_address(match: Match) -> str:
    parts = (words.digits(part) if len(part) == 3 else words.label(part) for part in match[1].split("."))
    port = f", port {words.label(match[2])}" if match[2] else ""
    return " dot ".join(parts) + port + (f" slash {words.cardinal(match[3])}" if match[3] else "")


@RULES.reads(r"(?<![\w.])\w+(?:\.[A-Za-z_]\w*)+")
def _dotted_name(match: Match) -> str | None:
    """A file or a name in code. Dotted letters, such as "U.S", "5p.m" or "Ph.D", are an abbreviation."""
    first, *rest = match[0].split(".")
    if all(len(part) == 1 for part in rest) and len(first.lstrip("0123456789")) <= 2:
        return None
    if (len(first) == 1 and first.isupper()) or first in TITLES:  # J.Smith
        return None
    if len(rest) == 1 and rest[0] in STARTERS:  # A space is missing after a full stop.
        return f"{first}, {rest[0]}"
    return " dot ".join([first, *map(_word, rest)])


RULES.replace(r"\*\.(?=[A-Za-z*])", " star dot ")
RULES.replace(r"(?<![^\s(\"'])\.(?=[A-Za-z]{2})", " dot ")


def _spell_out(address: str) -> str:
    return " ".join(map(_word, re.findall(r"[^\W\d_]+|\d+|\S", address)))


def _word(part: str) -> str:
    if part.isdecimal():
        return words.label(part) if len(part) != 3 else words.digits(part)
    return words.letters(part) if part.lower() in _SPELLED else _MARKS.get(part, part)

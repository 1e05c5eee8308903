"""Decides whether punctuation, or a line break, ends a sentence."""

import re
from enum import Enum, auto

from omni_models.processing.speech import abbreviations as known
from omni_models.processing.speech.abbreviations import words

OPENERS, CLOSERS = "\"'“‘«([*_`~「『（", "\"'”’»)]*_`~」』）"
WIDE_STOPS = "。！？"
STOPS = ".!?…।؟" + WIDE_STOPS

STARTERS = words("""
    A About After Again All Also Although An And Another Any Are As At Be Because Before Both But By Call Can
    Come Could Did Do Does Don't During Each Even Every Everyone Finally First For From Go Had Has Have He Her
    Here His How However I If In Instead Is It Its Just Later Let Many Maybe Meanwhile More Most My Never Next
    Nobody Not Nothing Now Of On Once One Only Or Other Others Our Please See She Should Since So Some Still
    Such Take Thank Thanks That The Their Then There These They This Those Though To Today Try Until Use Was
    We Were What When Where Which While Why With Would Yes Yet You Your
""")
"""Words that, with a capital, begin a sentence far more often than they go on with a name."""
FUNCTION_WORDS = words("""
    a an the and or but nor of to in on at by for from with as is are was were be been has have had that which
    who my your his her its our their than into about not I it you we they
""")
_GERMAN_BEFORE_ORDINALS = words("am im vom zum zur beim der die das dem den des ihr sein seit bis ab")
_AFTER_TIMES = words("Eastern Central Mountain Pacific") | {*known.MONTHS.values(), *known.WEEKDAYS.values()}
_LIST_NUMBER = re.compile(r"[\s#>*_-]*(?:(?:Step )?\d{1,3}(?:\.\d{1,2})*|[a-z]|[IVX]{1,4}|[ivx]{1,4})\.[*_]*")
_LAST_WORD = re.compile(r"(?<![^\W\d_])(?:[^\W\d_]{1,2}\.)*[^\W\d_]+(?:['’][a-z]+)?\Z")
_WORD = re.compile(r"[^\W_]+(?:'t)?\.?")


class Stop(Enum):
    """What the punctuation before a space says about the sentence."""

    GOES_ON = auto()
    ENDS = auto()
    ENDS_BEFORE_CAPITAL = auto()
    ENDS_BEFORE_STARTER = auto()
    ENDS_BEFORE_WORD = auto()
    """Any word, but no number: "No. 7"."""
    ENDS_UNLESS_YEAR = auto()
    """A clause's comma after a number: "May 3, 2025"."""


def classify(sentence: str, line: str) -> Stop:
    """The stop that `sentence` ends with. `line` is the text since the last line break."""
    bare = sentence.rstrip(CLOSERS)
    if not bare.endswith(tuple(STOPS)) or _LIST_NUMBER.fullmatch(line):
        return Stop.GOES_ON
    if bare.endswith(("..", "…")):
        return Stop.ENDS_BEFORE_CAPITAL
    if not bare.endswith("."):
        is_quoted = bare != sentence.rstrip("*_") and bare[-1] in "!?"  # "Why?" she asked.
        return Stop.ENDS_BEFORE_CAPITAL if is_quoted else Stop.ENDS
    *earlier, last = ["", *bare[:-1].split()] if bare[:-1].strip() else ["", ""]
    if last.isdecimal() and len(last) <= 2:
        # Many languages write an ordinal so.
        if earlier[-1].lower() in _GERMAN_BEFORE_ORDINALS and FUNCTION_WORDS.isdisjoint(earlier[-3:]):
            return Stop.ENDS_BEFORE_STARTER
        return Stop.ENDS_BEFORE_CAPITAL if FUNCTION_WORDS.isdisjoint(earlier) else Stop.ENDS
    match = _LAST_WORD.search(last[-24:])
    if not match or (match.start() and last[-24:][match.start() - 1] in "./@"):  # A file or a domain.
        return Stop.ENDS
    return _after_word(match[0], follows_number=any(map(str.isdecimal, earlier[-1][-1:] + last)))


def _after_word(word: str, follows_number: bool) -> Stop:
    lower = word.lower()
    if lower in known.CONNECTIVES or word == "v":
        return Stop.GOES_ON
    if word in known.TITLES or word in known.STREETS or word in ("MR", "MRS", "DR"):
        return Stop.ENDS_BEFORE_STARTER
    if lower in ("a.m", "p.m", "etc") or word in known.MONTHS or word in known.WEEKDAYS:
        return Stop.ENDS if word == "May" else Stop.ENDS_BEFORE_CAPITAL
    is_unit = len(word) == 1 and (word.islower() or word in "CFKLV")
    if follows_number and (is_unit or lower in ("in", "min", "sec", "hr", "hrs", "mins")):
        return Stop.ENDS_BEFORE_CAPITAL
    if word == "I" or word in known.STATES:
        return Stop.ENDS_BEFORE_CAPITAL
    if len(word) == 1 or "." in word or lower in known.OTHERS or lower in known.UNEXPANDED:
        has_case = word.lower() != word.upper()
        return Stop.ENDS_BEFORE_STARTER if has_case else Stop.ENDS
    if lower in known.BEFORE_NUMBERS:
        return Stop.ENDS_BEFORE_WORD
    has_no_vowel = word.isascii() and not word.isupper() and set(lower).isdisjoint("aeiouy")
    return Stop.ENDS_BEFORE_CAPITAL if has_no_vowel else Stop.ENDS


def ends_before(stop: Stop, following: str) -> bool:
    """Whether a stop that was in doubt ends its sentence, given the text up to the next space."""
    following = following.lstrip(OPENERS)
    word = match[0] if (match := _WORD.match(following)) else ""
    match stop:
        case Stop.ENDS_BEFORE_CAPITAL:
            name = word.rstrip(".")
            is_zone = name.isupper() and name.endswith(("T", "UTC")) and 1 < len(name) <= 4
            goes_on = not word or word[0].islower() or word[0].isdecimal() or name in _AFTER_TIMES
            return not (goes_on or is_zone)
        case Stop.ENDS_BEFORE_STARTER:
            return word in STARTERS or word in ("Mr.", "Mrs.", "Ms.")
        case Stop.ENDS_BEFORE_WORD:
            return not (following[:1].islower() or re.match(r"[#(+$]?\d|[A-Z]{1,3}-?\d|[IVX]{2}", following))
        case Stop.ENDS_UNLESS_YEAR:
            return not re.match(r"\d{4}\b", following)
    return stop is Stop.ENDS

"""Numbers that name something and are no amount: phone numbers, cards, versions and reference codes."""

import re

from omni_models.processing.speech.english import words
from omni_models.processing.speech.english.rules import Match, Rules, follows, precedes

RULES = Rules()
_START, _END = r"(?<![\w.$€£/-])(?<!\d,)", r"(?![\w%]|[-.,/]\d)"
_PHONE_CUES = r"(?:call|dial|text|phone|tel|fax|mobile|cell|ring|number)(?: \w+){0,2}[.:]?"
_CODE_CUES = (
    r"(?:code|pin|zip|otp|passcode|password|id|isbn|account|acct|order|invoice|ticket|tracking|serial|ref"
    r"|reference|confirmation|policy|card|ending in|ending|extension|ext|box|case"
    r"|sku|cvv|cvc|phone|text \w+ to)"
    r"\.?(?: number| no\.)?(?: is|:)? ?#?"
)


def _groups(written: str) -> str:
    said = ", ".join(map(words.digits, re.findall(r"\d+", written)))
    return "plus " * written.startswith("+") + re.sub(
        r"^one, eight zero zero(?=,|$)", "one, eight hundred", said
    )


@RULES.reads(rf"{_START}(?:\+?1[ .-]?)?(?:\(\d{{3}}\) ?|\d{{3}}[.-])\d{{3}}[ .-]\d{{4}}(?: ?x(\d+))?{_END}")
def _american_phone(match: Match) -> str:
    extension = f", extension {words.digits(match[1])}" if match[1] else ""
    return _groups(match[0].partition("x")[0]) + extension


RULES.reads(r"\b1-8\d\d-(?=[A-Z])")(lambda match: f"{_groups(match[0])}, ")


@RULES.reads(rf"{_START}\+\d{{1,3}}(?:[ .-]?\(\d{{1,4}}\))?(?:[ .-]?\d){{6,13}}{_END}")
def _international_phone(match: Match) -> str:
    return _groups(match[0])


@RULES.reads(rf"{_START}\(?\d+\)?(?:[ -]\d+){{1,7}}{_END}")
def _grouped_digits(match: Match) -> str | None:
    groups = re.findall(r"\d+", match[0])
    sizes = list(map(len, groups))
    if sum(sizes) < 7:
        return None
    if sizes == [3, 4] and "-" in match[0]:  # Or a range, such as 500-1000.
        is_range = groups[0].endswith("0") and groups[1].endswith("0")
        return _groups(match[0]) if follows(match, _PHONE_CUES) or not is_range else None
    if " " in match[0] and sizes[0] <= 3 and set(sizes[1:]) == {3} and groups[0][0] != "0":
        is_amount = groups[-1] == "000" or (sizes[0] < 3 and not follows(match, _PHONE_CUES))
        if is_amount:  # 1 250 000
            return ",".join(groups)
    is_code = (
        (len(groups) > 2 and " " not in match[0] and max(sizes) > 2)
        or (groups[0][0] == "0" and sizes[0] > 1)
        or (sizes[:3] == [4, 4, 4] and not all(group.startswith(("19", "20")) for group in groups))
        or sizes == [3, 3, 4]
        or follows(match, f"{_PHONE_CUES}|{_CODE_CUES}")
    )
    return _groups(match[0]) if is_code else None


@RULES.reads(rf"(?<![\w.$€£])(?<!\d,)\d{{3,}}{_END}")
def _code(match: Match) -> str | None:
    is_emergency = match[0] in ("911", "999", "112", "111", "988") and follows(match, r"call\w*|dial\w*")
    if precedes(match, f"{words.PLURAL}|of") or (len(match[0]) == 3 and match[0].endswith("00")):
        return None  # Order 500 units.
    is_code = follows(match, _CODE_CUES) and not follows(match, "(?:status|error|exit) code")
    return words.digits(match[0]) if is_code or is_emergency else None


@RULES.reads(r"(?<![\w.])(?:[vV](\d+(?:\.\d+)*)|(\d+(?:\.\d+){2,}|\d+(?:\.\d+)*(?=\.x\b)))(\.x\b)?(?!\d)")
def _version(match: Match) -> str | None:
    if match[0][0] == "V" and "." not in match[0]:  # A V8 engine.
        return None
    prefix = "version " if match[1] and not follows(match, "version") else ""
    return prefix + _dotted(match[1] or match[2]) + " point X" * bool(match[3])


@RULES.reads(r"(?<![\w.])\d+\.[1-9]\d(?![\w%]|\.\d)")
def _minor_version(match: Match) -> str | None:
    """Python 3.11 is "three point eleven"."""
    cues = (
        r"version|release|python|cuda|ubuntu|macos|ios|linux|kernel|node|go|rust|section|figure|fig\.|table"
    )
    return _dotted(match[0]) if follows(match, cues) else None


@RULES.reads(r"\b0x([0-9a-fA-F]+)\b")
def _hexadecimal(match: Match) -> str:
    return f"zero X {spell(match[1])}"


@RULES.reads(r"(?<!\w)#(?=\d*[a-fA-F])([0-9a-fA-F]{6})\b")
def _colour(match: Match) -> str:
    return f"hash {spell(match[1])}"


@RULES.reads(r"\b([A-Z]{2,5})((?:-\d+){2,})\b")
def _reference(match: Match) -> str:
    return f"{match[1]} {', '.join(map(words.label, match[2].split('-')[1:]))}"


def spell(code: str) -> str:
    """Each letter and digit on its own."""
    return "-".join(words.cardinal(one) if one.isdecimal() else one.upper() for one in code)


def _dotted(version: str) -> str:
    parts = version.split(".")
    return " point ".join(words.two_digits(p) if len(p) == 2 else words.label(p) for p in parts)

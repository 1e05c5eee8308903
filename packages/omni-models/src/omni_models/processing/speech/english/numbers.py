"""The numbers that no more particular rule has read: ordinals, fractions, years, labels and plain amounts."""

import re

from omni_models.processing.speech.english import words
from omni_models.processing.speech.english.codes import spell
from omni_models.processing.speech.english.rules import Match, Rules, after, before, follows, precedes

RULES = Rules()
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_LABELS = (
    r"room|suite|apartment|flight|route|highway|interstate|gate|bus|boeing|airbus|rtx|gtx|error|status|http"
    r"|status code|error code|port|form|iso|rfc|(?-i:[A-Z]+)-"
)
_COUNT_CUES = r"about|over|than|nearly|almost|around|only|least|most|some|all|plus|minus|times|equals|total:?"
_COUNTED = (
    r"(?:unit|item|page|word|mile|meter|dollar|point|vote|time|day|hour|student|user|member|case|file|line)s"
    r"|people|men|women|children|feet|copies|soldiers|calories|employees"
)


@RULES.reads(r"(?<=[\w)])(⁻?[⁰¹²³⁴-⁹]+)|\s?(?:\^|\*\*)\s?(-?\d+|\(-?\d+\))(?![.,]?\d)")
def _power(match: Match) -> str | None:
    if not re.search(r"[\w)]\Z", before(match)):
        return None
    exponent = (match[1] or match[2]).translate(_SUPERSCRIPTS).strip("()")
    if match[1] and re.search(r"[a-z]{4}\Z", before(match)):  # A footnote's mark.
        return f" {exponent}"
    return {"2": " squared", "3": " cubed"}.get(
        exponent
    ) or f" to the power of {exponent.replace('-', 'minus ')}"


RULES.reads("[⁰¹²³⁴-⁹]+")(lambda match: match[0].translate(_SUPERSCRIPTS))


@RULES.reads(rf"{words.START}({words.DECIMAL})[eE]([-+]?)(\d{{1,3}})\b")
def _scientific(match: Match) -> str:
    sign = "minus " * (match[2] == "-")
    return f"{words.amount(match[1])} times ten to the power of {sign}{words.cardinal(match[3])}"


@RULES.reads(rf"{words.START}({words.DECIMAL})(?:st|nd|rd|th|ST|ND|RD|TH)(s?)\b")
def _ordinal(match: Match) -> str | None:
    return None if "." in match[1] else words.ordinal(match[1]) + match[2]


@RULES.reads(
    rf"{words.START}(?:(\d{{1,3}})[ -])?({words.DECIMAL})/({words.DECIMAL})(ths?|nds?|rds?)?(?![\w/])"
)
def _slash(match: Match) -> str:
    whole, top, bottom, suffix = match.groups()
    if re.fullmatch(words.FRACTION, match[0]) and whole and int(top) < int(bottom):
        return words.amount(match[0])
    start = f"{whole} " if whole else ""
    if f"{top}/{bottom}" in ("24/7", "9/11", "50/50", "20/20", "60/40", "70/30", "80/20"):
        return f"{start}{words.cardinal(top)} {words.cardinal(bottom)}"
    is_proper = top.isdecimal() and bottom.isdecimal() and 0 < float(top) < float(bottom) <= 1000
    scores = r"(?:rat|scor|g[ai]ve|got|page|step|slide|pain|passed)\w*:?(?: \w+){0,2}"
    is_score = follows(match, scores) or precedes(match, "stars?|points|tests|correct")
    is_part = suffix or precedes(match, "of")
    is_usual = re.fullmatch(words.FRACTION, f"{top}/{bottom}") and bottom != "10"
    if is_proper and (is_part or (is_usual and not is_score)):
        return start + words.fraction(int(top), int(bottom))
    if after(match).lstrip().startswith(("=", "equals")):
        return f"{start}{words.amount(top)} divided by {words.amount(bottom)}"
    link = "out of" if is_score or bottom in ("5", "10", "100") else "over"
    return f"{start}{words.amount(top)} {link} {words.amount(bottom)}"


@RULES.reads(rf"{words.START}({words.DECIMAL})(M|B| ?bn|k|K)\b")
def _scaled(match: Match) -> str | None:
    """ "5M users", but not "seat 5B" or "a 4K screen"."""
    scale = {"M": "million", "K": "thousand", "k": "thousand"}.get(match[2], "billion")
    is_resolution = match[0] in ("2K", "4K", "5K", "8K", "401k", "401K")
    is_count = (
        "." in match[1] or match[2].endswith(("bn", "M")) or precedes(match, f"{words.PLURAL}|parameter")
    )
    return f"{words.amount(match[1])} {scale}" if is_count and not is_resolution else None


RULES.replace(r"\b(40[13])\(([kb])\)", r"\1\2")


@RULES.reads(rf"{words.START}(\d+)'?s\b")
def _plural(match: Match) -> str:
    return words.plural(words.label(match[1]).removeprefix("one " if match[1].endswith("00") else ""))


RULES.reads(r"\b(\d\d)ers\b")(lambda match: words.cardinal(match[1]).removesuffix("e") + "ers")


@RULES.reads(r"(?<![A-Za-z\d])(?<!\d[.,])(?=\d*[A-Za-z]\d*)(?=[A-Za-z]*\d)[A-Za-z\d]+(?:(?<=\d)\.\d+)?")
def _letters_and_digits(match: Match) -> str:
    """A short one is a name, such as B12 or 1080p. A long one is a code, and is spelled."""
    code, _, decimals = match[0].partition(".")
    if re.fullmatch(r"[A-Z]+\d+s", code):  # MP3s
        return (
            f"{_letters(code.rstrip('0123456789s'))} {words.plural(words.label(re.sub('[^0-9]', '', code)))}"
        )
    runs = re.findall(r"\d+|\D+", code)
    if len(runs) > 3 and not any(len(run) > 4 and run.isalpha() for run in runs):
        said = " ".join(spell(code[start : start + 4]) for start in range(0, len(code), 4))
    else:
        said = " ".join(words.label(run) if run.isdecimal() else _letters(run) for run in runs)
    return re.sub(r"\bA ", "A-", said) + (f" {words.amount('.' + decimals)}" if decimals else "")


@RULES.reads(words.DECIMAL)
def _number(match: Match) -> str:
    written = match[0]
    if not written.isdecimal():
        return words.amount(written)
    counts = precedes(match, words.PLURAL)
    if len(written) > 1 and written[0] == "0":
        return words.digits(written)
    if len(written) > 6:
        is_amount = written.endswith("000") or counts or follows(match, _COUNT_CUES)
        return words.cardinal(written) if is_amount and len(written) <= 15 else words.digits(written)
    if follows(match, _LABELS) and (len(written) < 5 or not counts):
        return words.label(written)
    is_size = follows(match, r"\d{3,4} by") or precedes(match, r"by \d{3,4}")
    if len(written) < 5 and (is_size or precedes(match, "error|status|response|Not Found|OK")):
        return words.label(written)
    if len(written) == 4 and _is_year(match, counts):
        return words.year(written)
    return words.cardinal(written)


def _is_year(match: Match, counts: bool) -> bool:
    if not 1100 <= int(match[0]) < 2100:
        return not counts and int(match[0]) < 2200 and follows(match, "in|since|year|until|circa|of")
    if counts:
        is_recent = 1900 < int(match[0]) < 2040 and match[0] != "2000" and not follows(match, _COUNT_CUES)
        return follows(match, "in|since|the|year") or (is_recent and not precedes(match, _COUNTED))
    is_sum = re.match(r" ?[-+*×=÷] ?\d| (?:plus|minus|times|by \d)", after(match)) or before(match).endswith(
        "= "
    )
    return not (is_sum or follows(match, _COUNT_CUES.replace("around|", "")))


def _letters(run: str) -> str:
    return words.letters(run) if len(run) <= 2 else run

"""Times of day, durations and ratios: the numbers that have a colon."""

from omni_models.processing.speech.english import words
from omni_models.processing.speech.english.rules import Match, Rules, any_of, follows, precedes

RULES = Rules()
_START = r"(?<![\w.:$€£])"
_ZONES = any_of(
    ["UTC", "GMT", "EST", "EDT", "CST", "CDT", "MST", "MDT", "PST", "PDT", "CET", "CEST", "BST", "IST"]
)

RULES.replace(r"(?<=noon) ?[-–] ?(?=\d)|(?<=[\dmM.])[-–](?=noon|midnight)", " to ")
RULES.replace(r"(?<=\d:\d\d)/(?=mi\b|km\b)", " per ")


@RULES.reads(rf"{_START}(1[0-2]|0?\d)(?:[:.]([0-5]\d)(?::([0-5]\d))?)? ?([AaPp])\.?[Mm]\b")
def _twelve_hours(match: Match) -> str:
    hour, minute, second, half = match.groups()
    minutes = f" {words.two_digits(minute)}" if minute and minute != "00" else ""
    return f"{words.cardinal(hour)}{minutes}{_and_seconds(second)} {half.upper()}-M"


@RULES.reads(rf"{_START}(\d\d?):([0-5]\d):([0-5]\d(?:\.\d+)?)(Z\b)?(?![\d:])")
def _with_seconds(match: Match) -> str:
    hour, minute, second, is_utc = match.groups()
    is_clock = is_utc or follows(match, "at|by|until") or precedes(match, _ZONES)
    if int(hour) < 24 and (is_clock or (len(hour) == 2 and hour != "00")):
        return _clock(hour, minute) + _and_seconds(second) + " U-T-C" * bool(is_utc)
    parts = zip((hour, minute, second), ("hour", "minute", "second"), strict=True)
    *first, last = [_count(number, unit) for number, unit in parts if float(number)] or ["zero seconds"]
    return f"{', '.join(first)} and {last}" if first else last


@RULES.reads(rf"{_START}(\d\d?):([0-5]\d)(?:\.(\d+))?(?![\d:]|,\d{{3}})(?: ?(?:h|hrs)\b| o'clock)?")
def _hours_and_minutes(match: Match) -> str | None:
    hour, minute, decimals = match.groups()
    if precedes(match, "ratio|scale|dilution|split|odds") or follows(
        match, "(?:ratio|scale|odds)(?: of| is)?"
    ):
        return None
    if minute == "00" and int(hour) > 24:
        return _count(hour, "minute")
    if minute == "00" and precedes(match, r"to \w+(?: [\w-]+)? [AP]-M"):
        return words.cardinal(hour)
    return _clock(hour, minute) + (f" point {words.digits(decimals)}" if decimals else "")


RULES.replace(r"(?<=\d):(?=\d)", " to ")
RULES.reads(rf"\b{_ZONES}\b")(lambda match: words.letters(match[0]))
RULES.replace(r"(?<=U-T-C|G-M-T)-(?=\d)", " minus ")


def _clock(hour: str, minute: str) -> str:
    if minute != "00":
        return f"{words.cardinal(hour)} {words.two_digits(minute)}"
    if int(hour) in (0, 24):
        return "midnight"
    return f"{words.cardinal(hour)} " + ("o'clock" if int(hour) <= 12 else "hundred")


def _and_seconds(second: str | None) -> str:
    return f" and {_count(second, 'second')}" if second and float(second) else ""


def _count(number: str, unit: str) -> str:
    return f"{words.amount(number)} {unit}" + "s" * (float(number) != 1)

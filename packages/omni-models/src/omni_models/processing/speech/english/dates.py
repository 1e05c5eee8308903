"""Dates, decades and spans of years."""

import re

from omni_models.processing.speech.abbreviations import MONTHS, WEEKDAYS
from omni_models.processing.speech.english import words
from omni_models.processing.speech.english.rules import Match, Rules, after, any_of, before, follows, precedes

RULES = Rules()
_NAMES = list(dict.fromkeys(MONTHS.values()))
_MONTH = any_of([*MONTHS, *_NAMES, *map(str.upper, MONTHS)]) + r"\b(?:\.(?=.))?"
_WEEKDAY = any_of([*WEEKDAYS, *WEEKDAYS.values()]) + r"\b(?:\.(?=.))?"
_DAY = r"(?:3[01]|[12]\d|0?[1-9])(?:st|nd|rd|th)?"
_YEAR = r"[12]\d{3}"
_END = r"(?![\w%]|[.,:/]\d)"
_DASH = r" ?[-–—] ?"
_NUMERIC = re.compile(
    r"(?<![\w./$€£-])(\d{4}|\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d?)(?:(T)(?=\d\d:)|(?![\w/]|\2\d))"
)
_SHORT = re.compile(r"(?<![\w./$€£])(\d\d?)/(\d{4}|\d\d?)(?![\w/]|\.\d)")
_DATE_CUES = rf"on|due|until|till|since|before|after|dated?:?|from|through|{_WEEKDAY},?"


def expand_numeric(text: str, day_first: bool) -> str:
    """Dates in digits alone. `day_first` settles those that could be either way round."""
    text = re.sub(r"(?<=[/.]\d{4}) ?[-–] ?(?=\d\d?[/.]\d\d?[/.]\d)", " to ", text)
    text = _NUMERIC.sub(lambda match: _full_date(match, day_first) or match[0], text)
    return _SHORT.sub(lambda match: _short_date(match, day_first) or match[0], text)


def _full_date(match: Match, day_first: bool) -> str | None:
    first, mark, second, last, has_time = match.groups()
    if len(first) == 4:
        said, year = _day_and_month(last, second, day_first) if len(last) < 3 else None, first
    elif len(last) == 4 or (len(last) == 2 and (mark == "/" or (first[0] == "0" and len(first) == 2))):
        said, year = _either_way(first, second, day_first or mark == "."), last
    else:
        return None
    if not said or (len(year) == 4 and year[0] not in "12") or follows(match, "version"):
        return None
    said = said.removeprefix("the ") if follows(match, "the") else said
    return f"{said}, {words.year(year) if len(year) == 4 else words.two_digits(year)}" + " at " * bool(
        has_time
    )


def _short_date(match: Match, day_first: bool) -> str | None:
    """A date without a day or a year. It looks like a fraction, so it needs a sign that it is a date."""
    first, second = match.groups()
    is_padded = len(first) == 2 and "0" in (first[0], second[0])
    has_year = re.fullmatch(r"(?:19|20)\d\d", second) and (
        len(first) == 2 or follows(match, "in|" + _DATE_CUES)
    )
    if 1 <= int(first) <= 12 and (has_year or follows(match, r"exp\w*[.:]?(?: date:?)?")):
        return f"{_NAMES[int(first) - 1]} {words.year(second) if has_year else words.label(second)}"
    is_fraction = re.fullmatch("[1-3]/[2-4]", match[0]) and re.match(" [a-z]", after(match))
    is_cued = follows(match, _DATE_CUES) and not (is_fraction and not precedes(match, "at|and|in|for"))
    if len(second) < 3 and match[0] not in ("9/11", "24/7") and (is_padded or is_cued):
        return _either_way(first, second, day_first)
    return None


def _either_way(first: str, second: str, day_first: bool) -> str | None:
    if int(second) <= 12 and (day_first or int(first) > 12):
        return _day_and_month(first, second, day_first=True)
    return _day_and_month(second, first, day_first=False)


def _day_and_month(day: str, month: str, day_first: bool) -> str | None:
    if not (1 <= int(month) <= 12 and 1 <= int(day) <= 31):
        return None
    name, number = _NAMES[int(month) - 1], words.ordinal(day)
    return f"the {number} of {name}" if day_first else f"{name} {number}"


@RULES.reads(rf"\b({_WEEKDAY}){_DASH}({_WEEKDAY})")
@RULES.reads(rf"\b({_MONTH})(?:{_DASH}| to )({_MONTH})")
def _span_of_names(match: Match) -> str:
    return f"{_name(match[1])} to {_name(match[2])}"


@RULES.reads(rf"\b{any_of(WEEKDAYS)}\b(?:\.(?=.))?")
def _weekday(match: Match) -> str | None:
    """ "Sun" and "Sat" are words too."""
    is_sure = match[0].startswith(("Tue", "Thu", "Fri")) or follows(match, "on|next|last|every|this|until")
    is_dated = re.match(rf",? (?:\d|{_MONTH}|the \w+ of|(?:and|&|or|to) {_WEEKDAY})|: \d", after(match))
    is_listed = re.search(
        r"day(?:,| and| &| or| to) \Z|(?:Mon|Wed|Sat)(?:,| and| &| or| to) \Z", before(match)
    )
    return _name(match[0]) if is_sure or is_listed or (is_dated and not follows(match, "the")) else None


RULES.replace(rf"(?<=\d{{4}})[-–](?={_MONTH} \d)|(?<=\d0s)[-–](?='?\d+0s)", " to ")
RULES.replace(rf"\b({_MONTH} {_DAY}|{_DAY} {_MONTH}){_DASH}(?={_MONTH} \d|{_DAY} {_MONTH})", r"\1 to ")


@RULES.reads(
    rf"(?<![\w.,:$€£])({_DAY})(?:{_DASH}({_DAY}))?(?: of | |-)({_MONTH})"
    rf"(?:(?:,? |-)({_YEAR}){_END}|-(\d\d)\b)?(?! {_DAY}{_END})"
)
def _day_first(match: Match) -> str | None:
    first, last, month, year, short_year = match.groups()
    days = " to the ".join(_day(day) for day in (first, last) if day)
    said = "the " * (not follows(match, "the")) + f"{days} of {_name(month)}"
    return said + (
        f", {words.year(year)}" if year else f" {words.two_digits(short_year)}" if short_year else ""
    )


@RULES.reads(
    rf"\b({_MONTH}) (the )?({_DAY})(?:({_DASH}| and | & | or | to | through )({_DAY})(?! ?[ap]\.?m\b))?{_END}"
    rf"(?:,? ({_YEAR}){_END})?"
)
def _month_first(match: Match) -> str | None:
    month, article, first, link, last, year = match.groups()
    if not year and follows(match, "in") and precedes(match, words.PLURAL):  # In May 20 people left.
        return None
    said = f"{_name(month)} {article or ''}{_day(first)}"
    if last:
        said += f" {re.sub(_DASH, 'to', link).strip()} {_day(last)}"
    return said + (f", {words.year(year)}" if year else "")


@RULES.reads(rf"\b({_MONTH})(,? | of )({_YEAR}){_END}(?![-–]\d)")
def _month_of_year(match: Match) -> str:
    return f"{_name(match[1])}{match[2]}{words.year(match[3])}"


@RULES.reads(rf"\b{any_of(MONTHS)}\b(\.(?=.))?")
def _month(match: Match) -> str | None:
    """ "Jan" is a name too."""
    is_sure = match[0].startswith(("Feb", "Apr", "Aug", "Sep", "Oct", "Nov", "Dec")) or match[1]
    return _name(match[0]) if is_sure or follows(match, "in|since|until|early|mid|late|last|next") else None


@RULES.reads(r"(?<![\w.$€£])(?:([12]\d\d0)|(')?([1-9]0))'?s\b")
def _decade(match: Match) -> str | None:
    """Without a cue, "30s" is seconds."""
    cues = (
        r"the|his|her|their|my|your|our|early|mid|late|low|high|upper|\w+ies,?(?: and| or| to)?|0s,?(?: and)?"
    )
    is_cued = follows(match, cues) or re.search(r"0s(?:,| and| or| to|-) ?\Z", before(match))
    if match[3] and not (
        match[2] or is_cued or precedes(match, "music|style|kids?|rock|pop|fashion|movies?")
    ):
        return None
    return words.plural(words.year(match[1]) if match[1] else words.cardinal(match[3]))


@RULES.reads(rf"(?<![\w.,$€£-])(1[1-9]\d\d|20\d\d)(?:{_DASH}|/)(\d{{4}}|\d\d|present){_END}(?!-\d)")
def _span_of_years(match: Match) -> str | None:
    first, last = match.groups()
    if last == "present":
        return f"{words.year(first)} to present"
    if first.endswith("00") and last.endswith("00") and not follows(match, "in|from|years|circa"):
        return None  # 1200-1500 calories
    link = "and" if follows(match, "between") else "to"
    return f"{words.year(first)} {link} {words.year(last) if len(last) == 4 else words.two_digits(last)}"


RULES.reads(r"(?:(?<![\w'])|(?<=Q\d|FY))'(\d\d)\b(?!')")(lambda match: f" {words.two_digits(match[1])}")


@RULES.reads(r"(?<![\w.,])(\d{1,4}) ?(BCE?|AD|CE|B\.C(?:\.E)?|A\.D)\b|\b(AD|A\.D\.) (\d{1,4})\b")
def _year_of_era(match: Match) -> str:
    if match[1]:
        return f"{words.label(match[1])} {words.letters(match[2])}"
    return f"{words.letters(match[3])} {words.label(match[4])}"


def _name(written: str) -> str:
    short = written.rstrip(".").capitalize()
    return MONTHS.get(short) or WEEKDAYS.get(short, short)


def _day(written: str) -> str:
    return words.ordinal(written.rstrip("stndrh"))

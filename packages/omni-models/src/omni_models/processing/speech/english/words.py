"""The ways to say a number. The number words are Unicode CLDR's."""

import re

from unicode_rbnf import FormatPurpose, RbnfEngine

INTEGER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,2}(?:,\d\d)+,\d{3}(?!\d)|\d+)"
DECIMAL = rf"(?:{INTEGER}(?:\.\d+)?|(?<![\w.])\.\d+)"
FRACTION = r"(?:\d{1,3}[ -])?\d{1,2}/(?:[2-9]|1[026]|32|64)(?![\d/])"
AMOUNT = rf"(?:{FRACTION}|{DECIMAL})"
START = r"(?<![\w.])(?<!\d[,/])"
"""A position that is not inside a word or another number."""
PLURAL = r"(?!(?:was|has|as|its)\b)[a-z]*[a-hj-rtv-z]s|people|men|women|children"
"""What looks like a noun that a number counts."""
MAX_DIGITS = 18
"""CLDR has no word above a quadrillion."""

_ENGINE = RbnfEngine.for_language("en")


def cardinal(number: int | str) -> str:
    written = str(number).replace(",", "")
    return digits(written) if len(written) > MAX_DIGITS else _ENGINE.format_number(int(written)).text


def ordinal(number: int | str) -> str:
    written = str(number).replace(",", "")
    if len(written) > MAX_DIGITS:
        return f"{digits(written[:-1])} {ordinal(written[-1])}"
    return _ENGINE.format_number(int(written), FormatPurpose.ORDINAL).text


def year(number: int | str) -> str:
    if 1000 < int(number) < 1010:
        return cardinal(number)
    return _ENGINE.format_number(int(number), FormatPurpose.YEAR).text.replace("oh-", "oh ")


def digits(written: str) -> str:
    """Digit by digit. A long run gets a breath after every four."""
    size = 4 if len(written) > 7 else 7
    groups = (written[start : start + size] for start in range(0, len(written), size))
    return ", ".join(" ".join(map(cardinal, group)) for group in groups)


def two_digits(written: str) -> str:
    """The minutes of a time or the end of a year: "oh five"."""
    return f"oh {cardinal(written)}" if written[0] == "0" and written != "00" else cardinal(written)


def label(written: str) -> str:
    """A number that names something, such as a room or a flight: 214 is "two fourteen"."""
    if len(written) > 4 or (len(written) > 1 and written[0] == "0"):
        return digits(written)
    if len(written) == 4:
        return year(written)
    if len(written) == 3 and not written.endswith("00"):
        return f"{cardinal(written[0])} {two_digits(written[1:])}"
    return cardinal(written)


def amount(written: str) -> str:
    """The words for a match of `AMOUNT`."""
    if "/" in written:
        *whole, top, bottom = re.split("[ /-]", written)
        part = fraction(int(top), int(bottom))
        return f"{cardinal(whole[0])} and {re.sub('^one ', _article(part[4:]), part)}" if whole else part
    whole_part, point, decimals = written.partition(".")
    said = [cardinal(whole_part)] if whole_part else []
    return " ".join([*said, "point", *map(cardinal, decimals)] if point else said)


def fraction(top: int, bottom: int) -> str:
    name = {2: "half", 4: "quarter"}.get(bottom) or ordinal(bottom).removeprefix("one ")
    return f"{cardinal(top)} {name if top == 1 else plural(name)}"


def plural(word: str) -> str:
    if word.endswith("half"):
        return word[:-1] + "ves"
    return word[:-1] + "ies" if word.endswith("ty") else word + ("es" if word.endswith(("x", "ch")) else "s")


def with_article(noun: str) -> str:
    return _article(noun) + noun


def letters(written: str) -> str:
    """Letter by letter. The hyphens keep espeak from taking an A for the article."""
    return "-".join(filter(str.isalpha, written.upper()))


def _article(noun: str) -> str:
    return "an " if noun.startswith((*"aeio", "hour")) else "a "

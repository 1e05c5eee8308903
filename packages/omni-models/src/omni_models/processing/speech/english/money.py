"""Sums of money."""

import re
from typing import NamedTuple

from omni_models.processing.speech.abbreviations import table
from omni_models.processing.speech.english import units, words
from omni_models.processing.speech.english.rules import Match, Rules, any_of, is_attribute, precedes

RULES = Rules()


class Currency(NamedTuple):
    one: str
    many: str
    cent: str = ""
    cents: str = ""


def _dollar(country: str) -> Currency:
    return Currency(f"{country}dollar", f"{country}dollars", "cent", "cents")


CURRENCIES = {
    sign: currency
    for signs, currency in {
        "$": _dollar(""),
        "US$ USD": _dollar("U-S "),
        "C$ CA$ CAD": _dollar("Canadian "),
        "A$ AU$ AUD": _dollar("Australian "),
        "NZ$ NZD": _dollar("New Zealand "),
        "HK$ HKD": _dollar("Hong Kong "),
        "S$ SGD": _dollar("Singapore "),
        "€ EUR": Currency("euro", "euros", "cent", "cents"),
        "£ GBP": Currency("pound", "pounds", "penny", "pence"),
        "¥ JPY": Currency("yen", "yen"),
        "CN¥ CNY RMB": Currency("yuan", "yuan"),
        "₹ INR Rs Rs.": Currency("rupee", "rupees", "paisa", "paise"),
        "₩ KRW": Currency("won", "won"),
        "₽ RUB": Currency("ruble", "rubles"),
        "R$ BRL": Currency("real", "reais"),
        "₱ MX$ MXN": Currency("peso", "pesos"),
        "CHF": Currency("Swiss franc", "Swiss francs"),
        "SEK": Currency("Swedish krona", "Swedish kronor"),
        "₺": Currency("lira", "lira"),
        "₪": Currency("shekel", "shekels"),
        "₦": Currency("naira", "naira"),
        "₿ BTC": Currency("bitcoin", "bitcoin"),
        "¢": Currency("cent", "cents"),
    }.items()
    for sign in signs.split()
}
_SCALES = table("""
    k thousand, K thousand, m million, M million, mn million, MM million, mln million, b billion, B billion,
    bn billion, T trillion, tn trillion, trn trillion
""")
_SCALE_WORD = "(?i:thousand|million|billion|trillion|lakh|crore)"
_SIGN = any_of(CURRENCIES)
# Much of Europe writes 1.234,56.
_NUMBER = (
    rf"(?:(?:\d{{1,3}}(?:\.\d{{3}})+|\d+),\d\d(?!,?\d)|\d{{1,3}}(?:\.\d{{3}}){{2,}}|{words.DECIMAL}|\.\d+)"
)
_SUM = rf"({_NUMBER})(?:[ -]?({_SCALE_WORD}|bn|mln|(?<=\d){any_of(_SCALES)})\b)?"


@RULES.reads(
    rf"(?<![A-Za-z\d])(?P<sign>{_SIGN}) ?(?P<minus>-)?{_SUM}(?: to (?P<again>(?P=sign))?{_SUM}(?![\d%]))?"
    rf"(?: (?P<code>USD|CAD|AUD|NZD|EUR|GBP)\b| (?:dollars?|euros?)\b)?(?P<rate>{units.RATE})?"
)
def _sign_first(match: Match) -> str:
    sign, minus, first, first_scale, again, last, last_scale, code, rate = match.groups()
    currency, singular = CURRENCIES[code or sign], is_attribute(match) and not rate
    rest = ""
    if last and not (again or last_scale) and precedes(match, words.PLURAL):  # It gave $5 to 10 people.
        last, rest = None, f" to {last}"
    if last is None:
        said = _sum(first, first_scale, currency, singular)
    elif first_scale or re.search(r"[.,]\d\d\Z", first):
        said = f"{_sum(first, first_scale, currency)} to {_sum(last, last_scale, currency, singular)}"
    else:
        said = f"{words.amount(_plain(first))} to {_sum(last, last_scale, currency, singular)}"
    return "minus " * bool(minus) + said + rest + units.rate(rate or "")


@RULES.reads(rf"{words.START}{_SUM} ?({_SIGN})(?![A-Za-z\d])({units.RATE})?")
def _sign_last(match: Match) -> str:
    return _sum(match[1], match[2], CURRENCIES[match[3]], is_attribute(match)) + units.rate(match[4] or "")


@RULES.reads(rf"{words.START}(\d\d?)p\b")
def _pence(match: Match) -> str:
    return f"{words.cardinal(match[1])} {'penny' if match[1] == '1' else 'pence'}"


def _plain(number: str) -> str:
    if re.search(r",\d\d\Z", number) or number.count(".") > 1:
        return number.replace(".", "").replace(",", ".")
    return number.replace(",", "")


def _sum(number: str, scale: str | None, currency: Currency, singular: bool = False) -> str:
    number = _plain(number)
    name = currency.one if singular else currency.many
    if scale:
        return f"{words.amount(number)} {_SCALES.get(scale, scale.lower())} {name}"
    whole, _, cents = number.partition(".")
    if cents.strip("0") and not (currency.cent and len(cents) <= 2):
        return f"{words.amount(number)} {name}"
    large = f"{words.cardinal(whole or 0)} {currency.one if whole == '1' else name}"
    if not cents.strip("0"):
        return large
    count = int(cents.ljust(2, "0"))
    small = f"{words.cardinal(count)} {currency.cent if count == 1 or singular else currency.cents}"
    return f"{large}{' ' if singular else ' and '}{small}" if whole.strip("0") else small

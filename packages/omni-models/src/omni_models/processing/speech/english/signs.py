"""Signs, and the punctuation that is left once everything else is in words."""

import re
import unicodedata

from omni_models.processing.speech.abbreviations import table
from omni_models.processing.speech.english import words
from omni_models.processing.speech.english.money import CURRENCIES
from omni_models.processing.speech.english.rules import Match, Rules, after, any_of, before, follows, precedes

BETWEEN_NUMBERS = Rules()
"""Signs whose meaning depends on the digits around them, so they are read before those."""
RULES = Rules()

_MONEY = "[$€£¥₹]"
_SIGNS = table("""
    <= less than or equal to, ≤ less than or equal to, >= greater than or equal to,
    ≥ greater than or equal to, != not equal to, !== not equal to, ≠ not equal to, == equals, === equals,
    = equals, < less than, > greater than, ≈ approximately, +/- plus or minus, ± plus or minus, + plus,
    × times, · times, ⋅ times, ÷ divided by, √ the square root of, ∞ infinity, -> to, → to, => to, ⇒ so,
    <- from, ← from, ↔ to and from, ↑ up, ↓ down, && and, & and, || or, @ at, % percent, ‰ per mille,
    # hash, / slash, \\ backslash, ~ tilde, ^ caret, * star, ° degrees, § section, §§ sections, ¶ paragraph,
    © copyright, ♯ sharp, ♭ flat, ∑ the sum of, ∫ the integral of, ∈ in, ∆ delta, π pi, µ mu
""")


BETWEEN_NUMBERS.replace(r"\bq(\d\d?(?:[-–]\d\d?)?) ?h\b", r"every \1 hours")  # In a prescription.
BETWEEN_NUMBERS.replace(r"(?<=[a-z]{2} )x ?(?=\d+ (?:day|week|dose))", "for ")


@BETWEEN_NUMBERS.reads(r"(?<![\w.:-])\d+(?:[-–]\d+){2,}(?![\w:])")
def _chain(match: Match) -> str:
    """A 4-4-2 formation."""
    return re.sub("[-–]", " ", match[0])


@BETWEEN_NUMBERS.reads(
    rf"(?<![\w.,/])(?<![A-Z]-)({words.AMOUNT}|\d\d?:\d\d)((?: ?[AaPp]\.?[Mm]\.?|[%°]\w?|[a-zA-Z]{{1,2}})?)"
    rf"( ?[-–] ?)(?={_MONEY}?(\d[\d,]*(?:\.\d+)?)(/\d)?)"
)
def _range(match: Match) -> str | None:
    first, unit, dash, last, is_fraction = match.groups()
    if unit in ("e", "E") or (is_fraction and dash == "-" and first.isdecimal()):  # 1e-5, 1-1/2
        return None
    if re.search(r"[A-Z]\w*-\Z", before(match)):  # Llama-3.1-8B
        return f"{first}{unit} "
    if dash[0] == " " and dash[-1] != " ":  # 5 -3
        return None
    is_falling = bool(re.fullmatch(r"[\d.]+", first)) and float(first) > float(last.replace(",", ""))
    is_sum = re.match(r"[\d\s.,+*/×()-]+(?:=|equals)", after(match)) or follows(match, "what is|what's")
    if is_sum or (is_falling and dash == " - " and not unit and not follows(match, "won|lost|beat \\w+")):
        return f"{first}{unit} minus "
    return f"{first}{unit} {'and' if follows(match, 'between') else 'to'} "


BETWEEN_NUMBERS.replace(r"\+/?-(?= ?\d)", "±")
BETWEEN_NUMBERS.replace(rf"(?<![^\s(\[=:,<>~/*×])[-–](?={_MONEY}?\.?\d)", "minus ")
BETWEEN_NUMBERS.replace(rf"(?<![~\w])~ ?(?={_MONEY}?\d|minus)", "about ")
BETWEEN_NUMBERS.replace(r"(?<=\d) ?~ ?(?=\d)", " to ")


@BETWEEN_NUMBERS.reads(r"(?<=[\d\"'])(| ?(?:[cm]?m|in|ft))( ?)([x×*]) ?(?=[$€£]?\d)")
def _product(match: Match) -> str | None:
    """A size is "by", and a sum "times"."""
    if re.search(r"[A-Za-z]\d+\Z", before(match)) and not match[2]:
        return None
    has_unit = re.match(
        r"[\d.,/ x×]+ ?-?(?:[cm]?m\b|in\b|inch|f[eo]*t\b|px|pixel|[\"']|grid|matrix)", after(match)
    )
    is_sum = "=" in match.string or "equals" in match.string or match[3] == "*"
    is_size = match[1] or has_unit or not (match[2] or is_sum) or re.match(r"\d{3,4}\b(?!,)", after(match))
    return f"{match[1]} {'by' if is_size and not (is_sum and not has_unit) else 'times'} "


@BETWEEN_NUMBERS.reads(rf"{words.START}({words.DECIMAL})[x×](?!\w)")
def _factor(match: Match) -> str:
    is_algebra = re.match(r" ?[-+=^²³]", after(match)) or "=" in match.string
    return f"{match[1]} {'x' if is_algebra else 'times'}"


BETWEEN_NUMBERS.replace(r"(?<=\d) / (?=\d[\d.,]* ?[=?+*-])", " divided by ")
BETWEEN_NUMBERS.replace(r"(?<=\d)!(?= ?=(?!=) )", " factorial")


@BETWEEN_NUMBERS.reads(r"(?<!\w)# ?(?=\d|of )")
def _number_sign(match: Match) -> str:
    return "" if follows(match, r"number|no\.") else "number "


RULES.replace(r"\b([A-G])#(?!\w)", r"\1 sharp")
RULES.replace(r"(?<!\w)#(?= ?(?:zero|one|two|three|four|five|six|seven|eight|nine)\b|[A-Z]+[ -])", "number ")
RULES.replace(r"(?<!\w)#(?=[A-Za-z])(?!include|define|if)", "hashtag ")
RULES.replace(r"(?:<(/)|(?<![\w<])<)([A-Za-z][\w -]*|\|\w+\|)/?>", r" \1\2 ")  # A tag is read by its name.
RULES.replace(r"(?<=\w)<([A-Za-z][\w, ]*)>", r" of \1 ")  # List<String>
RULES.replace(r"(?<=[\w)]) ?\*\* ?(?=[\w(])", " to the power of ")
RULES.replace(r"(?<=[\w)]) ?\^ ?(?=[\w(])", " to the power of ")
RULES.replace(r"(?<=[a-z])\*(?=[a-z]{2}\b)(?<=\b[a-z]\*)", " ")  # A word that is half hidden.


@RULES.reads(r"(?<=[\w)])(?:\*| \* )(?=[\w(])")
def _star(match: Match) -> str:
    is_wildcard = (" " in match[0] and follows(match, "select|import|the|use|press")) or precedes(
        match, "(?i:from)"
    )
    return " star " if is_wildcard else " times "


RULES.replace(r"(?<![\w-])--(?=[a-z]{2})", "dash dash ")
RULES.replace(r"(?<=\s)-(?=[A-Za-z]{1,3}\b(?!'))", "dash ")
RULES.replace(r"(?<=\b[A-DO])-(?=[\s,.]|\Z)", " minus")
RULES.replace(r"(?:(?<=\b[a-z])|(?<=\))) - (?=[a-z]\b(?<!a)|\(|\w+ ?[=)])", " minus ")
RULES.reads(r"\b([A-Z]{1,2})&([A-Z])\b")(lambda match: f"{words.letters(match[1])} and {match[2]}")
RULES.reads(any_of(_SIGNS))(lambda match: f" {_SIGNS[match[0]]} ")


@RULES.reads(r"[^\w\s.,;:!?'\"()-]")
def _other_sign(match: Match) -> str | None:
    sign = match[0]
    if sign in CURRENCIES:
        return (
            f" {CURRENCIES[sign].one if re.match('[A-Za-z]| sign', after(match)) else CURRENCIES[sign].many} "
        )
    if sign in "–—―|":
        is_link = sign == "–" and before(match)[-1:].isalnum() and after(match)[:1].isalnum()
        return "-" if is_link else ", "
    category = unicodedata.category(sign)
    if category in ("Sm", "Sc"):
        return f" {unicodedata.name(sign).lower().removesuffix(' sign')} "
    return None if category[0] == "M" else " "


RULES.replace(r"(?<=[a-z])\((e?s)\)", r"\1")
RULES.replace(r"\(\)|_|(?<=\w)-(?= )", " ")
RULES.replace(r"(?<=\w)\(([^()]*)\)", r" \1 ")
RULES.replace(r"\.{2,}(?=\W*\Z)", ".")
RULES.replace(r"[()]|\.{2,}| -+ |-{2,}", ", ")
RULES.replace('"', " ")
RULES.replace(r"\A((?:Step )?[a-z-]+)\.(?= [A-Z])", r"\1,")  # The number of a list item.


# espeak takes an A for the article, unless a hyphen joins it to the next word, or punctuation follows.
RULES.replace(r"(?<=\w)-A(?:\.? +|-)(?=\w)", " A-")
RULES.replace(r"(?<=[a-z] )A +(?=[a-z])|(?<![\w-])A\. (?=\w)", "A-")


# The splitter has found that a full stop inside the sentence does not end it.
RULES.replace(r"\.(?=.*\w)", " ")
RULES.replace(r"\s+", " ")
RULES.replace(r" (?=[,;:.!?])", "")
RULES.replace(r"[,;:]+(?=[.!?])|,+(?=[;:])", "")
RULES.replace(r"(?<=[,;:.!?])[,;:.!?]+|\A[\s,;:.!?]+", "")
RULES.replace(r"([,;:!?])(?=\w)", r"\1 ")

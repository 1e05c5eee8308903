"""Street addresses, in the forms of the United States and Britain."""

import re

from omni_models.processing.speech.abbreviations import STATES, STREETS, table
from omni_models.processing.speech.english import words
from omni_models.processing.speech.english.codes import spell
from omni_models.processing.speech.english.rules import Match, Rules, after, any_of, before
from omni_models.processing.speech.stops import STARTERS

RULES = Rules()
COMPASS = table("N North, S South, E East, W West, NE Northeast, NW Northwest, SE Southeast, SW Southwest")
_STATES = table("""
    AL Alabama, AK Alaska, AZ Arizona, AR Arkansas, CA California, CO Colorado, CT Connecticut, DE Delaware,
    DC D-C, FL Florida, GA Georgia, HI Hawaii, ID Idaho, IL Illinois, IN Indiana, IA Iowa, KS Kansas,
    KY Kentucky, LA Louisiana, ME Maine, MD Maryland, MA Massachusetts, MI Michigan, MN Minnesota,
    MS Mississippi, MO Missouri, MT Montana, NE Nebraska, NV Nevada, NH New Hampshire, NJ New Jersey,
    NM New Mexico, NY New York, NC North Carolina, ND North Dakota, OH Ohio, OK Oklahoma, OR Oregon,
    PA Pennsylvania, RI Rhode Island, SC South Carolina, SD South Dakota, TN Tennessee, TX Texas, UT Utah,
    VT Vermont, VA Virginia, WA Washington, WV West Virginia, WI Wisconsin, WY Wyoming
""")
_AMBIGUOUS_STATES = {"ID", "IN", "LA", "MD", "MA", "MS", "ME", "OK", "OR", "OH", "HI", "PA", "CT", "AR", "VA"}
_NAME = r"(?:[A-Z][a-z']+|\d+(?:st|nd|rd|th))"
_KIND = any_of([*STREETS, *STREETS.values(), "Way"])
_POINT = any_of(COMPASS)


@RULES.reads(
    rf"{words.START}(?<![$€£])(\d{{1,5}})([A-Z]?) (?:({_POINT})\.? )?((?:{_NAME} ){{1,3}})({_KIND})\b"
    rf"(?:\.?,? ({_POINT})\b)?"
)
def _house(match: Match) -> str | None:
    number, letter, side, name, kind, quarter = match.groups()
    if kind in ("St", "Dr") and not quarter and _precedes_name(match):
        return None
    parts = words.label(number), letter, COMPASS.get(side), name.strip(), STREETS.get(kind, kind)
    return " ".join(filter(None, [*parts, COMPASS.get(quarter)]))


@RULES.reads(rf"\b{any_of(STREETS)}\b")
def _street(match: Match) -> str | None:
    """ "St" and "Dr" are Saint and Doctor unless they follow a name."""
    name = re.search(rf"\b({_NAME}) \Z", before(match))
    if match[0] in ("Ave", "Blvd", "Rd", "Hwy", "Pkwy"):
        return None if after(match).startswith(" Maria") else STREETS[match[0]]
    if not name or name[1] in STARTERS:
        return None
    is_plain = name[1] in ("Wall", "Main", "High", "Downing") or name[1][0].isdecimal()
    return STREETS[match[0]] if is_plain or not _precedes_name(match) else None


@RULES.reads(rf"(?<=[a-z])(,?) ({any_of(_STATES)})\b(?: (\d{{5}})(?:-(\d{{4}}))?\b)?")
def _state(match: Match) -> str | None:
    comma, state, *code = match.groups()
    follows_town = re.search(r"\b[A-Z][a-z]+\Z", before(match))
    is_sure = comma and (code[0] or state not in _AMBIGUOUS_STATES)
    if not follows_town or not (is_sure or (code[0] and state not in _AMBIGUOUS_STATES)):
        return None
    return ", ".join([f"{comma} {_STATES[state]}", *map(words.digits, filter(None, code))])


@RULES.reads(rf"(?:(?<=[a-z], )|(?<=\b[DRI]-)){any_of(STATES)}(?=\.)|\b(?:Calif|Fla)\b")
def _state_in_a_newspaper(match: Match) -> str | None:
    follows_town = re.search(r"\b(?:[A-Z][a-z]+, |[DRI]-)\Z", before(match))
    return STATES[match[0]] if (follows_town and match[0] != "Miss") or match[0] in ("Calif", "Fla") else None


RULES.reads(r"\b[NSEW]\.?(?= \d+(?:st|nd|rd|th) (?:Street|Avenue))")(lambda match: COMPASS[match[0][0]])
RULES.reads(r"\b[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}\b(?<![KMGT]B)")(  # A British postcode.
    lambda match: ", ".join(map(spell, match[0].split()))
)
RULES.reads(r"\b[NS][EW](?= (?:of|wind|corner))")(lambda match: COMPASS[match[0]].lower())


def _precedes_name(match: Match) -> bool:
    word = re.match(r"\.? ([A-Z][\w']*)", after(match))
    return word is not None and word[1] not in ("Apt", "Suite", "Ste", "Unit", *STARTERS)

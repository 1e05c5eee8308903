"""Amounts with a unit of measure."""

import re

from omni_models.processing.speech.abbreviations import table
from omni_models.processing.speech.english import words
from omni_models.processing.speech.english.rules import (
    Match,
    Rules,
    after,
    any_of,
    before,
    follows,
    is_attribute,
    precedes,
)
from omni_models.processing.speech.english.streets import COMPASS

RULES = Rules()
_UNITS = table("""
    nm nanometer, µm micrometer, mm millimeter, cm centimeter, m meter, km kilometer, in inch, ft foot,
    yd yard, yds yard, mi mile, ha hectare, ng nanogram, µg microgram, ug microgram, mcg microgram,
    mg milligram, g gram, kg kilogram, Kg kilogram, KG kilogram, kgs kilogram, oz ounce, lb pound, lbs pound,
    µL microliter, µl microliter, ml milliliter, mL milliliter, cl centiliter, dl deciliter, dL deciliter,
    l liter, L liter, cc C-C, gal gallon, qt quart, tsp teaspoon, tsps teaspoon, tbsp tablespoon,
    Tbsp tablespoon, tbsps tablespoon, tbs tablespoon, doz dozen, pcs piece, pc piece, pt point,
    cup cup, pts point,
    ns nanosecond, µs microsecond, ms millisecond, s second, sec second, secs second, min minute, mins minute,
    h hour, hr hour, hrs hour, d day, wk week, wks week, mo month, mos month, yr year, yrs year,
    mph mile per hour, MPH mile per hour, kph kilometer per hour, kmh kilometer per hour, kn knot, kts knot,
    mpg mile per gallon, rpm revolution per minute, bpm beat per minute, fps frame per second,
    wpm word per minute, dpi dot per inch, ppm part per million, ppb part per billion,
    psi pound per square inch, Hz hertz, kHz kilohertz, MHz megahertz, GHz gigahertz, dB decibel,
    kB kilobyte, KB kilobyte, kb kilobyte, MB megabyte, mb megabyte, GB gigabyte, gb gigabyte, TB terabyte,
    PB petabyte, KiB kibibyte, MiB mebibyte, GiB gibibyte, TiB tebibyte, Mb megabit, Gb gigabit,
    kbit kilobit, Mbit megabit, Gbit gigabit, kbps kilobit per second, Kbps kilobit per second,
    Mbps megabit per second, Gbps gigabit per second, px pixel, MP megapixel, mV millivolt, V volt,
    kV kilovolt, mA milliamp, A amp, mAh milliamp hour, Ah amp hour, mW milliwatt, W watt, kW kilowatt,
    MW megawatt, GW gigawatt, Wh watt hour, kWh kilowatt hour, MWh megawatt hour, GWh gigawatt hour,
    TWh terawatt hour, hp horsepower, Ω ohm, kΩ kilo-ohm, µF microfarad, J joule, kJ kilojoule, cal calorie,
    kcal kilocalorie, N newton, Nm newton meter, Pa pascal, hPa hectopascal, kPa kilopascal, MPa megapascal,
    atm atmosphere, mbar millibar, mmHg millimeter of mercury, mol mole, mmol millimole, µmol micromole,
    mEq milliequivalent, IU international unit, % percent, ‰ per mille, pct percent, ° degree, deg degree,
    °C degree Celsius, °F degree Fahrenheit, °c degree Celsius, °f degree Fahrenheit
""")
_IRREGULAR = {"foot": "feet"}
_UNCOUNTED = ("hertz", "percent", "per", "horsepower", "dozen")
_SHAPES = table("sq square, cu cubic, fl fluid, ² square, 2 square, ³ cubic, 3 cubic")
_PERIODS = "second|minute|hour|day|night|week|month|year|person|user|seat|share|unit|item|dose|barrel|head"
_UNIT = any_of(_UNITS)
_SHAPED = rf"(?:(?:sq|cu|fl)\.? ?)?{_UNIT}(?:[²³]|(?<=[mt])[23])?(?![\w&]|'[a-z])"
RATE = rf"(?: ?/ ?(?:\d+ ?)?(?:{_SHAPED}|(?:{_PERIODS})\b)|/[a-z]{{3,}}\b| per {_SHAPED}(?<! in))+"
"""What an amount is divided by: the end of "5 mg/kg/day"."""

RULES.replace(r"° ([CF])\b", r"°\1")
# A recipe gives each measure in two ways.
RULES.replace(
    r"(?:(?<=[\d ][gCF])|(?<=m[lL]|kg|cm|°[CF]))/(?=[\d ./]+(?:°|[CF]\b|oz|lb|fl|in|cup)|[Gg]as|fan)", " or "
)
RULES.replace(r"(?<=degrees )F\b", "Fahrenheit")
RULES.replace(r"(?<=degrees )C\b", "Celsius")


@RULES.reads(rf"{words.START}({words.DECIMAL})°(?: ?(\d+)['′](?: ?({words.DECIMAL})[\"″])?)? ?([NSEW])\b")
def _coordinate(match: Match) -> str:
    parts = zip(match.groups(), ("degree", "minute", "second"), strict=False)
    return " ".join([*(_measure(n, unit) for n, unit in parts if n), COMPASS[match[4]].lower()])


@RULES.reads(rf"{words.START}(\d\d?)['′] ?(\d\d?(?:\.\d)?)(?:[\"″]|''|(?![\w']))")
def _height(match: Match) -> str:
    return f"{_measure(match[1], 'foot')} {_measure(match[2], 'inch')}"


@RULES.reads(rf"{words.START}({words.AMOUNT})([\"″'′])(?!\w)")
def _prime(match: Match) -> str | None:
    """A prime mark after a number, unless it closes a quotation."""
    if re.search(rf"(?<!\w){match[2]}(?!\s)[^{match[2]}]*\Z", match.string[: match.start()]):
        return None
    return _measure(match[1], "inch" if match[2] in '"″' else "foot", is_attribute(match))


@RULES.reads(rf"{words.START}({words.DECIMAL}) ?([CF])\b(?![-+#]|\.[A-Za-z])")
def _temperature(match: Match) -> str | None:
    """A temperature without a degree sign, which could also be a seat's number."""
    cues = (
        r"(?i)\b(?:oven|bake|roast|(?:pre)?heat|temp\w*|fever|high|low|cold|hot|warm|boil\w*|freez\w*|minus)"
    )
    if len(match[1]) < 3 and not re.search(cues, match.string):
        return None
    return None if follows(match, "room|seat|gate|apt.?") else _measure(match[1], _UNITS[f"°{match[2]}"])


RULES.replace(r"(?<=\d)(h|m|min)(?=\d\d?(?:m|min|s)\b)", r"\1 ")  # 1h30m
RULES.replace(r"(?<=\d) c\.(?= [a-z])", " cup")
RULES.replace(r"\b(\d{2,3})/(\d{2,3})(?= ?mmHg)", r"\1 over \2")


@RULES.reads(
    rf"{words.START}(?:({words.AMOUNT})( to | by | and | or ))?({words.AMOUNT})([ -]?)({_SHAPED})({RATE})?"
)
def _amount_with_unit(match: Match) -> str | None:
    first, link, number, gap, unit, per = match.groups()
    if not (per or _is_unit(match, unit, gap)):
        return None
    name = _name(unit)
    if unit == "pt" and re.search(r"\b(?:milk|cream|beer|stock|water)\b", after(match)):
        name = "pint"
    if unit == "m" and not per:
        if re.search(r"(?:\d ?h|hours?) \Z", before(match)) or precedes(match, r"\d+ ?s|ago"):
            name = "minute"
        elif not gap and precedes(match, "people|users|viewers|views|copies|units|barrels|jobs|homes|years"):
            return f"{words.amount(number)} million"
    if first and link in (" and ", " or ") and not follows(match, "between"):
        start = first + link  # It may be a year, or anything else.
    else:
        start = words.amount(first) + link if first else ""
    return start + _measure(number, name, gap == "-" or is_attribute(match)) + rate(per or "")


@RULES.reads(
    rf"{words.START}({words.FRACTION})[ -](teaspoon|tablespoon|inch|mile|pound|hour|ounce|tablet)s?\b"
)
def _fraction_of_a_unit(match: Match) -> str:
    return _measure(match[1], match[2], f"-{match[2]}" in match[0] or is_attribute(match))


@RULES.reads(rf"(?:(?<=million )|(?<=billion )|(?<=thousand ))(?=\S\S)(?!in\b)({_SHAPED})({RATE})?")
def _after_a_scale(match: Match) -> str:
    return _plural(_name(match[1])) + rate(match[2] or "")


@RULES.reads(rf"(?<=\bper )(?=\S\S)(?!in\b){_SHAPED}")
def _after_per(match: Match) -> str:
    return _name(match[0])


@RULES.reads(rf"\b(?:km|mg|kg|mmol|kWh|[KMG]B|m)(?=/){RATE}|°[CF]\b")
def _without_amount(match: Match) -> str:
    unit, slash, rest = match[0].partition("/")
    return _plural(_name(unit)) + rate(slash + rest)


@RULES.reads(
    rf"(?<=[a-z]{{2}}[a-rt-z]s)(?:/(?:{_PERIODS}|s|sec|min|h|hr|mo|yr|wk)\b)+|(?<=\d)/(?:{_PERIODS}|[mdµ]?L)\b"
)
def _count_per_period(match: Match) -> str:
    return rate(match[0])


def rate(written: str) -> str:
    """The words for a match of `RATE`."""
    parts = (re.match(r"(\d*) ?(.*)", part.strip()) for part in re.split("/| per ", written)[1:])
    return "".join(
        f" per {_measure(part[1], _name(part[2])) if part[1] else _name(part[2])}" for part in parts if part
    )


def _is_unit(match: Match, unit: str, gap: str) -> bool:
    """Whether letters that are also a word, an initial or part of a name stand for a unit here."""
    if unit == "in":
        return gap != " " or bool(
            re.match(r"\. [a-z(]| (?:x|by|long|wide|tall|high|deep|thick|of)\b", after(match))
        )
    if unit == "s" and not gap:  # 100s of B-52s
        return not (precedes(match, "of") and re.fullmatch("10+s", match[0])) and before(match)[-1:] != "-"
    if unit == "A":
        return bool(re.search(r"\d ?[VW]\b|volt|watt|current|fuse|charg|circuit|breaker|draw", match.string))
    if unit in ("d", "N", "J") and gap != " ":
        return unit == "d" and precedes(match, r"ago|\d+ ?h")
    if len(unit) == 1 and unit.isalpha():
        is_label = follows(
            match, r"seat|row|gate|room|apt\.?|apartment|unit|size|figure|fig\.|iphone|section"
        )
        return not (is_label or re.match(r"\.[A-Za-z]|-[a-z]" if gap == " " else r"\.[A-Za-z]", after(match)))
    return True


def _name(written: str) -> str:
    if written in ("s²", "s2"):
        return "second squared"
    if written in _UNITS:
        return _UNITS[written]
    if match := re.fullmatch(rf"(?:(sq|cu|fl)\.? ?)?({_UNIT})([²³23])?", written):
        shape = match[1] or match[3]
        return f"{_SHAPES[shape]} {_UNITS[match[2]]}"
    return written


def _measure(number: str, name: str, singular: bool = False) -> str:
    said = words.amount(number)
    if singular or number == "1" or name == "percent":
        return f"{said.removeprefix('one ') if singular and '/' in number else said} {name}"
    if re.fullmatch(r"\d+/\d+", number):
        return f"{'half' if number == '1/2' else f'{said} of'} {words.with_article(name)}"
    return f"{said} {_plural(name)}"


def _plural(name: str) -> str:
    """The noun of "miles per hour" comes first, that of "square feet" last."""
    head, *rest = re.split(r"(?= per | of | Celsius| Fahrenheit)", name, maxsplit=1)
    *first, noun = head.split()
    if not (noun.endswith(_UNCOUNTED) or name.startswith("per ")):
        noun = _IRREGULAR.get(noun) or words.plural(noun)
    return " ".join([*first, noun]) + "".join(rest)

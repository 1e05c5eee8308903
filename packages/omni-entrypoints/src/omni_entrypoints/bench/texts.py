"""The texts to speak. The scripts in benchmarks/ load this file alone, so it imports nothing of Omni's."""

import random

_QUALITIES = (
    "quiet", "young", "tired", "cheerful", "careful", "famous", "patient", "curious",
    "friendly", "nervous", "clever", "gentle", "busy", "proud", "polite", "serious",
)  # fmt: skip
_PEOPLE = (
    "teacher", "sailor", "doctor", "farmer", "painter", "driver", "student", "baker",
    "pilot", "writer", "singer", "neighbor", "gardener", "visitor", "waiter", "nurse",
)  # fmt: skip
_ACTIONS = (
    "found", "carried", "dropped", "noticed", "bought", "painted", "left", "sold",
    "cleaned", "repaired", "borrowed", "wanted", "lost", "moved", "kept", "watched",
)  # fmt: skip
_LOOKS = (
    "small", "heavy", "yellow", "broken", "wooden", "strange", "large", "dusty",
    "bright", "simple", "green", "narrow", "round", "plain", "silver", "tiny",
)  # fmt: skip
_THINGS = (
    "basket", "clock", "bicycle", "table", "ladder", "mirror", "bottle", "lamp",
    "chair", "boat", "camera", "box", "guitar", "radio", "kettle", "bell",
)  # fmt: skip
_PLACES = (
    "station", "river", "market", "library", "bridge", "harbor", "school", "garden",
    "museum", "theater", "hotel", "forest", "tower", "factory", "airport", "castle",
)  # fmt: skip
_SENTENCE = (
    ("The", "One", "That", "Our", "My", "Your", "This", "Their"),
    _QUALITIES,
    _PEOPLE,
    _ACTIONS,
    ("a",),
    _LOOKS,
    _THINGS,
    ("near", "behind", "beside", "outside"),
    ("the",),
    _PLACES,
)


def text(seed: int, index: int, words: int = 30) -> str:
    """English sentences of ten words. Thirty words are one of 2**87 texts, so a run repeats none."""
    draw = random.Random(f"{seed}/{index}")
    starts = range(0, words, len(_SENTENCE))
    return " ".join(" ".join(map(draw.choice, _SENTENCE[: words - start])) + "." for start in starts)

"""Which preset speaker a voice's name stands for: its own, "default", or one of OpenAI's."""

from collections.abc import Collection, Mapping, Sequence

from omni_core.errors import InvalidRequestError

ALIASES = {
    "alloy": ("vivian", "chelsie", "af_alloy"),
    "ash": ("ryan", "ethan", "am_michael"),
    "ballad": ("aiden", "ethan", "bm_george"),
    "cedar": ("ryan", "ethan", "am_fenrir"),
    "coral": ("serena", "chelsie", "af_bella"),
    "echo": ("aiden", "ethan", "am_echo"),
    "fable": ("ryan", "ethan", "bm_fable"),
    "marin": ("serena", "chelsie", "af_heart"),
    "nova": ("vivian", "chelsie", "af_nova"),
    "onyx": ("uncle_fu", "ethan", "am_onyx"),
    "sage": ("sohee", "chelsie", "af_sarah"),
    "shimmer": ("ono_anna", "chelsie", "af_aoede"),
    "verse": ("aiden", "ethan", "am_puck"),
}
"""OpenAI's voices. Each is the first of these presets that the model has. None has a dialect."""


def language_key(name: str) -> str:
    """What the spellings of a language's name share, such as en-GB and en_GB."""
    return name.casefold().replace("-", "_")


def for_alias(
    alias: str, voices: Sequence[str], languages: Mapping[str, Collection[str]], language: str | None
) -> str:
    """The preset that one of OpenAI's names means. If `ALIASES` has none of the model's, the names take its
    presets in turn. Presets with `languages` count only if they speak `language`, or else the default's."""
    if languages:
        is_given = language is not None and language.casefold() != "auto"
        wanted = {language_key(name) for name in ([language or ""] if is_given else languages[voices[0]])}
        voices = [voice for voice in voices if not wanted.isdisjoint(map(language_key, languages[voice]))]
    named = {voice.lower(): voice for voice in voices}
    in_turn = voices[list(ALIASES).index(alias) % len(voices)] if len(voices) > 1 else "default"
    return next((named[one] for one in ALIASES[alias] if one in named), in_turn)


def preset(voice: str | None, speakers: Collection[str], default: str) -> str:
    """The speaker that `voice` names, in any case. If `default` is no speaker, the first by name is used."""
    names = {name.lower(): name for name in sorted(speakers)}
    wanted = "default" if voice is None else voice.lower()
    if wanted in names:
        return names[wanted]
    if wanted == "default":
        return names.get(default) or min(speakers)
    raise InvalidRequestError(
        f"Unknown voice {voice!r:.60}. Choose one of: default, {', '.join(names)}.", "voice"
    )


CLIENT_DEFAULT = "vivian"
"""The voice that vLLM-Omni's speech clients name in every request, also when they clone or design one."""

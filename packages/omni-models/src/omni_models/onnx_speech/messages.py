"""A voice, and what the processor tells the stage."""

import msgspec

SAMPLE_RATE = 24000


class Voice(msgspec.Struct):
    path: str
    name: str
    languages: list[str]
    """Names for the one language it speaks."""
    locale: str
    """The locale in lower case, such as "en-us" or "de"."""

    @property
    def is_english(self) -> bool:
        return self.locale.partition("-")[0] == "en"

    @property
    def day_first(self) -> bool:
        """Whether 03/04/2025 is the third of April in its locale."""
        return self.locale not in ("en", "en-us")

    def spoken_form(self, sentence: str) -> str:
        from omni_models.processing.speech.english import spoken_form  # Its rules are slow to compile.

        return spoken_form(sentence, self.day_first) if self.is_english else sentence


class Passage(msgspec.Struct):
    text: str
    voice: int = 0
    """The voice's place among the pipeline's."""

"""A seeded fuzz of the path from text to phonemes: the splitter, the rules for reading, and espeak-ng itself.

    python -m testing.harness.speech_fuzz --count 100000

The texts run in a child process, so that a crash of the native library is a finding and not the end.
"""

import argparse
import multiprocessing
import random
import re
import string
import sys
from functools import partial

from omni_models.onnx_speech.phonemes import to_phonemes
from omni_models.processing.speech.english import spoken_form
from omni_models.processing.speech.plain import plain_text
from omni_models.processing.speech.sentences import split

LANGUAGES = ["en", "en-us", "en", "en-us", "de", "ru", "fr", "es", "cmn", "ar", "hi", "vi", "tr", "fi", "el"]
"""espeak's names, taken in turn."""
SECONDS_PER_TEXT = 60
BLOCKS = [
    (0x00, 0x7F), (0x80, 0x24F), (0x250, 0x36F), (0x370, 0x3FF), (0x400, 0x4FF), (0x530, 0x5FF),
    (0x600, 0x6FF), (0x900, 0x97F), (0x980, 0xDFF), (0xE00, 0xFFF), (0x1000, 0x137F),
    (0x1E00, 0x1FFF), (0x2000, 0x218F), (0x2190, 0x2BFF), (0x3000, 0x33FF), (0x4E00, 0x9FFF),
    (0xAC00, 0xD7A3), (0xE000, 0xE010), (0xFB00, 0xFFFF), (0x1D400, 0x1D7FF), (0x1F000, 0x1FAFF),
    (0xE0000, 0xE01EF),
]  # fmt: skip
FRAGMENTS = """
    я ж ß é ñ ü ő ğ 你好 の 한 ก ह् ق α a I s 's s' un re ing ness lar ler the of to per in at No. Dr.
    St. Nov. May p.m. am U.S. e.g. Mon Chapter Henry IV XIV MMX $ € £ ¢ % ° °C kg km/h sq ft m² k bn
    x 0 1 00 07 12 31 100 555 1984 2025 1,000 3.50 .5 1/2 1/0 ½ ² 1st 90s 3:30 03/04/2025
    555-123-4567 v1.2.3 0x1F 1e9 http:// www. .com @ a@b.co ** * _ ` ``` ~~ # > - -- | [[ ]] [a](b)
    <b> </b> &amp; &#0; &#xD800; &#xE000; <tool_call> ... .. ?! 。 ， ' " ( ) \\ / ^ = + <
    👍🏽 1️⃣ \u200d \u0301 ٣ ５
""".split()  # noqa: SIM905
GAPS = ["", "", "", " ", " ", " ", ".", ". ", ", ", "-", "/", ":", "'", "\n", "\n\n"]


def text(seed, number):
    rng = random.Random(f"{seed} {number}")
    blocks = rng.sample(BLOCKS, rng.randint(1, 3))

    def atom():
        kind = rng.random()
        if kind < 0.5:
            return rng.choice(FRAGMENTS)
        if kind < 0.65:
            return "".join(rng.choices(string.digits, k=rng.choice([1, 2, 3, 4, 7, 20])))
        if kind < 0.72:
            return rng.choice(string.punctuation)
        return "".join(chr(rng.randint(*rng.choice(blocks))) for _ in range(rng.choice([1, 1, 2, 6])))

    def stretch():
        unit = "".join(atom() + rng.choice(GAPS) for _ in range(rng.choice([1, 1, 2, 4])))
        return (unit * rng.choice([1] * 12 + [3, 10, 40, 149, 300]))[:450]

    return "".join(stretch() for _ in range(rng.randint(1, 4)))


def read(written, language, phonemize):
    """What the cascade's speaker does before it runs the voice."""
    for sentence in split(written):
        said = plain_text(sentence.text)
        if language.startswith("en"):
            said = spoken_form(said, day_first=language == "en")
            assert not re.search(r"[0-9]", said), f"digits are left in {said!r}"
        to_phonemes(said, phonemize)


def read_unguarded(written, language, phonemize):
    """To show that these texts do find the library's faults."""
    phonemize(written.replace("\0", ""))


def run(count, seed=0, reader=read):
    """The texts that failed, each with its language and the child's exit code."""
    context, failures = multiprocessing.get_context("spawn"), []
    current = context.Value("q", 0, lock=False)
    while current.value < count:
        child = context.Process(target=_work, args=(current, count, seed, reader))
        child.start()
        seen = None
        while child.exitcode is None and seen != current.value:
            seen = current.value
            child.join(SECONDS_PER_TEXT)
        child.kill()  # If it hangs.
        child.join()
        if child.exitcode:
            failures.append((_language(current.value), child.exitcode, text(seed, current.value)))
            current.value += 1
    return failures


def _language(number):
    return LANGUAGES[number % len(LANGUAGES)]


def _work(current, count, seed, reader):
    from piper.phonemize_espeak import EspeakPhonemizer

    espeak = EspeakPhonemizer()
    while current.value < count:
        language = _language(current.value)
        reader(text(seed, current.value), language, partial(espeak.phonemize, language))
        current.value += 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--unguarded", action="store_true", help="give the texts to espeak-ng as they are")
    options = parser.parse_args()
    found = run(options.count, options.seed, read_unguarded if options.unguarded else read)
    for failure in found:
        print(*map(ascii, failure))
    print(f"{len(found)} of {options.count} texts failed.")
    sys.exit(bool(found))

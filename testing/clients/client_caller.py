"""A person who phones a voice agent: a microphone that runs in real time, and what came back.

A test plugs a client library in between, and fills `heard`, `answers`, `played` and `errors` from it.
"""

import asyncio
import difflib
import itertools
import re
import time
from importlib.metadata import distribution

import numpy as np
import soxr

from testing.harness.realtime_client import RATE, cough
from testing.harness.serving import wav_bytes

INSTRUCTIONS = "Answer in one short sentence."
FRANCE, SPAIN, ITALY = (f"What is the capital of {country}?" for country in ("France", "Spain", "Italy"))
TOPICS = {FRANCE: "Paris|France", ITALY: "Rom|Ital"}
FRAME_SECONDS = 0.02
FRAME_BYTES = 2 * round(RATE * FRAME_SECONDS)
PATIENCE_SECONDS = 90
TURN_MODEL = distribution("pipecat-ai").locate_file(
    "pipecat/audio/turn/smart_turn/data/smart-turn-v3.2-cpu.onnx"
)


class Caller:
    def __init__(self, server):
        self.heard, self.answers, self.errors = [], [], []
        """The client's transcripts of the caller, its finished answers, and its errors."""
        self.played = bytearray()
        self.is_playing = False
        self.is_stuck = False
        """Playback takes no time, unless this holds it up: then it lasts until it is interrupted."""
        self.interruptions = 0
        """How often the client stopped an answer that was playing."""
        self.may_interrupt_at = 0
        """The `time.monotonic()` before which the client would not hear an interruption."""
        self._server, self._unsent = server, bytearray()

    def speech(self, text):
        return self._server.speak({"input": text, "response_format": "pcm"}).raise_for_status().content

    async def words(self, pcm):
        file = wav_bytes(np.frombuffer(bytes(pcm), "<i2")[:, None], RATE)
        reply = await asyncio.to_thread(
            self._server.http.post, "/v1/audio/transcriptions", files={"file": file}
        )
        return reply.raise_for_status().json()["text"]

    async def microphone(self, rate=RATE):
        """Frames of 16-bit samples, without end."""
        start, resampler = time.monotonic(), soxr.ResampleStream(RATE, rate, 1, "int16", "QQ")
        for number in itertools.count():
            await asyncio.sleep(start + number * FRAME_SECONDS - time.monotonic())
            frame, self._unsent = self._unsent[:FRAME_BYTES], self._unsent[FRAME_BYTES:]
            samples = np.frombuffer(bytes(frame).ljust(FRAME_BYTES, b"\0"), np.int16)
            yield (samples if rate == RATE else resampler.resample_chunk(samples)).tobytes()

    async def until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert not self.errors and time.monotonic() < deadline, (self.heard, self.answers, self.errors)
            await asyncio.sleep(FRAME_SECONDS)

    async def say(self, text):
        """Returns once the client has the transcript."""
        count = len(self.heard)
        speech = await asyncio.to_thread(self.speech, text)
        self._unsent += speech
        await self.until(lambda: any(self.heard[count:]))
        heard = " ".join(self.heard[count:])
        assert is_like(heard, text) and letters(text.split()[-1]) in letters(heard), self.heard

    def interrupted(self):
        """For a test to call when the client stops its playback."""
        if self.is_playing:
            self.interruptions += 1
            self.is_playing = self.is_stuck = False
            self.played.clear()

    async def cough(self):
        self._unsent += cough()
        await self.until(lambda: not self._unsent)

    async def ask(self, question):
        """The answer must be on the question's topic, and what was played must be that answer."""
        await self.say(question)
        await self.until(lambda: self._has_answer and self._is_about(question))
        assert is_like(words := await self.words(self.played), self.answers[-1]), (words, self.answers)
        self.played.clear()

    @property
    def _has_answer(self):
        return self.answers and self.answers[-1] and self.played and not self.is_playing

    def _is_about(self, question):
        return re.search(TOPICS[question], self.answers[-1])

    async def converse(self, end_turn=None):
        """A cough, a question, and a second whose answer is interrupted by a third.

        `end_turn` makes a turn of the cough, which no detector can be relied on to do.
        """
        await self.cough()
        if end_turn:
            await end_turn()
        assert not self.played
        await self.ask(FRANCE)
        self.is_stuck, count = True, len(self.answers)
        await self.say(SPAIN)
        await self.until(lambda: self.is_playing and self.played)
        await self.until(lambda: time.monotonic() > self.may_interrupt_at)
        await self.say(ITALY)
        assert self.interruptions == 1
        # So small a thinker imitates the answers that were cut short, and where they were cut depends on the
        # clock. So this answer may be one word, or beside the point.
        await self.until(
            lambda: self._has_answer and (self._is_about(ITALY) or len(self.answers) == count + 2)
        )
        assert not self.errors


def is_like(heard, text):
    """Whisper tiny mishears a word now and then, depending on where a turn was cut."""
    return difflib.SequenceMatcher(None, letters(heard), letters(text), autojunk=False).ratio() > 0.75


def letters(text):
    return "".join(filter(str.isalpha, text.lower()))

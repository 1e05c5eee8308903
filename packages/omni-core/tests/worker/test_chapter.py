"""A long text's segments with the real table, loop and schedulers, on a modelled H100's clock."""

from collections import deque

import pytest

from omni_core import SamplingParams
from omni_core.orchestrator import AdmissionPolicy
from omni_core.outputs import Audio
from omni_core.request import Leg, Plan
from omni_core.runners.vocoder.frames import StreamInput
from testing.toys.modelled_gpu import FRAME, QWEN3_TTS, RATE, Client, World, first_audio, in_turn

SEGMENTS, FRAMES = 50, 250
PLANNING = 0.002
"""Seconds from a segment's start until the next is submitted."""


@pytest.fixture(autouse=True)
def idle_frontends(monkeypatch):
    monkeypatch.setattr(AdmissionPolicy, "loads_frontends", False)


class Chapter(Client):
    """A whole reply of `SEGMENTS` segments."""


class Reading(World):
    """A `Chapter` among its clients is submitted and read as a `Call` does it."""

    def _submit(self, client):
        if not isinstance(client, Chapter):
            return super()._submit(client)
        self._request, self._submitted, self._due = self._table.open(None, 0), 1, None
        self._segments = deque(self._table.submit(self._request, [self._plan()], AdmissionPolicy(), True))
        self._first, turn = self._segments[0], self._worker._turn
        self._worker._turn = lambda: turn() | self._feed(client)
        return self._segments[0]

    def _plan(self):
        talker = Leg("talker", (10_000 + self._submitted, 90), SamplingParams(max_tokens=FRAMES))
        return Plan(legs=[talker, Leg("code2wav", StreamInput(), output=True)])

    def _feed(self, client):
        if self._submitted < SEGMENTS and client.heard and self._segments[-1].dispatched:
            self._due = self._due or self.now + PLANNING
            if self.now >= self._due:
                self._submitted, self._due = self._submitted + 1, None
                has_more = self._submitted < SEGMENTS
                self._segments.append(self._table.submit_segment(self._request, 0, self._plan(), has_more))
        if client.ended is None and any(one.items or one.ended for one in self._segments):
            self._read(None, client)
        return False

    def _read(self, stream, client):
        if not isinstance(client, Chapter):
            return super()._read(stream, client)
        while True:
            head = self._segments[0]
            while head.items:
                stage, item, _ = head.items.popleft()
                if isinstance(item, Audio):
                    self._table.read(head, stage)
                    client.heard += len(item.samples) / RATE
            if not head.ended or len(self._segments) == 1:
                break
            self._segments.popleft()
        if head.ended and not head.has_more and client.ended is None:
            client.ended = self.now
            self._news.append(self._first.id)
        return client.ended is not None


def pace(chapter):
    assert chapter.heard == pytest.approx(SEGMENTS * FRAMES * FRAME)
    return chapter.heard / (chapter.ended - chapter.sent)


@pytest.mark.parametrize("earlier", [0, 1, 64, 600])
def test_a_chapter_fills_the_batch_whatever_came_before(earlier):
    world = Reading(QWEN3_TTS)
    in_turn(world, earlier, 1, rows=40, frames=30)
    [chapter] = world.run([Chapter(world.now)])
    assert pace(chapter) > 500


def test_live_streams_start_at_once_beside_a_chapter():
    world = Reading(QWEN3_TTS)
    in_turn(world, 64, 1, rows=40, frames=30)
    chapter, *live = world.run([Chapter(world.now), *(Client(world.now + n / 20, 40) for n in range(1, 40))])
    assert not any(client.underran for client in live) and first_audio(live, 100) < 0.05
    assert pace(chapter) > 300

"""A worker of a talker and a vocoder as arithmetic on a virtual clock, and clients that load it.

It schedules as the real one does: the talker takes the oldest requests that fit its slots, and the vocoder's
chunks double and go by deadline. On a GPU both have steps in flight, and share its time. On a CPU the stage
with the earlier deadline steps. The costs are models, not measurements.
"""

import math
import random
from collections import deque
from dataclasses import dataclass

from omni_core.orchestrator.requests.admission import CUSHION_SECONDS
from omni_core.runners.vocoder.base import FIRST_CHUNK_SECONDS


@dataclass(frozen=True)
class Costs:
    """In seconds, but for the counts."""

    frame: float
    slots: int
    step: float
    row: float
    prefill: float
    vocoder_step: float
    vocoder_frame: float
    vocoder_frames: int
    """In one step, at most."""
    first_chunk: int = 1
    largest_chunk: int = 16
    context: int = 0
    """Frames that the vocoder waits for and computes beside each chunk."""
    rounds: int = 1
    """Vocoder steps that a chunk goes through. Their costs add up to the ones above."""
    prefills: int = 24
    """In one step, at most."""
    is_gpu: bool = True
    paced: bool = False


H100 = Costs(0.08, 128, 0.0046, 25e-6, 4e-4, 8e-4, 23e-6, 256)
"""Like Qwen3-TTS 1.7B on an H100 with 128 slots, but at 5 ms a frame."""
DIFFUSION = Costs(0.02, 128, 0.001, 4e-6, 1e-3, 0.03, 1.7e-4, 768, 12, 192, 48, 10, paced=True)
"""Like Qwen2.5-Omni: a vocoder that is costly, and most so for the first chunks."""
CPU = Costs(0.08, 16, 0.008, 0.002, 0.01, 0.002, 0.001, 32, prefills=4, is_gpu=False)
TOO_SLOW = Costs(0.08, 16, 0.1, 0.01, 0.3, 0.01, 0.01, 32, prefills=4, is_gpu=False)


@dataclass(eq=False)
class Client:
    sent: float
    frames: int
    live: bool = True
    admitted: float | None = None
    refused: bool = False
    is_patient: bool = False
    talked: int = 0
    spoken: int = 0
    rounds: int = 0
    talker_due: float = 0.0
    first_audio: float | None = None
    due: float = 0.0
    underran: bool = False
    ended: float | None = None


def arrivals(rng, costs, rate, seconds, burst=1, whole=0.0):
    """Requests for `rate` seconds of sound a second, 10 s each on average, in Poisson bursts."""
    now, clients = 0.0, []
    while now < seconds:
        lengths = [round(rng.uniform(4, 16) / costs.frame) for _ in range(burst)]
        clients += [Client(now, frames, rng.random() >= whole) for frames in lengths]
        now += rng.expovariate(rate / 10 / burst)
    return clients


class World:
    """`admission` may be None. Each step takes up to a fifth more or less than its cost."""

    def __init__(self, costs, admission, max_wait=2.0, seed=0):
        self.costs, self.admission, self.max_wait, self.rng = costs, admission, max_wait, random.Random(seed)
        self.now, self.waiting, self.running = 0.0, deque(), []
        self._talker_lead = 0.0
        """The device time that the talker has had more than the vocoder, while both had work."""

    def run(self, clients, again_until=0.0):
        """Until `again_until`, a client whose request has ended sends the next. Gives all requests."""
        self._coming, self._all, self._again_until = deque(clients), list(clients), again_until
        while self._coming or self.waiting or self.running:
            if not self.waiting and not self.running:
                self.now = max(self.now, self._coming[0].sent)
            self._admit()
            self._step()
        return self._all

    def _admit(self):
        while self._coming and self._coming[0].sent <= self.now:
            self.waiting.append(self._coming.popleft())
        while self.waiting:
            client, admission = self.waiting[0], self.admission
            if not admission or (admission.has_room(client.live) and admission.load < 2 * self.costs.slots):
                client.is_patient = bool(admission) and admission.gives_way(client.live)
                client.admitted = self.now
                client.talker_due = client.due = self.now + CUSHION_SECONDS * client.is_patient
                self.running.append(client)
                if admission:
                    paced = client.live and self.costs.paced
                    admission.enter(client, client.live, admission.cushion(client.live), paced=paced)
            elif self.now - client.sent > self.max_wait:
                client.refused = True
            else:
                break
            self.waiting.popleft()

    def _chunk(self, client):
        costs = self.costs
        wanted = min(costs.largest_chunk, max(costs.first_chunk, client.spoken))
        if client.talked == client.frames:
            return min(wanted, client.frames - client.spoken)
        return wanted if client.talked >= client.spoken + wanted + costs.context else 0

    def _urgency(self, client):
        return client.due + FIRST_CHUNK_SECONDS * (
            self.costs.paced and not (client.spoken or client.is_patient)
        )

    def _step(self):
        talking = [client for client in self.running if client.talked < client.frames][: self.costs.slots]
        ready = sorted(filter(self._chunk, self.running), key=self._urgency)
        began, is_shared = self.now, bool(ready and talking)
        if is_shared and self.costs.is_gpu:
            vocodes = self._talker_lead > 0
        else:
            vocodes = ready and ready[0].due <= min((one.talker_due for one in talking), default=math.inf)
        if vocodes:
            self._vocode(ready)
        elif talking:
            self._talk(talking)
        self._talker_lead += is_shared * (began - self.now if vocodes else self.now - began)

    def _spend(self, seconds):
        self.now += seconds * self.rng.uniform(0.8, 1.2)

    def _talk(self, talking):
        costs = self.costs
        old = sum(client.talked > 0 for client in talking)
        rows = talking[: old + costs.prefills]
        self._spend(costs.step + costs.row * len(rows) + costs.prefill * (len(rows) - old))
        for client in rows:
            client.talker_due = (
                client.talker_due if client.talked or client.is_patient else self.now
            ) + costs.frame
            client.talked += 1

    def _vocode(self, ready):
        costs = self.costs
        # Windows of any size are packed together. Plain chunks are padded to the most urgent one.
        shape = costs.largest_chunk if costs.context else self._chunk(ready[0])
        batch, used = [], 0
        for client in ready:
            size = self._chunk(client) + costs.context if costs.context else shape
            if self._chunk(client) <= shape and used + size <= costs.vocoder_frames:
                batch.append(client)
                used += size
        self._spend((costs.vocoder_step + costs.vocoder_frame * used) / costs.rounds)
        for client in batch:
            client.rounds += 1
            if client.rounds % costs.rounds == 0:
                self._play(client, self._chunk(client))

    def _play(self, client, frames):
        seconds = frames * self.costs.frame
        if client.first_audio is not None:
            client.underran |= self.now > client.sent + client.first_audio + client.spoken * self.costs.frame
        client.due = (client.due if client.spoken or client.is_patient else self.now) + seconds
        client.spoken += frames
        is_held = self.admission and self.admission.made(client, seconds, self.now)
        if client.first_audio is None and not (is_held and client.spoken < client.frames):
            client.first_audio = self.now - client.sent
        if client.spoken == client.frames:
            client.ended = self.now
            self.running.remove(client)
            if self.admission:
                self.admission.leave(client)
            if self.now < self._again_until:
                self._all.append(Client(self.now, client.frames, client.live))
                self._coming.append(self._all[-1])


def throughput(costs, clients):
    served = [client for client in clients if not client.refused]
    seconds = max(client.ended for client in served) - clients[0].sent
    return sum(client.frames for client in served) * costs.frame / seconds


def unspoiled(clients):
    """The share of the admitted listeners that had no underrun."""
    heard = [client for client in clients if client.live and not client.refused]
    return sum(not client.underran for client in heard) / len(heard)

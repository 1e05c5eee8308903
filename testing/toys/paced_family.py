"""A family whose steps only sleep, for as long as a `modelled_load.Costs` says.

Serve it as `testing.toys.paced_family:h100`, `:cpu` or `:free`. A text is its number of frames, and a text
that begins with "stuck" takes a place and never gets a frame. Each frame's samples are its number / 1000.
"""

import re
import time
from dataclasses import dataclass
from functools import partial

import numpy as np

from omni_core.device.budget import MemoryDemand
from omni_core.outputs import Audio
from omni_core.pipeline import Family, Pipeline, Processor, StageSpec
from omni_core.request import Leg, Plan
from omni_core.stage import Job, Usage
from testing.toys import modelled_load

RATE = 24000
FREE = modelled_load.Costs(0.08, 128, 0, 0, 0, 0, 0, 256)


@dataclass(eq=False)
class Held:
    job: Job
    made: int = 0
    fed: int = 0
    ended: bool = False


class Sleeper:
    def __init__(self, costs, context):
        self.costs, self.slots, self.held = costs, context.options.max_num_seqs or costs.slots, {}

    def load(self):
        return MemoryDemand(weights=0, working=0, max_num_seqs=self.slots)

    def start(self, budget):
        pass

    def add(self, job):
        self.held[job.id] = Held(job)

    def abort(self, request):
        self.held.pop(request, None)

    def deadline(self):
        return min((one.job.deadline for one in self.ready()), default=None)

    def collect(self):
        return False

    def reset_cache(self):
        pass

    def usage(self):
        return Usage(requests=len(self.held))

    def finish(self, one):
        self.abort(one.job.id)
        one.job.finish("stop", tokens_out=one.made)


class Talker(Sleeper):
    def ready(self):
        return [one for one in self.held.values() if one.job.credit > 0 and one.job.input][: self.slots]

    def launch(self):
        costs, rows = self.costs, self.ready()
        new = sum(not one.made for one in rows)
        time.sleep(costs.step + costs.row * len(rows) + costs.prefill * new)
        for one in rows:
            one.made += 1
            one.job.made(costs.frame)
            one.job.send(1)
            if one.made == one.job.input:
                self.finish(one)
        return len(rows)


class Vocoder(Sleeper):
    def __init__(self, costs, context):
        super().__init__(costs, context)
        self.due = {}

    def feed(self, request, payload):
        self.held[request].fed += payload
        self.settle(self.held[request])

    def end(self, request, reason):
        self.held[request].ended = True
        self.settle(self.held[request])

    def abort(self, request):
        self.due.pop(self.held.pop(request, None), None)

    def settle(self, one):
        wanted = min(self.costs.largest_chunk, max(self.costs.first_chunk, one.made))
        if one.ended and one.made == one.fed:
            self.finish(one)
        elif one.ended or one.fed - one.made >= wanted:
            self.due[one] = min(wanted, one.fed - one.made)

    def ready(self):
        return [one for one in self.due if one.job.credit > 0]

    def launch(self):
        costs, ready = self.costs, sorted(self.ready(), key=lambda one: one.job.deadline)
        shape = self.due[ready[0]]
        batch = [one for one in ready if self.due[one] <= shape][: costs.vocoder_frames // shape]
        time.sleep(costs.vocoder_step + costs.vocoder_frame * shape * len(batch))
        for one in batch:
            frames = self.due.pop(one)
            numbers = np.arange(one.made, one.made + frames, dtype=np.float32) / 1000
            one.job.output(Audio(numbers.repeat(round(costs.frame * RATE))))
            one.job.made(frames * costs.frame)
            one.job.consumed(frames)
            one.made += frames
            self.settle(one)
        return len(batch)


class Reader(Processor):
    def plan(self, request, max_model_len):
        text = request.speech.text if request.speech else request.prompt
        frames = 0 if text.startswith("stuck") else int(re.match(r"\d*", text)[0] or 1)
        return Plan(legs=[Leg("talker", frames), Leg("vocoder", 0, output=True)])


class Paced(Family):
    def __init__(self, costs):
        self.costs = costs

    def pipeline(self, files, deployment):
        talker = StageSpec(name="talker", build=partial(Talker, self.costs), input=int, sends=int)
        vocoder = StageSpec(name="vocoder", build=partial(Vocoder, self.costs), input=int, output="audio")
        return Pipeline(stages=(talker, vocoder), processor=Reader, sample_rate=RATE)


h100, cpu, free = map(Paced, (modelled_load.H100, modelled_load.CPU, FREE))

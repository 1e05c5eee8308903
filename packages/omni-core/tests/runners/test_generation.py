"""The generation runner under random load, on a model whose sound is the running sum of its codes."""

import random

import numpy as np
import pytest
import torch

from omni_core import StageError
from omni_core.outputs import Audio, Finished
from omni_core.runners.vocoder import streaming
from omni_core.runners.vocoder.frames import Frames, StreamInput
from omni_core.runners.vocoder.streaming import StreamingModel, StreamingVocoderRunner
from omni_core.stage import UNBOUNDED, Consumed, Job
from testing.harness import stages
from testing.harness.scarcity import starve


class RunningSum(StreamingModel):
    codebooks, codebook_size, samples_per_frame, seconds_per_frame = 1, 100, 1, 0.08

    def allocate(self, memory, slots, max_frames):
        self.sums = memory.zeros("state", (slots, 1), torch.float32)
        return [self.sums]

    def forward(self, codes, streams):
        sums = self.sums[streams.slots] * (streams.offsets > 0)[:, None] + codes[..., 0].cumsum(1)
        self.sums[streams.slots] = sums.gather(1, (streams.lengths - 1).clamp(min=0)[:, None])
        return sums


def runner(**options):
    return stages.start(lambda context: StreamingVocoderRunner(context, RunningSum), **options)


def frames(*codes, silent=False):
    column = np.array(codes, np.int64).reshape(-1, 1)
    return Frames(column, silent, None if silent else -column.astype(np.float32))


def say(stage, primer):
    """The first sound after a primer, and the steps until then."""
    before = stage.usage().steps
    job = stages.work(stage, Job(99, StreamInput()), [frames(*primer, silent=True), frames(1)])
    return stages.notices(job, Audio)[0].samples[0], stage.usage().steps - before


@pytest.mark.parametrize("seed", range(30))
def test_state_follows_its_request_through_batches_and_swaps(seed):
    rng = random.Random(seed)
    stage = runner(max_num_seqs=rng.randint(1, 3), codec_chunk_frames=rng.choice([1, 5, 16]))
    if seed % 2:
        with torch.inference_mode():
            stage.capture()
    failures = starve(stage, seed, 0.2 if seed % 3 == 0 else 0)
    jobs = [
        Job(n, StreamInput(rng.choice([None, 0, 3])), has_upstream=True, output_credit=1) for n in range(8)
    ]
    voices = [[], *(rng.choices(range(100), k=21) for _ in range(3))]
    primers = {job: rng.choice(voices) for job in jobs}
    say(stage, voices[1])  # Those in this voice find its state kept.
    spoken = {job: [] for job in jobs}
    stages.drive(stage, jobs)
    for job in jobs:
        stage.feed(job.id, frames(*primers[job], silent=True))
    with torch.inference_mode():
        for _ in range(400):
            action, job = rng.random(), rng.choice(jobs)
            if action < 0.4:
                spoken[job].append(rng.randrange(100))
                stage.feed(job.id, frames(spoken[job][-1]))
            elif action < 0.5:
                job.output_credit += 1
            elif action < 0.8 and stage.deadline() is not None:
                stage.launch()
            else:
                stage.collect()
            assert job.output_credit >= 0
    for job in jobs:
        job.output_credit = UNBOUNDED
        stage.end(job.id, "length")
        stages.drive(stage)
        chunks = stages.notices(job, Audio)
        assert [x for chunk in chunks for x in chunk.samples] == list(
            sum(primers[job]) + np.cumsum(spoken[job])
        )
        assert [x for chunk in chunks for x in chunk.codes[:, 0]] == spoken[job]
        assert all((chunk.logprobs == -chunk.codes).all() for chunk in chunks)
        assert sum(notice.count for notice in stages.notices(job, Consumed)) == 1 + len(spoken[job])
        assert [notice.reason for notice in stages.notices(job, Finished)] == ["length"]
    usage = stage.usage()
    assert (usage.requests, usage.slots) == (0, 0) and usage.preemptions
    assert bool(failures) == (seed % 3 == 0)


def test_out_of_memory_shortens_chunks_and_fails_only_what_cannot_fit():
    def allocate(_, inputs, output):
        if inputs[0].numel() > 4 or inputs[0].max() == 99:
            raise torch.OutOfMemoryError

    stage, jobs = runner(), [Job(n, StreamInput(0), has_upstream=True) for n in range(3)]
    stage.model.register_forward_hook(allocate)
    for job, code in zip(jobs, (1, 99, 2), strict=True):
        stage.add(job)
        stage.feed(job.id, frames(*[code] * 40))
        stage.end(job.id, "stop")
    stages.drive(stage)
    heard = [[x for chunk in stages.notices(job, Audio) for x in chunk.samples] for job in jobs]
    assert heard == [list(range(1, 41)), [], list(range(2, 81, 2))]
    assert ["out of memory" in str(stages.notices(job, StageError)) for job in jobs] == [False, True, False]
    assert stage.usage().slots == 0


@pytest.mark.parametrize(
    ("first", "sizes"),
    [(None, [1, 1, 2, 4, 8, 16, 8]), (3, [3, 3, 6, 12, 16]), (0, [16, 16, 8]), (99, [16, 16, 8])],
)
def test_chunks_start_small_and_double(first, sizes):
    stage, job = runner(), Job(0, StreamInput(first), has_upstream=True)
    stage.add(job)
    for _ in range(40):
        stage.feed(0, frames(1))
        stages.drive(stage)
    stage.end(0, "stop")
    stages.drive(stage)
    assert [len(chunk.samples) for chunk in stages.notices(job, Audio)] == sizes


@pytest.mark.parametrize("code", [-1, 100])
def test_a_code_outside_the_codebook_is_refused(code):
    stage = runner()
    stage.add(Job(0, StreamInput(), has_upstream=True))
    with pytest.raises(StageError, match="below 100"):
        stage.feed(0, frames(5, code))
    assert stage.deadline() is None


def test_a_voice_that_was_heard_before_takes_as_few_steps_as_a_preset(monkeypatch):
    monkeypatch.setattr(streaming, "MAX_PRIMED", 2)
    stage = runner()
    assert say(stage, []) == (1, 1)
    for code, steps in [(2, 9), (3, 9), (2, 1), (4, 9), (2, 1), (4, 1), (3, 9)]:
        assert say(stage, [code] * 125) == (125 * code + 1, steps)
    assert stage.usage().cache_hits == 3 * 125
    uncached = runner(enable_prefix_caching=False)
    assert [say(uncached, [2] * 125) for _ in range(2)] == [(251, 9)] * 2


def test_known_voices_are_swapped_in_before_their_first_frames_while_slots_are_to_spare():
    stage = runner(max_num_seqs=4)
    say(stage, [2] * 20)
    jobs = [Job(n, StreamInput(), has_upstream=True) for n in range(6)]
    for job in jobs:
        stage.add(job)
        stage.feed(job.id, frames(*[2] * 20, silent=True))
    stage.abort(5)
    stages.drive(stage)
    assert stage.usage().slots == 3
    for job in jobs[:5]:
        stage.feed(job.id, frames(1))
    stages.drive(stage)
    assert [stages.notices(job, Audio)[0].samples.tolist() for job in jobs[:5]] == [[41]] * 5


def test_no_state_from_before_new_weights_is_kept():
    stage, job = runner(), Job(0, StreamInput(), has_upstream=True)
    say(stage, [2] * 20)
    stage.add(job)
    stage.feed(0, frames(*[3] * 20, silent=True))
    stages.drive(stage)
    stage.reset_cache()
    stage.feed(0, frames(1))
    stages.drive(stage)
    assert [say(stage, [code] * 20) for code in (2, 3)] == [(41, 3), (61, 3)]


def test_a_primer_in_two_chunks_is_not_taken_for_its_first():
    stage = runner()
    for _ in range(2):
        chunks = [frames(2, silent=True), frames(3, silent=True), frames(1)]
        assert stages.notices(stages.work(stage, Job(0, StreamInput()), chunks), Audio)[0].samples == [6]
        assert say(stage, [2])[0] == 3

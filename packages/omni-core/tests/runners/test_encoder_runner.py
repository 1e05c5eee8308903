"""The encoder runner on a toy network, whose result for a piece is the running sum of its numbers."""

import random

import numpy as np
import pytest
import torch

from omni_core.device.device import bucket_for
from omni_core.outputs import Finished
from omni_core.runners.encoder.model import EncoderModel, Network, Piece
from omni_core.runners.encoder.runner import EncoderRunner
from omni_core.stage import Job, Sent
from testing.harness import stages


class Sums(Network):
    limit = 16

    def __init__(self, device, scale):
        self.device, self.scale = device, scale
        self.inputs = device.memory.zeros("state", (2, self.limit), torch.float32)
        self.outputs = device.memory.zeros("state", (self.limit,), torch.float32)
        self.steps, self.has_memory_for = [], lambda pieces: True

    def shapes(self):
        return [16, 8, 4]

    def shape_for(self, pieces, padded):
        return bucket_for(sum(piece.size for piece in pieces), [4, 8, 16] if padded else [])

    def upload(self, pieces, shape):
        if not self.has_memory_for(pieces):
            raise torch.OutOfMemoryError
        self.steps.append([piece.data for piece in pieces])
        host = np.zeros((2, self.limit), np.float32)
        rows = [(value, n + 1) for n, piece in enumerate(pieces) for value in piece.data]
        host[:, : len(rows)] = np.array(rows).reshape(-1, 2).T
        self.device.upload(host, self.inputs)

    def compute(self, shape):
        values, owners = self.inputs[:, :shape]
        seen = (owners[:, None] == owners).tril()
        self.outputs[:shape] = torch.where(seen, values, 0).sum(1) * self.scale

    def output(self, pieces, shape):
        ends = np.cumsum([0, *(piece.size for piece in pieces)])
        return self.outputs[: ends[-1]], list(map(slice, ends, ends[1:]))

    def compute_large(self, piece):
        for _ in range(piece.size // self.limit):
            if not self.has_memory_for([piece]):
                raise torch.OutOfMemoryError
            self.steps.append("large")
            yield
        return torch.tensor(piece.data, dtype=torch.float32).cumsum(0) * self.scale


class Toy(EncoderModel):
    """A job's input has, for each item, the scale of its network and its pieces."""

    def __init__(self, device, device_bytes):
        self.networks, self.device_bytes = [Sums(device, 1), Sums(device, 2)], device_bytes

    def items(self, job):
        def pieces(scale, runs):
            for run in runs:
                yield Piece(self.networks[scale - 1], len(run), repr(run).encode(), run)

        return [pieces(*item) for item in job.input]

    def deliver(self, job, item, results):
        job.send((item, [result.values for result in results]))


def start(device_bytes=0, cache_bytes=1 << 20):
    return stages.start(
        lambda context: EncoderRunner(context, lambda: Toy(context.device, device_bytes), cache_bytes)
    )


def job(id, *items, **fields):
    return Job(id, items, has_downstream=True, **fields)


def results(job):
    return [values for sent in stages.notices(job, Sent) for values in sent.payload[1]]


def check(job):
    assert [sent.payload[0] for sent in stages.notices(job, Sent)] == list(range(len(job.input)))
    expected = [(scale * np.cumsum(run)).tolist() for scale, runs in job.input for run in runs]
    assert [values.tolist() for values in results(job)] == expected
    assert job.sends_on_device or all(isinstance(values, np.ndarray) for values in results(job))
    assert len(stages.notices(job, Finished)) == 1 and not job.failed


@pytest.mark.parametrize("seed", range(40))
@torch.inference_mode()
def test_any_mix_of_requests_aborts_resets_and_shortages(seed):
    rng = random.Random(seed)
    stage = start(rng.choice([0, 100, 1 << 20]), rng.choice([0, 4000, 1 << 20]))
    if seed % 2:
        stage.capture()
    for network in stage.model.networks:
        network.has_memory_for = lambda pieces: len(pieces) < 2 or rng.random() > 0.2
    runs = [[rng.randrange(9) for _ in range(rng.choice([1, 2, 5, 16, 17, 50]))] for _ in range(12)]
    jobs, aborted = [], set()
    for _ in range(400):
        action = rng.random()
        if action < 0.08:
            items = [
                (rng.choice([1, 2]), rng.choices(runs, k=rng.randrange(6))) for _ in range(rng.randrange(4))
            ]
            fields = {"priority": rng.randrange(2), "send_credit": 1, "sends_on_device": rng.random() < 0.7}
            jobs.append(job(len(jobs), *items, **fields))
            stage.add(jobs[-1])
        elif action < 0.1 and jobs:
            aborted.add(gone := rng.randrange(len(jobs)))
            stage.abort(gone)
        elif action < 0.12:
            stage.collect()
            stage.reset_cache()
        elif action < 0.3 and jobs:
            rng.choice(jobs).send_credit += 1
        elif action < 0.5:
            stage.collect()
        elif stage.deadline() is not None:
            stage.launch()
        assert all(one.send_credit >= 0 for one in jobs)
        assert stage.results.held <= stage.results.device_bytes
    for one in jobs:
        one.send_credit += 3
    stages.drive(stage)
    for one in jobs:
        if one.id not in aborted:
            check(one)
        one.outbox.clear()
    stage.reset_cache()
    assert stage.usage().requests == stage.results.held == 0


def test_a_step_packs_many_requests_and_encodes_equal_pieces_once():
    stage, jobs = start(), [job(n, (1, [[n % 4, 1, 2]])) for n in range(8)]
    stages.drive(stage, jobs)
    stages.drive(stage, [again := job(8, (1, [[0, 1, 2], [9]]))])
    for one in (*jobs, again):
        check(one)
    assert stage.model.networks[0].steps == [[[n, 1, 2] for n in range(4)], [[9]]]
    assert stage.usage().cache_hits == 5


@pytest.mark.parametrize("runs", [[[n] * 16 for n in range(20)], [[1] * 16 * 20]], ids=["many", "large"])
@torch.inference_mode()
def test_a_short_request_waits_for_at_most_one_step_of_a_long_one(runs):
    stage = start()
    stage.add(long := job(0, (1, runs)))
    stage.launch()
    stage.add(short := job(1, (1, [[7]])))
    for _ in range(2):
        stage.collect()
        stage.launch()
    stage.collect()
    check(short)
    assert not long.outbox
    stages.drive(stage)
    check(long)


def test_results_past_the_device_s_bytes_go_through_the_host():
    stage = start(device_bytes=2 * 16 * 4, cache_bytes=0)
    jobs = [job(n, (1, [[n] * 16]), sends_on_device=True) for n in range(4)]
    stages.drive(stage, jobs[:3])
    assert [torch.is_tensor(*results(one)) for one in jobs[:3]] == [True, True, False]
    jobs[0].outbox.clear()
    stages.drive(stage, jobs[3:])
    assert torch.is_tensor(*results(jobs[3]))


@pytest.mark.parametrize(
    ("runs", "words"),
    [
        ([[1, np.inf]], "not finite"),
        ([[13]], "out of memory"),
        ([[13] * 40], "out of memory"),
        ([5], "len"),
        ([["x"]], "could not convert"),
    ],
)
def test_a_fault_ends_one_request_alone(runs, words):
    stage = start()
    stage.model.networks[0].has_memory_for = lambda pieces: all(13 not in piece.data for piece in pieces)
    before, bad, after = job(0, (1, [[1]])), job(1, (1, [[4], *runs])), job(2, (1, [[2], [4]]))
    stages.drive(stage, [before, bad, after])
    check(before)
    check(after)
    [error] = stages.notices(bad, Exception)
    assert words in str(error) and stage.usage().requests == 0


def test_a_fault_of_the_device_ends_the_worker():
    def fault(pieces):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    stage = start()
    stage.model.networks[0].has_memory_for = fault
    with pytest.raises(RuntimeError, match="illegal memory access"):
        stages.drive(stage, [job(0, (1, [[1]]))])

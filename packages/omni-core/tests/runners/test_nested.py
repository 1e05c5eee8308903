"""Scripts over inner stages, with aborts and failures at random moments."""

import random
from functools import partial

import pytest

from omni_core.outputs import Finished, Text
from omni_core.request import Leg
from omni_core.runners.nested import NestedRunner, receive, relay
from omni_core.runners.oneshot import OneShotModel, OneShotRunner
from omni_core.stage import UNBOUNDED, Consumed, Job
from testing.harness import stages


class Appending(OneShotModel):
    def __init__(self, letter):
        self.letter = letter

    def run(self, item):
        if item.startswith("!"):
            raise ValueError(item)
        return item + self.letter

    def deliver(self, job, result):
        job.send(result)
        job.output(Text(result))


def nested(script, max_scripts):
    def build(context):
        inner = {letter: OneShotRunner(context, partial(Appending, letter)) for letter in "ab"}
        return NestedRunner(context, inner, script, max_scripts)

    return stages.start(build)


def twice(running, job):
    """Each word passes both stages, and then all of them together pass the first again."""
    running.append(job.id)
    try:
        outcomes = yield [[Leg("a", word), Leg("b", None, output=True)] for word in job.input]
        [(chunks, _)] = yield [[Leg("a", " ".join(outcome.chunks[0].text for outcome in outcomes))]]
        if "?" in chunks[0]:
            raise KeyError("the script's own fault")
        job.output(Text(chunks[0]))
        job.finish("stop")
    finally:
        running.remove(job.id)


@pytest.mark.parametrize("seed", range(20))
def test_each_request_gets_its_own_result_and_leaves_nothing_behind(seed):
    chance, running, jobs, aborted = random.Random(seed), [], [], set()
    stage = nested(partial(twice, running), 3)
    for id_ in range(25):
        marks = chance.choices(["", "!", "?"], [10, 1, 1], k=chance.randrange(4))
        jobs.append(Job(id_, [f"{mark}{id_}.{n}" for n, mark in enumerate(marks)]))
        stage.add(jobs[-1])
        if chance.random() < 0.3 and not (victim := chance.choice(jobs)).outbox:
            stage.abort(victim.id)
            aborted.add(victim)
        for _ in range(chance.randrange(3)):
            stage.collect() if stage.deadline() is None else stage.launch()
        assert len(running) <= 3
    stages.drive(stage)
    for job in jobs:
        said = [type(notice) for _, notice in job.outbox]
        if job in aborted:
            assert said == []
        elif marks := {word[0] for word in job.input} & {"!", "?"}:
            assert said == [ValueError if "!" in marks else KeyError]
        else:
            assert said == [Text, Finished]
            assert job.outbox[0][1].text == " ".join(f"{word}ab" for word in job.input) + "a"
    assert not (
        running or stage._plans or any(one.usage().requests for one in (stage, *stage.stages.values()))
    )


def test_waiting_requests_begin_by_priority_then_age():
    outbox, stage = [], nested(partial(twice, []), 1)
    stages.drive(
        stage, [Job(id_, ["x"], priority=rank, outbox=outbox) for id_, rank in enumerate([1, 1, 0, 1, 0])]
    )
    assert [job.id for job, notice in outbox if isinstance(notice, Finished)] == [0, 2, 4, 1, 3]


def echo(job):
    """Each chunk from the stage before passes both stages, and is output at once."""
    ended = None
    while not ended:
        words, ended = yield from receive()
        for word in words:
            yield from relay([Leg("a", word), Leg("b", None, output=True)], job.output)
    job.finish(ended)


@pytest.mark.parametrize("seed", range(10))
def test_a_script_that_is_fed_keeps_its_order_and_its_credit(seed):
    chance, stage = random.Random(seed), nested(echo, UNBOUNDED)
    jobs = [Job(id_, None, has_upstream=True, output_credit=0) for id_ in range(4)]
    words = {job: [f"{job.id}.{n}" for n in range(job.id * 3)] for job in jobs}
    left = {job: [*words[job], None] for job in jobs}
    stages.drive(stage, jobs)
    while stage.usage().requests:
        job = chance.choice(jobs)
        job.output_credit += chance.random() < 0.5
        if left[job] and chance.random() < 0.7:
            word = left[job].pop(0)
            stage.feed(job.id, word) if word else stage.end(job.id, "length")
        stages.drive(stage)
        assert job.output_credit >= 0
    for job in jobs:
        assert [chunk.text for chunk in stages.notices(job, Text)] == [f"{word}ab" for word in words[job]]
        assert sum(credit.count for credit in stages.notices(job, Consumed)) == len(words[job])
        assert [end.reason for end in stages.notices(job, Finished)] == ["length"]

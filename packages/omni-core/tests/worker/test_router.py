"""Two workers' routers, joined by hand, so that messages can be reordered and lost."""

from collections import defaultdict

import pytest
from msgspec.structs import replace

from omni_core import Deployment, SamplingParams
from omni_core.ipc.connectors import Connectors, Node
from omni_core.ipc.messages import ORCHESTRATOR, Abort, Add, Failure, Peer, WireLeg, encode
from omni_core.outputs import Audio, Finished
from omni_core.worker.router import Router
from testing.harness import stages
from testing.toys import toy_family


class Post:
    def __init__(self):
        self.boxes = defaultdict(list)

    def connect(self, address, endpoint):
        pass

    def send(self, address, body):
        self.boxes[address].append(body)


@pytest.fixture
def workers(tmp_path):
    files, deployment, post = (
        {"model": toy_family.install(tmp_path)},
        Deployment(shm_threshold_bytes=0),
        Post(),
    )
    pipeline = toy_family.family.pipeline(files, deployment)
    made = []
    for index, spec in enumerate(pipeline.stages):
        stage = stages.start(spec)
        router = Router(index, pipeline, {spec.name: stage}, post, Connectors(deployment, Node()))
        router.receive(Peer(1 - index, 0, "", Node().machine), (ORCHESTRATOR, 0))
        made.append((router, stage))

    def turn(index, *messages):
        router, stage = made[index]
        for message in messages:
            router.receive(message, (1 - index, 0))
        stages.drive(stage)
        router.flush()
        return stage.usage().requests

    return turn, post.boxes, made[0][0]._transfers._links["shm"]


def add(request, count):
    legs = enumerate(toy_family.plan(count).legs)
    return Add(
        request, 0, [WireLeg(g.stage, encode(g.input), SamplingParams(), g.output, n) for n, g in legs]
    )


def from_singer(boxes):
    return [
        (request, item)
        for report in boxes[ORCHESTRATOR]
        for request, stage, item in report.items
        if stage == "singer"
    ]


def test_chunks_that_overtake_their_request_wait_for_it(workers):
    turn, boxes, _ = workers
    turn(0, add(0, 2))
    assert turn(1, *boxes[1], add(0, 2)) == 0
    assert [type(item) for _, item in from_singer(boxes)] == [Audio, Audio, Finished]


def test_chunks_of_an_aborted_request_revive_nothing(workers):
    turn, boxes, _ = workers
    turn(0, add(0, 2))
    assert turn(1, add(0, 2), Abort(0), *boxes[1]) == 0
    assert from_singer(boxes) == []


def test_a_stage_that_has_ended_a_request_is_given_no_chunk_that_was_on_its_way(tmp_path):
    deployment, post = Deployment(), Post()
    pipeline = toy_family.family.pipeline({"model": toy_family.install(tmp_path)}, deployment)
    both = {spec.name: stages.start(spec) for spec in pipeline.stages}
    router, message = Router(0, pipeline, both, post, Connectors(deployment, Node())), add(0, 2)
    message.legs = [replace(leg, worker=0) for leg in message.legs]
    router.receive(message, (ORCHESTRATOR, 0))
    stages.drive(both["counter"])
    both["singer"].abort(0)  # As a talker does at its limit, in the same turn of the worker's loop.
    router._jobs[0, "singer"].finish("length")
    router.flush()
    [(_, end)] = from_singer(post.boxes)
    assert isinstance(end, Finished) and end.reason == "length"


def test_a_lost_chunk_fails_its_request_and_no_other(workers):
    turn, boxes, connector = workers
    turn(0, add(0, 2))
    connector.cleanup(boxes[1][0].key)
    turn(0, add(1, 1))
    assert turn(1, add(0, 2), add(1, 1), *boxes[1]) == 0
    (first, failure), *others = from_singer(boxes)
    assert first == 0 and isinstance(failure, Failure) and "'counter' was lost" in failure.message
    assert [(request, type(item)) for request, item in others] == [(1, Audio), (1, Finished)]


@pytest.mark.parametrize("machine", [Node().machine, "another"])
def test_a_transfer_is_shared_by_its_chunks_and_is_in_flight_only_on_one_clock(workers, monkeypatch, machine):
    turn, boxes, _ = workers
    monkeypatch.setattr(Connectors, "choose", lambda *_: "shm")
    turn(0, Peer(1, 0, "", machine), add(0, 1), add(1, 3))
    turn(1, add(0, 1), *boxes[1], add(1, 3))
    one, three = (end.timing.received for _, end in from_singer(boxes) if isinstance(end, Finished))
    assert (one.chunks, three.chunks) == (1, 3) and three.size == pytest.approx(3 * one.size) and one.size
    assert (one.in_flight > 0) == (machine != "another")

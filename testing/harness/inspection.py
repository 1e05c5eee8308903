"""Views into a running engine."""


def replica_pids(orchestrator, stage):
    """The latest process id of each of a stage's workers, each valid on its own machine."""
    return [(worker.process or worker).pid for worker in orchestrator._replicas(stage)]


def first_pids(orchestrator):
    """By stage, the process of its first replica."""
    return {spec.name: replica_pids(orchestrator, spec.name)[0] for spec in orchestrator.pipeline.stages}


def open_requests(omni):
    """By id, the states of the requests that an `Omni` or `AsyncOmni` has open."""
    return dict(omni._engine.orchestrator._requests._by_id)


def submitted_count(omni):
    return sum(bool(request.streams) for request in open_requests(omni).values())


def as_async(omni):
    """An `AsyncOmni` on the engine of an `Omni`, which saves starting a second."""
    from omni_entrypoints import AsyncOmni

    view = AsyncOmni.__new__(AsyncOmni)
    view._engine = omni._engine
    return view

"""Views into a running engine."""


def first_pids(orchestrator):
    """By stage, the process of its first replica."""
    return {stage: pids[0] for stage, pids in orchestrator.replica_pids.items()}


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

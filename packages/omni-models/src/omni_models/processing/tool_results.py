"""Which tool result belongs to which call."""

from collections.abc import Sequence

from omni_core.request import Message


def results_of(messages: Sequence[Message]) -> dict[tuple[int, int], int]:
    """The place of each call's result, by the place of the call's message and its number there.

    A result that names no open call goes to the first open one of the last message that has calls.
    """
    results: dict[tuple[int, int], int] = {}
    by_id: dict[str, list[tuple[int, int]]] = {}
    latest: list[tuple[int, int]] = []
    for at, message in enumerate(messages):
        if message.tool_calls:
            latest = [(at, number) for number in reversed(range(len(message.tool_calls)))]
            for number, id in reversed(list(enumerate(message.call_ids))):
                by_id.setdefault(id, []).append((at, number))  # Some clients give every call one id.
        elif message.role == "tool":
            for calls in *(by_id.get(id, []) for id in message.call_ids if id), latest:
                while calls and calls[-1] in results:
                    calls.pop()
                if calls:
                    results[calls.pop()] = at
                    break
    return results


def in_call_order(messages: Sequence[Message]) -> list[Message]:
    """With each run of results in the order of their calls. A chat template shows the model no ids, and
    clients send results as they come."""
    calls = {at: call for call, at in results_of(messages).items()}
    keys, run = [], 0
    for at, message in enumerate(messages):
        run = run if message.role == "tool" else at
        keys.append((run, calls.get(at, (at, 0)) if message.role == "tool" else (-1, 0)))
    return [messages[at] for at in sorted(range(len(messages)), key=keys.__getitem__)]

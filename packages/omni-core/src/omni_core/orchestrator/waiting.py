"""The requests that no worker has yet, in the order of their rank."""

import itertools
from bisect import bisect_left, insort
from collections.abc import Iterator

from omni_core.orchestrator.stream import Stream


def _place(stream: Stream) -> tuple[int, bool, int]:
    """Sound that is playing does not wait behind requests that are being kept out."""
    priority, arrival = stream.rank
    return priority, not stream.terms.under_way, arrival


class Waiting:
    def __init__(self) -> None:
        self._queues: dict[tuple[str, ...], list[Stream]] = {}
        """By their stages: those with the same stages are held up by the same things."""

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __iter__(self) -> Iterator[Stream]:
        return itertools.chain(*self._queues.values())

    def add(self, stream: Stream) -> None:
        insort(self._queues.setdefault(stream.stages, []), stream, key=_place)

    def discard(self, stream: Stream) -> None:
        queue = self._queues.get(stream.stages, [])
        at = bisect_left(queue, _place(stream), key=_place)
        if queue[at : at + 1] == [stream]:
            del queue[at]
            if not queue:
                del self._queues[stream.stages]

    def offer(self) -> Iterator[Stream]:
        """The first in line, again and again. One that is left waiting holds up those with its stages."""
        passed = set()
        while heads := [queue[0] for queue in self._queues.values() if queue[0] not in passed]:
            passed.add(first := min(heads, key=_place))
            yield first

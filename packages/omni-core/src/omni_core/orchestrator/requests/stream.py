"""A caller's handles on a request. Output arrives on the supervisor's thread and is read on an event loop."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Self

from omni_core.errors import OmniError
from omni_core.orchestrator.requests.remote import RemoteTable
from omni_core.orchestrator.requests.state import (
    DEFAULT_POLICY,
    AdmissionPolicy,
    RequestState,
    Status,
    StreamState,
    Version,
)
from omni_core.orchestrator.requests.table import RequestTable
from omni_core.outputs import Audio, Finished, Output
from omni_core.request import Plan

Table = RequestTable | RemoteTable


class OpenRequest:
    """A request that pause, sleep and abort can see, though it may have no plan yet.

    As a context manager, it aborts what is left of the request at the block's end.
    """

    def __init__(self, state: RequestState, table: Table, owner: object) -> None:
        self._state, self._table = state, table
        self._owner = owner  # The engine must outlive its requests.

    @property
    def status(self) -> Status:
        return self._state.status

    @property
    def aborted(self) -> bool:
        """Whether it was aborted whole. A pause of some stages aborts only the streams that need them."""
        return self._state.aborted

    async def admitted(self) -> None:
        """Wait for its turn to be prepared, so that a large batch is not decoded and tokenized at once.

        It returns early if the request is aborted, and raises if the engine is dead.
        """
        await asyncio.wrap_future(self._table.ask_to_prepare(self._state))
        self._table.require_alive()

    def submit(
        self, plans: Sequence[Plan], policy: AdmissionPolicy = DEFAULT_POLICY, has_more: bool = False
    ) -> list["Stream"]:
        """Queue a plan for each sample, from within a running event loop.

        With `has_more`, each is a first segment, and its sample is open until `submit_segment` or an abort.
        """
        return [*map(self._stream, self._table.submit(self._state, plans, policy, has_more))]

    def submit_segment(self, sample: int, plan: Plan, has_more: bool) -> "Stream":
        """Queue a sample's next segment, once the last has `started`.

        It starts when the segments before it have been read, or earlier on spare capacity. If a segment fails
        or is aborted, those after it are aborted and lose their output.
        """
        return self._stream(self._table.submit_segment(self._state, sample, plan, has_more))

    def abort(self) -> None:
        """Stop it in every stage, and drop what is unread. Any thread may call it, at any time."""
        self._table.abort(self._state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()

    def _stream(self, state: StreamState) -> "Stream":
        return Stream(state, self._state, self._table, self._owner)


class Stream:
    """The output of one plan, as (stage, item). Every stage on its way ends with one `Finished`.

    Reading an item gives its stage credit for another, so a caller that stops reading stops the work.
    If a pause or a sleep aborts it, it gives what had arrived, and ends with `aborted` set.
    """

    def __init__(self, state: StreamState, request: RequestState, table: Table, owner: object) -> None:
        self._state, self._request, self._table, self._owner = state, request, table, owner
        self._version: Version | None = None
        self._samples_read = 0
        self._in_hand: tuple[int, float, float] | None = None
        """The chunk that the reader is encoding: its samples, when it could have begun, and when it did."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Output]:
        state, asked_at = self._state, time.monotonic()
        if self._in_hand:  # The reader has not said when it was done, and may have waited for its client.
            self._report(until=self._in_hand[2])
        while True:
            ended = state.ended  # Read first: the last item is queued before this is set.
            try:
                stage, item, self._version = state.items.popleft()
                break
            except IndexError:
                if ended:
                    self._table.release_slot(self._request)
                    raise state.error or StopAsyncIteration from None
            # No deadline of its own: the table ends a stream that is late, or whose worker is.
            await state.arrived.wait()
            state.arrived.clear()
        if self._request.ticket:  # With the first item, so that a caller who stops reading blocks nobody.
            state.loop.call_soon(self._table.release_slot, self._request)
        if not isinstance(item, Finished):
            # Not at once: the item would wait while the credit is sent.
            state.loop.call_soon(self._table.read, state, stage)
        if isinstance(item, Audio) and state.policy.loads_frontends:
            self._samples_read += len(item.samples)
            self._in_hand = len(item.samples), max(asked_at, state.released_at), time.monotonic()
        return stage, item

    def encoded(self) -> bool:
        """Say that the chunk read last is ready to send, so that admission counts the time that it took.

        Returns whether to send it now. If not, it was held back together with the next, and goes with that.
        """
        self._report(until=time.monotonic())
        return self._samples_read >= self._state.cushion_samples or not self._state.items

    def _report(self, until: float) -> None:
        if self._in_hand:
            (samples, since, _), self._in_hand = self._in_hand, None
            self._state.loop.call_soon(self._table.encoded, self._state, samples, until - since)

    async def started(self) -> None:
        """Wait until workers have been given it, or it has ended without them."""
        state = self._state
        while state.dispatched is None and not state.ended:
            # No deadline of its own: it waits for the reader of the segments before it, at the longest.
            await state.arrived.wait()
            state.arrived.clear()

    def abort(self) -> None:
        """Abort the whole request, as `OpenRequest.abort` does."""
        self._table.abort(self._request)

    def keep_alive(self) -> None:
        """Restart `stall_timeout`, for a reader that is still busy with the segment before."""
        self._table.keep_alive(self._state)

    @property
    def stages(self) -> tuple[str, ...]:
        return self._state.stages

    @property
    def route(self) -> Mapping[str, int]:
        """The worker of each stage, once it is dispatched."""
        return self._state.route

    @property
    def dispatched(self) -> float | None:
        """When workers were first given it, by `time.monotonic`."""
        return self._state.dispatched

    @property
    def items(self) -> Sequence[tuple[str, Output, Version]]:
        """What has arrived and is unread."""
        return self._state.items

    @property
    def ends(self) -> Mapping[str, tuple[float, Finished]]:
        """Each stage's `Finished` and its time of arrival, since a reader may get to it much later."""
        return self._state.ends

    @property
    def ended(self) -> bool:
        """Whether all its output has arrived."""
        return self._state.ended

    @property
    def aborted(self) -> bool:
        return self._state.aborted

    @property
    def error(self) -> OmniError | None:
        return self._state.error

    @property
    def weight_version(self) -> Version:
        """The weights' version for the item that was read last."""
        return self._state.version if self._version is None else self._version

    @property
    def first_weight_version(self) -> Version:
        """The weights' version when its sample started."""
        return self._state.first_version

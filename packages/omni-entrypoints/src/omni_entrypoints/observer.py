"""Watches every request, for the metrics, the log and the trace."""

from typing import TYPE_CHECKING

from omni_core.orchestrator import Orchestrator, Stream
from omni_core.outputs import Output
from omni_entrypoints import stats
from omni_entrypoints.options import FrontOptions

if TYPE_CHECKING:
    from omni_entrypoints.call import Call


class Observer:
    def __init__(self, orchestrator: Orchestrator, options: FrontOptions) -> None:
        self._options = options

    def began(self, call: "Call") -> None:
        pass

    def submitted(self, call: "Call", stream: Stream) -> None:
        """Once for each sample, and for each piece of a long text."""

    def saw(self, call: "Call", stage: str, chunk: Output) -> None:
        pass

    def ended(self, call: "Call", error: BaseException | None) -> None:
        if call.complete and self._options.log_stats:
            stats.write(call.record())

    def record(self, call: "Call") -> stats.Record:
        return stats.request_record(call.id, call.age, call.numbered)

    def close(self) -> None:
        pass

"""Has the prompt of a session's next answer prefilled while the user is still speaking."""

import asyncio
from collections.abc import Callable

from omni_core.request import Clip
from omni_entrypoints.server.realtime.channel import Tasks, reported
from omni_entrypoints.server.realtime.dialogue import Dialogue, ReplyConfig
from omni_entrypoints.server.realtime.microphone import Microphone

DELAY_SECONDS = 0.1
"""The wait after a change. A client often asks for the answer right after one."""
MARGIN_SECONDS = 0.05
"""The audio that must follow a window before its last features are known."""
GROWTH = 1.125
"""How much a turn must grow before it is prefilled again, since each time its features are made anew."""


class Prefiller:
    """It only fills caches that are keyed by content, so work that turns out wrong is merely a miss.

    `config` gives the settings of the next answer, or None if there is none to prepare for now.
    """

    def __init__(
        self,
        dialogue: Dialogue,
        microphone: Microphone,
        tasks: Tasks,
        config: Callable[[], ReplyConfig | None],
    ) -> None:
        self._dialogue, self._microphone, self._tasks, self._config = dialogue, microphone, tasks, config
        processor = dialogue.engine.orchestrator.processor
        self._is_on, self._window = processor.prefills, processor.audio_window
        self._turn: Clip | None = None
        """The turn that is being spoken, as it was when its newest window had been finished."""
        self._task: asyncio.Task[None] | None = None

    def update(self, changed: bool = True) -> None:
        """Call it after new audio, and with `changed` after any change to the history or the settings."""
        if not self._is_on:
            return
        seconds = self._microphone.turn_seconds
        if self._turn and seconds < self._turn.seconds:
            self._turn, changed = None, True
        known = self._turn.seconds if self._turn else 0.0
        if (
            seconds >= (known // self._window + 1) * self._window + MARGIN_SECONDS
            and seconds >= GROWTH * known
        ):
            self._turn, changed = self._microphone.peek(), True
        if changed:
            self.cancel()
            self._task = self._tasks.create_background_task(self._prefill())

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _prefill(self) -> None:
        await asyncio.sleep(DELAY_SECONDS)
        # What is wrong with the prompt is for the answer itself to report.
        with reported(lambda _: None):
            if config := self._config():
                await self._dialogue.prefill(config, self._turn)

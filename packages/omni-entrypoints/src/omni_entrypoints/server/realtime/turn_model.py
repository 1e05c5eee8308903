"""The turn model of `semantic_vad`: where a server gets it, and how it is asked."""

import asyncio
import functools
import logging
import math
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from omni_core.errors import first_line
from omni_core.request import Clip
from omni_entrypoints.threads import CPUS, detectors
from omni_models.processing import smart_turn
from omni_models.processing.smart_turn import SmartTurn

DOWNLOAD_SECONDS, FILE_SECONDS = 5.0, 60.0
"""How long after the first load began sessions still wait for it."""
RETRY_SECONDS = 600.0
VERDICT_SECONDS = 3.0
"""The deadline of a verdict on an overloaded server."""
CPU_SECONDS = 0.08
THREADS = min(max(CPUS // 4, 1), 4)
"""For each verdict, which a caller waits for. On one core it would take longer than a GPU takes to answer."""
log = logging.getLogger("omni")


class Loader:
    """Loads the model from `path` or the hub when it is first asked for, since most servers never need it."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._loading: Future[SmartTurn | None] | None = None
        self._wait_until, self._retry_at = math.inf, math.inf

    async def get(self) -> SmartTurn | None:
        """None if it is not there in time. The load goes on, for the sessions to come."""
        now = time.monotonic()
        if self._loading is None or now >= self._retry_at:
            self._loading, self._retry_at = Future(), math.inf
            self._wait_until = min(self._wait_until, now + (FILE_SECONDS if self._path else DOWNLOAD_SECONDS))
            # A daemon, so that a slow hub does not hold up the server's exit.
            threading.Thread(target=self._load, args=[self._loading], daemon=True).start()
        loading = self._loading
        if not loading.done() and now < self._wait_until:
            await asyncio.wait([asyncio.wrap_future(loading)], timeout=self._wait_until - now)
            if not loading.done():
                log.warning("The turn model is still loading, so semantic_vad waits for silence.")
        return loading.result() if loading.done() else None

    def _load(self, result: Future[SmartTurn | None]) -> None:
        try:
            result.set_result(SmartTurn(self._path or smart_turn.download(), THREADS))
        except Exception as error:
            log.warning(
                "There is no turn model, so semantic_vad ends a turn on silence. Start with "
                "--turn-model FILE, giving %s from %s. The cause: %s",
                smart_turn.FILE,
                smart_turn.REPOSITORY,
                first_line(error),
            )
            self._retry_at = time.monotonic() + RETRY_SECONDS
            result.set_result(None)


loader = functools.cache(Loader)
"""Each frontend process calls it after its fork, which the model's threads would not survive."""


async def is_finished(model: SmartTurn, turn: Clip) -> bool:
    """A verdict that comes too late counts as no, so that the silence decides."""
    with suppress(TimeoutError):
        async with asyncio.timeout(VERDICT_SECONDS):
            return await detectors.run(CPU_SECONDS, model.probability, turn.samples) > smart_turn.FINISHED
    log.warning("The turn model gave no verdict in %g s. The server's CPUs are overloaded.", VERDICT_SECONDS)
    return False

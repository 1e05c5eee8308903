"""How a server gets its turn model, and what it does without a verdict. testing/clients runs the model."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from omni_core import ConfigError
from omni_core.request import Clip
from omni_entrypoints.server.realtime import turn_model
from omni_models.processing import smart_turn, voice_activity


def test_a_slow_download_holds_no_session_for_long_and_serves_later_ones(monkeypatch, caplog):
    arrived, downloads = threading.Event(), []
    monkeypatch.setattr(smart_turn, "download", lambda: downloads.append(arrived.wait(60)))
    monkeypatch.setattr(turn_model, "SmartTurn", lambda path, threads: "model")
    monkeypatch.setattr(turn_model, "DOWNLOAD_SECONDS", 0.01)

    async def sessions():
        hub = turn_model.Loader(None)
        assert await asyncio.gather(hub.get(), hub.get()) == [None, None]
        arrived.set()
        async with asyncio.timeout(60):
            while not await hub.get():
                await asyncio.sleep(0.01)

    asyncio.run(sessions())
    assert downloads == [True] and "still loading" in caplog.text


@pytest.mark.parametrize(("retry_seconds", "models"), [(600, [None, None]), (0, [None, "model"])])
def test_a_failed_download_is_explained_and_tried_again_later(monkeypatch, caplog, retry_seconds, models):
    outcomes = iter([lambda: 1 / 0, lambda: "path"])
    monkeypatch.setattr(smart_turn, "download", lambda: next(outcomes)())
    monkeypatch.setattr(turn_model, "SmartTurn", lambda path, threads: "model")
    monkeypatch.setattr(turn_model, "DOWNLOAD_SECONDS", 60)
    monkeypatch.setattr(turn_model, "RETRY_SECONDS", retry_seconds)
    hub = turn_model.Loader(None)
    assert [asyncio.run(hub.get()) for _ in models] == models
    assert caplog.text.count("--turn-model") == 1 and "division by zero" in caplog.text


def test_a_verdict_that_is_late_counts_as_unfinished(monkeypatch):
    freed, clip = threading.Event(), Clip(np.zeros(1, np.float32), 16000)
    model = SimpleNamespace(probability=lambda _: freed.wait(60))
    monkeypatch.setattr(turn_model, "VERDICT_SECONDS", 0.01)
    assert not asyncio.run(turn_model.is_finished(model, clip))
    freed.set()
    monkeypatch.setattr(turn_model, "VERDICT_SECONDS", 60)
    assert asyncio.run(turn_model.is_finished(model, clip))


def test_another_file_is_refused_by_name():
    for path in (__file__, voice_activity.load_model()._model_path):
        with pytest.raises(ConfigError, match="is no Smart Turn v3 model"):
            smart_turn.SmartTurn(path)

import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_voice_folder(tmp_path_factory):
    """No test, and no process that one starts, sees the user's saved voices."""
    os.environ["SPEAKER_SAMPLES_DIR"] = str(tmp_path_factory.mktemp("data") / "voices")
    os.environ.pop("SPEAKER_MAX_UPLOADED", None)

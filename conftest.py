import os
import signal
from contextlib import ExitStack

import pytest

from testing.harness import forking

pytest_plugins = ["testing.harness.tiers"]

# A shell's background job ignores Ctrl-C, and nohup a hangup. So would every process that a test starts.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

# Most tests compare in float32 on the CPU, where an engine's defaults would pick a GPU and bfloat16.
if not os.environ.get("OMNI_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Triton reads this when it is first imported, which Transformers may do before any kernel's test.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def fork_server():
    with forking.fork_server() as address:
        yield address


@pytest.fixture(scope="module", autouse=True)
def forks(request):
    """Workers are forks of a process that has imported torch, unless the file is marked `real_processes`.

    `omni` commands and their workers are real, unless it is marked `forked_commands`.
    """
    marks = {mark.name for mark in request.node.iter_markers()}
    is_ours = request.path.relative_to(request.config.rootpath).parts[0] in ("packages", "tests")
    with ExitStack() as stack:
        if is_ours and not marks & {"real_processes", "vllm"} and not os.environ.get("OMNI_TEST_GPU"):
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setenv(forking.ADDRESS, request.getfixturevalue("fork_server"))
            stack.enter_context(forking.fork_workers())
            if "forked_commands" in marks:
                stack.enter_context(forking.fork_commands())
        yield


@pytest.fixture(autouse=True)
def real_processes_for_one_test(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("real_processes"):
            patch.delenv(forking.ADDRESS, raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def private_voice_folder(tmp_path_factory):
    """No test, and no process that one starts, sees the user's saved voices."""
    os.environ["SPEAKER_SAMPLES_DIR"] = str(tmp_path_factory.mktemp("data") / "voices")
    os.environ.pop("SPEAKER_MAX_UPLOADED", None)

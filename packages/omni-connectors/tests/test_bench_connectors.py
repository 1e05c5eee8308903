import json
import subprocess
import sys

import pytest

from omni_connectors import ConnectorConfigError, bench


def test_the_command_reports_each_way_and_size():
    arguments = [
        "--way",
        "shm-borrow",
        "--way",
        "zmq-tcp",
        "--bytes",
        "1",
        "--bytes",
        "1000000",
        "--repeats",
        "2",
        "--json",
    ]
    command = [sys.executable, "-m", "omni_connectors.bench", *arguments]
    report = json.loads(subprocess.check_output(command, timeout=120))
    assert [(row["way"], row["bytes"], row["came_by"]) for row in report["rows"]] == [
        ("shm-borrow", 1, "inline"),
        ("shm-borrow", 10**6, "shm"),
        ("zmq-tcp", 1, "zmq"),
        ("zmq-tcp", 10**6, "zmq"),
    ]
    assert all(row["ratio"] == row["ms"] / row["memcpy_ms"] for row in report["rows"])
    assert "1,000,000" in bench.render(report)


def test_a_missing_extra_is_skipped_unless_it_was_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    monkeypatch.setattr(bench, "WAYS", {"nixl": bench.WAYS["nixl"]})
    assert "Skipped nixl. The nixl connector needs nixl: pip install" in bench.render(bench.run())
    with pytest.raises(ConnectorConfigError, match="pip install"):
        bench.run(["nixl"])


@pytest.mark.parametrize("options", [{"ways": ["post"]}, {"sizes": [0]}, {"sizes": [10**10]}, {"repeats": 0}])
def test_bad_options_are_refused(options):
    with pytest.raises(ConnectorConfigError):
        bench.run(**options)

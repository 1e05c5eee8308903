import subprocess
import sys

import pytest

from omni_connectors import ConnectorConfigError, ConnectorSpec, OmniConnectorFactory, create_connector


def test_the_alias_takes_the_same_options():
    spec = ConnectorSpec("SharedMemoryConnector", extra={"pool_bytes": 4096})
    with OmniConnectorFactory.create_connector(spec) as connector:
        assert connector.health()["pool_bytes"] == 4096


@pytest.mark.parametrize("name", ["YuanrongConnector", "MooncakeStoreConnector", ""])
def test_a_name_without_an_implementation_is_refused(name):
    with pytest.raises(ConnectorConfigError, match=f"{name!r}. Available: shm, zmq, "):
        create_connector(name)


@pytest.mark.parametrize(
    ("option", "value"),
    [("port", 1), ("shm_threshold_bytes", -1), ("pool_bytes", "1G"), ("ttl_seconds", float("nan"))],
)
def test_a_bad_option_is_named(option, value):
    with pytest.raises(ConnectorConfigError, match=f"{option}`"):
        create_connector("shm", **{option: value})


def test_a_registered_constructor_gets_the_options(monkeypatch):
    monkeypatch.setattr(OmniConnectorFactory, "_constructors", dict(OmniConnectorFactory._constructors))
    OmniConnectorFactory.register_connector("mine", lambda extra: ("made", extra))
    assert create_connector("mine", port=1) == ("made", {"port": 1})
    assert "mine" in OmniConnectorFactory.list_registered_connectors()
    with pytest.raises(ConnectorConfigError, match="already registered"):
        OmniConnectorFactory.register_connector("shm", dict)


@pytest.mark.parametrize("name", ["zmq", "nccl", "nixl"])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"host": "198.51.100.1"}, "not loopback.*`secret`"),
        ({"host": "0.0.0.0", "secret": "s"}, "one of this machine's addresses"),
        ({"secret": ""}, "secret`"),
        ({"port": 65536}, "port`"),
        ({"timeout_seconds": float("inf")}, "timeout_seconds`"),
        ({"rank": 0}, "unknown field `rank`"),
    ],
)
def test_a_bad_network_option_is_named(name, options, cause):
    with pytest.raises(ConnectorConfigError, match=cause):
        create_connector(name, **options)


@pytest.mark.parametrize("name", ["nccl", "NixlConnector"])
def test_a_missing_extra_names_the_command(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(ConnectorConfigError, match=r"pip install (torch|nixl)$"):
        create_connector(name)


@pytest.mark.full  # It needs NIXL.
def test_creating_a_connector_starts_and_imports_nothing():
    script = """
import sys, psutil, omni_connectors
me = psutil.Process()
before = me.num_fds(), me.num_threads()
made = [omni_connectors.create_connector(name) for name in ("shm", "zmq", "nccl", "nixl")]
print((me.num_fds(), me.num_threads()) == before, {"torch", "nixl"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "True set()\n"


OUTSIDER = """
from omni_connectors import OmniConnectorBase

class Shelf(OmniConnectorBase):
    def __init__(self, options): self.items = dict(options)
    def put(self, from_stage, to_stage, put_key, data): self.items[put_key] = data, 1
    def get(self, from_stage, to_stage, get_key, metadata=None): return self.items.pop(get_key, None)
    def cleanup(self, request_id): pass
    def health(self): return {}
"""


def test_an_installed_package_adds_a_connector_that_borrows_by_way_of_get(tmp_path, monkeypatch):
    (tmp_path / "shelf_connector.py").write_text(OUTSIDER)
    (info := tmp_path / "shelf-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: shelf\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[omni.connectors]\nshelf = shelf_connector:Shelf\nbroken = shelf_connector:Missing\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert "shelf" in OmniConnectorFactory.list_registered_connectors()
    with pytest.raises(ConnectorConfigError, match="cannot be loaded"):
        create_connector("broken")
    shelf = create_connector("shelf", wanted=("data", 1), unwanted=("data", 1))
    with (
        pytest.raises(ConnectorConfigError, match="cannot keep"),
        shelf.borrow("a", "b", "wanted", keep=True),
    ):
        pass
    with shelf.borrow("a", "b", "wanted") as got:
        assert got == ("data", 1)
    shelf.discard("a", "b", "unwanted")
    assert shelf.items == {}

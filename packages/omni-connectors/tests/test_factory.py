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

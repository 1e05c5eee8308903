"""The two ends that the tests use."""

import contextlib
import importlib
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import pytest

from omni_connectors import OmniConnectorBase, create_connector
from omni_connectors.conformance.process import WAIT_SECONDS, Process


def put(connector: OmniConnectorBase, data: Any, key: str = "key") -> Any:
    return connector.put("a", "b", key, data)[2]


def get(connector: OmniConnectorBase, metadata: Any, key: str = "key") -> Any:
    got = connector.get("a", "b", key, metadata)
    return got and got[0]


def held(connector: OmniConnectorBase) -> tuple[int, int]:
    health = connector.health()
    return health["waiting"], health["pool_used_bytes"]


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + WAIT_SECONDS / 4
    while not condition():
        assert time.monotonic() < deadline, "It never came true"
        time.sleep(0.02)


class Ends:
    name: ClassVar[str]
    options: ClassVar[dict[str, Any]] = {}
    """Options for both ends. With them, no payload may travel inside its metadata."""
    modules: ClassVar[tuple[str, ...]] = ()
    """Imported in each process, for a connector that registers itself and has no entry point."""
    _shared: ClassVar[Process]

    @classmethod
    def setup_class(cls) -> None:
        for module in cls.modules:
            importlib.import_module(module)
        cls._shared = Process()

    @classmethod
    def teardown_class(cls) -> None:
        cls._shared.kill()

    @pytest.fixture
    def local(self) -> Iterator[OmniConnectorBase]:
        with self.create() as connector:
            yield connector

    @pytest.fixture
    def peer(self) -> Iterator[Process]:
        """A new connector in a process that the tests share."""
        yield self.equip(self._shared)
        self._shared.run("connector.close()")

    @contextlib.contextmanager
    def victim(self, **environment: str) -> Iterator[Process]:
        """A connector in a process of its own."""
        with Process((), **environment) as process:
            yield self.equip(process)

    def create(self, **options: Any) -> OmniConnectorBase:
        return create_connector(self.name, **self.options | options)

    def equip(self, process: Process, **options: Any) -> Process:
        code = "[*map(__import__, modules)]; connector = create_connector(name, **options)"
        process.run(code, modules=self.modules, name=self.name, options=self.options | options)
        return process

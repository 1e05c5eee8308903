import importlib.util
import sys

import pytest

from omni_connectors.conformance import Conformance

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the suite is for Linux")


class TestShm(Conformance):
    name, options = "shm", {"shm_threshold_bytes": 0}


class TestZmq(Conformance):
    name = "zmq"


class TestZmqWithASecret(Conformance):
    name, options = "zmq", {"host": "127.0.0.1", "secret": "open sesame"}


class TestNccl(Conformance):
    name = "nccl"


@pytest.mark.skipif(not importlib.util.find_spec("nixl"), reason="needs nixl")
class TestNixl(Conformance):
    name = "nixl"

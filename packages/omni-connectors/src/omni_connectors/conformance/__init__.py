"""Tests that any connector should pass, between real processes on Linux.

class TestMine(Conformance):
    name = "mine"
"""

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{part}" for part in ("ends", "payloads", "lifetime", "faults")))

from omni_connectors.conformance.faults import Faults  # noqa: E402
from omni_connectors.conformance.lifetime import Lifetime  # noqa: E402
from omni_connectors.conformance.payloads import Payloads  # noqa: E402

__all__ = ["Conformance"]


class Conformance(Payloads, Lifetime, Faults):
    """Subclass it under a name that pytest collects, and set `name`."""

"""Settings as `omni plan` and `omni verify` print them."""

from collections.abc import Callable, Collection

from msgspec import Struct
from msgspec.structs import asdict

NESTED = ("defaults", "stages", "layers")
NAMES_ONLY = ("env", "connector_options")
"""Settings whose keys alone are printed, because their values may be secrets."""


def changed(
    settings: Struct, but: Collection[str] = NESTED, show: Callable[[str, object], object] = lambda _, v: v
) -> list[str]:
    """The settings that differ from their defaults, as text. `show` may replace a value."""
    default = type(settings)()
    return [
        f"{key} {sorted(value) if key in NAMES_ONLY else show(key, value)!r:.200}"
        for key, value in asdict(settings).items()
        if key not in but and value != getattr(default, key)
    ]

"""NumPy and torch values in a caller's settings, as Python's own."""

from typing import Any

_PLAIN = {type(None), bool, int, float, str}


def unpack_arrays(value: Any) -> Any:
    """`value` with each NumPy or torch scalar as a number, bool or string, and each array as a list, also
    inside lists, tuples and dicts. Raises `RecursionError` for a value that holds itself."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, dict):
        return {unpack_arrays(key): unpack_arrays(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [unpack_arrays(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value.tolist() if hasattr(value, "tolist") else value

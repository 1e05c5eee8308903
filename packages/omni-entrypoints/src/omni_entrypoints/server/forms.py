"""Reads the body of a route that takes a file."""

import itertools
from collections.abc import Sequence
from urllib.parse import parse_qsl

from python_multipart.multipart import Field, File, create_form_parser
from starlette.types import Scope

from omni_core import InvalidRequestError
from omni_entrypoints.checks import unknown
from omni_entrypoints.server.body import require

MAX_PARTS = 256
MAX_URLENCODED_BYTES = 4 << 20
"""Such a form holds no file, and is slow to unquote."""


def read_form(data: bytes, scope: Scope, valid: Sequence[str]) -> dict[str, bytes]:
    """The fields and files by name, as they were sent. An empty field counts as left out. It blocks."""
    values: dict[str, bytes] = {}
    parts = itertools.count(1)

    def keep(raw_name: bytes | None, value: bytes | None) -> None:
        name = (raw_name or b"").decode(errors="replace")
        if next(parts) > MAX_PARTS:  # Empty fields may repeat, and half a million fit in a body.
            raise ValueError(f"it has over {MAX_PARTS} fields")
        if name not in valid:
            raise InvalidRequestError(unknown("field", name, valid), name[:80])
        require([(name, name not in values, "is given twice")])
        if value is not None:
            values[name] = value

    def on_field(field: Field) -> None:
        keep(field.field_name, field.value or None)

    def on_file(file: File) -> None:
        file.file_object.seek(0)
        keep(file.field_name, file.file_object.read())

    kind = dict(scope["headers"]).get(b"content-type", b"")
    try:
        if kind.lower().startswith(b"multipart/form-data"):
            # The body is in memory already, so its files have no need of the temporary folder.
            in_memory = {"MAX_MEMORY_FILE_SIZE": len(data)}
            parser = create_form_parser({"Content-Type": kind}, on_field, on_file, in_memory)
            parser.write(data)
            parser.finalize()
        elif kind.lower().startswith(b"application/x-www-form-urlencoded"):  # A form without a file.
            if len(data) > MAX_URLENCODED_BYTES:
                raise ValueError(
                    f"it is over {MAX_URLENCODED_BYTES >> 20} MiB. Send it as multipart/form-data"
                )
            for name, text in parse_qsl(data.decode(), True, errors="strict", max_num_fields=len(valid) + 1):
                keep(name.encode(), text.encode() or None)
    except InvalidRequestError:
        raise
    except ValueError as error:
        raise InvalidRequestError(f"Bad form: {error!s:.300}.") from None
    if not values:
        raise InvalidRequestError(f"The body must be multipart/form-data, with {', '.join(valid)}.")
    return values

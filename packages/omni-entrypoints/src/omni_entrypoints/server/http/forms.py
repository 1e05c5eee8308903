"""Reads the body of a route that takes a file."""

from typing import Annotated, Any, TypeVar, get_args, get_type_hints
from urllib.parse import parse_qsl

import msgspec
from python_multipart import multipart
from starlette.types import Scope

from omni_core import InvalidRequestError
from omni_entrypoints.inputs.validate import unknown
from omni_entrypoints.server.http.body import require
from omni_entrypoints.server.http.fields import refuse_unsupported, unsupported_fields

T = TypeVar("T", bound=msgspec.Struct)
File = Annotated[bytes, msgspec.Meta(extra_json_schema={"format": "binary", "contentEncoding": "binary"})]
MAX_PARTS = 256
MAX_URLENCODED_BYTES = 4 << 20
"""The size limit of a URL-encoded form, which holds no file and is slow to unquote."""


def read_form(data: bytes, scope: Scope, kind: type[T]) -> T:
    """Parse a form into `kind`. An empty field counts as left out. It blocks.

    As OpenAI's SDKs write them, `name[]` adds to a list and `name[key]` to an object.
    """
    files = {name for name, hint in get_type_hints(kind).items() if bytes in (hint, *get_args(hint))}
    values: dict[str, Any] = {}
    for full_name, raw in _parts(data, scope):
        name, bracket, key = full_name.removesuffix("]").partition("[")
        if name not in kind.__struct_fields__:
            raise InvalidRequestError(unknown("field", name, kind.__struct_fields__), name[:80])
        if raw is None:
            continue
        try:
            value = raw if name in files else raw.decode()
        except UnicodeDecodeError:
            raise InvalidRequestError(f"{name} must be text in UTF-8.", name) from None
        if bracket and not key and isinstance(values.setdefault(name, []), list):
            values[name].append(value)
        elif key and isinstance(values.setdefault(name, {}), dict):
            values[name][key] = value
        else:
            require([(name, name not in values, "is given twice")])
            values[name] = value
    if not values:
        fields = [name for name in kind.__struct_fields__ if name not in unsupported_fields(kind)]
        raise InvalidRequestError(f"The body must be multipart/form-data, with {', '.join(fields)}.")
    try:
        form = msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"Bad form: {str(error).replace('`$.', '`'):.300}.") from None
    refuse_unsupported(form)
    return form


def _parts(data: bytes, scope: Scope) -> list[tuple[str, bytes | None]]:
    """The names and values, as they were sent."""
    parts: list[tuple[str, bytes | None]] = []

    def keep(raw_name: bytes | None, value: bytes | None) -> None:
        if len(parts) >= MAX_PARTS:  # Empty fields may repeat, and half a million fit in a body.
            raise ValueError(f"it has over {MAX_PARTS} fields")
        parts.append(((raw_name or b"").decode(errors="replace"), value))

    def on_field(field: multipart.Field) -> None:
        keep(field.field_name, field.value or None)

    def on_file(file: multipart.File) -> None:
        file.file_object.seek(0)
        keep(file.field_name, file.file_object.read())

    kind = dict(scope["headers"]).get(b"content-type", b"")
    try:
        if kind.lower().startswith(b"multipart/form-data"):
            # The body is in memory already, so its files have no need of the temporary folder.
            in_memory = {"MAX_MEMORY_FILE_SIZE": len(data)}
            parser = multipart.create_form_parser({"Content-Type": kind}, on_field, on_file, in_memory)
            parser.write(data)
            parser.finalize()
        elif kind.lower().startswith(b"application/x-www-form-urlencoded"):  # A form without a file.
            if len(data) > MAX_URLENCODED_BYTES:
                raise ValueError(
                    f"it is over {MAX_URLENCODED_BYTES >> 20} MiB. Send it as multipart/form-data"
                )
            for name, text in parse_qsl(data.decode(), True, errors="strict", max_num_fields=MAX_PARTS):
                keep(name.encode(), text.encode() or None)
    except ValueError as error:
        raise InvalidRequestError(f"Bad form: {error!s:.300}.") from None
    return parts

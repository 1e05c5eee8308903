"""Parses forms by the rules of `body`: whole, or as they arrive with their file spooled to disk."""

import asyncio
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from functools import cache
from io import BytesIO
from typing import IO, Annotated, Any, Generic, TypeVar, get_args, get_origin, get_type_hints
from urllib.parse import parse_qsl

import msgspec
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.types import Receive, Scope

from omni_core import InvalidRequestError
from omni_entrypoints.inputs.validate import unknown
from omni_entrypoints.server.http.body import refuse_unsupported, require, unsupported_fields
from omni_entrypoints.server.http.endpoint import BODY_SECONDS, MAX_BODY_BYTES
from omni_entrypoints.server.http.errors import HttpError
from omni_entrypoints.server.http.spool import Spool, UploadRoom, cannot_store
from omni_entrypoints.threads import offload

T = TypeVar("T", bound=msgspec.Struct)
_BINARY = msgspec.Meta(extra_json_schema={"type": "string", "format": "binary", "contentEncoding": "binary"})
File = Annotated[bytes, _BINARY]
Upload = Annotated[Any, _BINARY]
"""The field `file` of a form that `read_upload` parses: a binary file, which the handler must close."""
MAX_PARTS = 256
MAX_URLENCODED_BYTES = 4 << 20
"""The size limit of a URL-encoded form, which holds no file and is slow to unquote."""
BATCH_BYTES = 2 << 20
"""How much of an upload is handed to a thread at once."""
MIN_BYTES_PER_SECOND = 16 << 10
PER_BYTE = 2e-9
"""Rough CPU seconds to parse a byte of an upload, and to write it."""


def read_form(data: bytes, scope: Scope, kind: type[T]) -> T:
    """Parse a form into `kind`. It blocks."""
    return _Parser(scope, kind).finish(data)


async def read_upload(kind: type[T], room: UploadRoom, scope: Scope, receive: Receive) -> T | None:
    """Receive and parse a form that has an `Upload`. None if the client left."""
    declared = int(dict(scope["headers"]).get(b"content-length", 0))
    now, max_bytes = asyncio.get_running_loop().time, room.max_bytes
    chunks, size, parsed, began = [], 0, 0, now()
    with ExitStack() as on_failure:
        parser = _Parser(scope, kind, spool := on_failure.enter_context(Spool(room)))
        while declared <= max_bytes:
            try:
                async with asyncio.timeout_at(min(now(), began + size / MIN_BYTES_PER_SECOND) + BODY_SECONDS):
                    message = await receive()
            except TimeoutError:
                slow = f"stood still for {BODY_SECONDS} s, or fell below {MIN_BYTES_PER_SECOND >> 10} KiB/s"
                raise HttpError(408, f"The upload {slow}.") from None
            if message["type"] == "http.disconnect":
                return None
            chunks.append(message["body"])
            size += len(chunks[-1])
            if size > max_bytes:
                break
            if not message["more_body"]:
                spool.reserve(size)
                form = await offload((size - parsed) * PER_BYTE, parser.finish, b"".join(chunks))
                on_failure.pop_all()
                return form
            if size - parsed >= BATCH_BYTES:
                spool.reserve(size)
                await offload((size - parsed) * PER_BYTE, parser.write, b"".join(chunks))
                chunks, parsed = [], size
    raise HttpError(
        400,
        f"The upload is over the limit of {max_bytes >> 20} MiB (--max-upload-mib). "
        "Send the audio alone, as FLAC, Opus or MP3.",
        "file",
    )


class _Parser(Generic[T]):
    """An empty field counts as left out. As OpenAI's SDKs write them, `name[]` adds to a list and `name[key]`
    to an object. A field that may be a list may also be repeated. The field `file` goes into `spool`, if
    there is one."""

    def __init__(self, scope: Scope, kind: type[T], spool: IO[bytes] | None = None) -> None:
        self._kind, self._spool = kind, spool
        self._type, self._options = parse_options_header(dict(scope["headers"]).get(b"content-type", b""))
        self._parts: list[tuple[str, IO[bytes], bool]] = []
        """Each one's name and content, and whether it was sent as a file."""
        self._headers = [[b"", b""]]
        self._in_memory, self._has_ended = 0, False
        self._urlencoded = b""
        self._multipart: MultipartParser | None = None

    def write(self, data: bytes) -> None:
        try:
            if self._type.lower() == b"multipart/form-data":
                self._multipart = self._multipart or self._open()
                self._multipart.write(data)
            elif self._type.lower() == b"application/x-www-form-urlencoded":  # A form without a file.
                self._urlencoded += data
                if len(self._urlencoded) > MAX_URLENCODED_BYTES:
                    raise ValueError(
                        f"it is over {MAX_URLENCODED_BYTES >> 20} MiB. Send it as multipart/form-data"
                    )
        except ValueError as error:
            raise _bad(error) from None
        except OSError as error:
            raise cannot_store(error.strerror) from None

    def finish(self, data: bytes) -> T:
        self.write(data)
        kind, is_cut = self._kind, self._multipart is not None and not self._has_ended
        self._multipart = None  # Its callbacks lead back here, and the cycle would keep the parts alive.
        if is_cut:
            raise _bad("it ends before its last boundary")
        try:
            pairs = parse_qsl(self._urlencoded.decode(), True, errors="strict", max_num_fields=MAX_PARTS)
        except ValueError as error:
            raise _bad(error) from None
        self._parts += [(name, BytesIO(text.encode()), False) for name, text in pairs]
        if not (values := self._values()):
            fields = [name for name in kind.__struct_fields__ if name not in unsupported_fields(kind)]
            raise InvalidRequestError(f"The body must be multipart/form-data, with {', '.join(fields)}.")
        try:
            form = msgspec.convert(values, kind, strict=False)
        except msgspec.ValidationError as error:
            raise _bad(str(error).replace("`$.", "`")) from None
        refuse_unsupported(form)
        return form

    def _values(self) -> dict[str, Any]:
        fields, values = self._kind.__struct_fields__, dict[str, Any]()
        names = Counter(name for name, _, _ in self._parts)
        for full_name, content, is_file in self._parts:
            name, bracket, key = full_name.removesuffix("]").partition("[")
            if name not in fields:
                raise InvalidRequestError(unknown("field", name, fields), name[:80])
            if not (content.seek(0, 2) or is_file):
                continue
            content.seek(0)
            value: Any = content if content is self._spool else content.read()
            if content is not self._spool and (key or name not in _files(self._kind)):
                try:
                    value = value.decode()
                except UnicodeDecodeError:
                    raise InvalidRequestError(f"{name} must be text in UTF-8.", name) from None
            is_list = not key and (bracket or (names[name] > 1 and name in _lists(self._kind)))
            if is_list and isinstance(values.setdefault(name, []), list):
                values[name].append(value)
            elif key and isinstance(values.setdefault(name, {}), dict):
                values[name][key] = value
            else:
                require([(name, name not in values, "is given twice")])
                values[name] = value
        if self._spool and values.get("file", self._spool) is not self._spool:
            raise InvalidRequestError("file must be one file, sent as multipart/form-data.", "file")
        return values

    def _open(self) -> MultipartParser:
        if not (boundary := self._options.get(b"boundary")):
            raise ValueError("its Content-Type has no boundary")
        callbacks: Any = {
            "on_header_field": lambda data, start, end: self._header(0, data[start:end]),
            "on_header_value": lambda data, start, end: self._header(1, data[start:end]),
            "on_header_end": lambda: self._headers.append([b"", b""]),
            "on_headers_finished": self._begin_part,
            "on_part_data": self._part_data,
            "on_end": lambda: setattr(self, "_has_ended", True),
        }
        return MultipartParser(boundary, callbacks)

    def _header(self, side: int, data: bytes) -> None:
        self._count(len(data))
        self._headers[-1][side] += data

    def _begin_part(self) -> None:
        if len(self._parts) >= MAX_PARTS:  # Empty fields may repeat, and half a million fit in a body.
            raise ValueError(f"it has over {MAX_PARTS} fields")
        headers, self._headers = {name.lower(): value for name, value in self._headers}, [[b"", b""]]
        _, options = parse_options_header(headers.get(b"content-disposition", b""))
        name = options.get(b"name", b"").decode(errors="replace")
        content = self._spool if self._spool and name == "file" else BytesIO()
        self._parts.append((name, content, b"filename" in options))

    def _part_data(self, data: bytes, start: int, end: int) -> None:
        if (content := self._parts[-1][1]) is not self._spool:
            self._count(end - start)
        content.write(memoryview(data)[start:end])

    def _count(self, size: int) -> None:
        self._in_memory += size
        if self._in_memory > MAX_BODY_BYTES:
            raise ValueError(f"its fields other than file are over {MAX_BODY_BYTES >> 20} MiB")


@cache
def _files(kind: type[msgspec.Struct]) -> Collection[str]:
    return {name for name, hint in get_type_hints(kind).items() if bytes in (hint, *get_args(hint))}


@cache
def _lists(kind: type[msgspec.Struct]) -> Collection[str]:
    return {
        name
        for name, hint in get_type_hints(kind).items()
        if any(get_origin(one) is list for one in get_args(hint))
    }


def _bad(cause: object) -> InvalidRequestError:
    return InvalidRequestError(f"Bad form: {cause!s:.300}.")

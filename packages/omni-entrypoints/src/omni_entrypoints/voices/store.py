"""The folder of saved voices, which several processes may share.

A voice is a ZIP file of `voice.json` (its `Record`) and `sample` (what was uploaded, unchanged). What
encoders made of it lies in `encoded/`, and can be made again. Writers take turns and rename whole files into
place, so readers need no lock.
"""

import hashlib
import io
import os
import re
import time
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import msgspec
import numpy as np
from filelock import FileLock, Timeout
from platformdirs import user_data_path

from omni_core import ConfigError, InvalidRequestError, OmniError, UnavailableError
from omni_entrypoints.voices.record import MAX_NAME, VERSION, Record, fold

DEFAULT_CAPACITY = 1000
LOCK_SECONDS = 10
Stamp = tuple[int, int, int]
"""A file's inode, mtime and size, which differ between any two files that one voice has had."""


class NameTakenError(InvalidRequestError):
    status_code = 409


class Encoding(msgspec.Struct):
    embedding: np.ndarray
    codes: np.ndarray | None = None


class _Versioned(msgspec.Struct):
    version: int


class Store:
    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        chosen = folder or os.environ.get("SPEAKER_SAMPLES_DIR") or user_data_path("omni") / "voices"
        self.folder = Path(chosen).expanduser().absolute()
        capacity = os.environ.get("SPEAKER_MAX_UPLOADED") or str(DEFAULT_CAPACITY)
        if not capacity.strip().isdecimal():
            raise ConfigError(f"SPEAKER_MAX_UPLOADED must be a whole number, not {capacity!r:.60}.")
        self._capacity = int(capacity)
        self._listed: dict[tuple[str, Stamp], Record] = {}

    def stamp(self, name: str) -> Stamp | None:
        """The stamp of a voice's file, from one `stat`. None if there is no such voice."""
        if len(name) > 4 * MAX_NAME:  # Another spelling of a name may be longer, but not by this much.
            return None
        with self._reporting(), suppress(FileNotFoundError):
            return _stamp(self._path(name))
        return None

    def read(self, name: str, with_sample: bool = True) -> tuple[Record, bytes] | None:
        with self._reporting(), suppress(FileNotFoundError):
            return _read(self._path(name), with_sample)
        return None

    def records(self) -> tuple[list[Record], list[str]]:
        """The voices by name, and what is wrong with each file that cannot be read."""
        listed, faults = {}, []
        with self._reporting():
            paths = self._files()
        for path in paths:
            try:
                with self._reporting(), suppress(FileNotFoundError):
                    key = path.name, _stamp(path)
                    listed[key] = self._listed.get(key) or _read(path, with_sample=False)[0]
            except OmniError as error:
                faults.append(str(error))
        self._listed = listed
        return sorted(listed.values(), key=lambda record: record.name), faults

    def save(self, record: Record, sample: bytes, overwrite: bool = True) -> None:
        path, data = self._path(record.name), io.BytesIO()
        with zipfile.ZipFile(data, "w") as archive:
            archive.writestr(zipfile.ZipInfo("voice.json"), msgspec.json.encode(record))
            archive.writestr(zipfile.ZipInfo("sample"), sample)
        with self._turn():
            if path.exists() and not overwrite:
                raise NameTakenError(
                    f"A voice named {record.name!r:.80} is saved. Choose another name, or set overwrite.",
                    "name",
                )
            if not path.exists() and len(self._files()) >= self._capacity:
                raise InvalidRequestError(
                    f"The limit of {self._capacity} saved voices is reached. Delete one, or raise "
                    "SPEAKER_MAX_UPLOADED.",
                    "name",
                )
            self._write(path, data.getvalue())
            self._drop_encodings(path, keep=record.sha256[:32])

    def delete(self, name: str) -> bool:
        """Delete a voice, even an unreadable one. Returns whether it existed."""
        if self.stamp(name) is None:
            return False
        with self._turn(), suppress(FileNotFoundError):
            self._drop_encodings(self._path(name))
            self._path(name).unlink()
            _sync(self.folder)
            return True
        return False

    def encoding(self, record: Record, fingerprint: str) -> Encoding | None:
        try:
            arrays = np.load(io.BytesIO(self._encoded(record, fingerprint).read_bytes()), allow_pickle=False)
            return Encoding(arrays["embedding"], arrays["codes"])
        except Exception:  # Absent or damaged: either way it is made again.
            return None

    def keep(self, record: Record, fingerprint: str, encoding: Encoding) -> None:
        data = io.BytesIO()
        np.savez(data, **msgspec.structs.asdict(encoding))
        with self._turn():
            # Nothing of a voice that was deleted or replaced meanwhile may be left behind.
            if (now := self.read(record.name)) and now[0].sha256 == record.sha256:
                self._write(self._encoded(record, fingerprint), data.getvalue())

    def _path(self, name: str) -> Path:
        return self.folder / _file_name(name)

    def _files(self) -> list[Path]:
        with suppress(FileNotFoundError):
            return [path for path in self.folder.iterdir() if path.match("[!.]*.voice")]
        return []

    def _encoded(self, record: Record, fingerprint: str) -> Path:
        return (
            self.folder / "encoded" / f"{self._path(record.name).stem}.{record.sha256[:32]}.{fingerprint}.npz"
        )

    def _drop_encodings(self, voice: Path, keep: str = "") -> None:
        for path in self.folder.glob(f"encoded/{voice.stem}.*"):
            if path.name.split(".")[1] != keep:
                path.unlink(missing_ok=True)

    def _write(self, path: Path, data: bytes) -> None:
        path.parent.mkdir(exist_ok=True)
        partial = self.folder / f".{uuid.uuid4().hex}.partial"
        try:
            with partial.open("xb") as file:
                file.write(data)
                file.flush()
                # The file system's own clock is coarse, and inodes are reused.
                os.utime(file.fileno(), ns=(time.time_ns(),) * 2)
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        _sync(path.parent)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._reporting():
            new = [folder for folder in (self.folder, *self.folder.parents) if not folder.exists()]
            self.folder.mkdir(parents=True, exist_ok=True)
            for folder in new:
                _sync(folder.parent)
            with FileLock(self.folder / ".lock", timeout=LOCK_SECONDS):
                for left in self.folder.glob(".*.partial"):  # By a writer that was killed.
                    left.unlink(missing_ok=True)
                yield

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Timeout:
            raise UnavailableError(
                f"Another process has been writing to the voice folder for {LOCK_SECONDS} s. Try again."
            ) from None
        except OSError as error:
            raise OmniError(
                f"Cannot use the voice folder {self.folder}: {error.strerror}. Mend that, or choose another "
                "with custom_voice_dir or SPEAKER_SAMPLES_DIR."
            ) from None


@lru_cache(DEFAULT_CAPACITY)
def _file_name(name: str) -> str:
    """A voice's file name: a readable part and a hash. Like `fold`, it must never change."""
    folded = fold(name)
    digest = hashlib.sha256(folded.encode(errors="surrogatepass")).hexdigest()
    return "-".join([*re.findall("[a-z0-9]+", folded[:32]), digest[:32]]) + ".voice"


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size


def _read(path: Path, with_sample: bool) -> tuple[Record, bytes]:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                text = archive.read("voice.json")
                if (version := msgspec.json.decode(text, type=_Versioned).version) <= VERSION:
                    record = msgspec.json.decode(text, type=Record)
                    sample = archive.read("sample") if with_sample else b""
        except Exception as error:  # zipfile has a different one for each kind of damage.
            cause = f"is damaged ({error!s:.100}). Restore it from a backup, or save the voice again"
        else:
            if version > VERSION:
                cause = (
                    f"is in format version {version}, and this release reads up to {VERSION}. Upgrade Omni"
                )
            elif _file_name(record.name) != path.name:
                cause = f"has been renamed. Name it {_file_name(record.name)}"
            else:
                return record, sample
    raise InvalidRequestError(f"The voice file {path.name!r} {cause}.", "voice")


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""What a batch has written to its folder, so that another run goes on where it stopped.

Each line of the journal holds SHA-256 digests, between spaces:

    NAME CONTENT REQUEST MODEL   an output file, and what it was made from
    NAME CONTENT REQUEST         the same, in a journal that does not record the model
    checksum STAT CONTENT        a file of the model, which need not be read again while its `stat` stays

A line is written before its file takes its place, so a run may be killed at any moment.
"""

import fcntl
import hashlib
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from omni_core import ConfigError
from omni_entrypoints.cli.speak.drafts import put

FOLDER = ".omni-batch"


class Source(NamedTuple):
    """Digests of all that a file is made from."""

    request: str
    model: str
    """A hash of the weights, the settings that change the audio, and the saved voice."""


class Journal:
    def __init__(self, folder: Path, file: IO[bytes]) -> None:
        self._folder, self._file = folder, file
        self._entries: defaultdict[tuple[str, ...], list[list[str]]] = defaultdict(list)
        """The rest of each line, by its first two fields."""
        self._keys: dict[tuple[str, str], tuple[str, str]] = {}
        for line in file:
            fields = line.decode(errors="replace").split()
            if len(fields) > 2 and len(fields[-1]) == 64:  # Otherwise it was cut short.
                self._entries[tuple(fields[:2])].append(fields[2:])

    def exists(self, name: str) -> bool:
        return os.path.exists(self._folder / name)

    def wrote(self, name: str) -> bool:
        """Whether the file is there, exactly as a batch wrote it."""
        return self.exists(name) and bool(self._entries[self._key(name)])

    def is_current(self, name: str, source: Source) -> bool:
        """Whether the file is there, and was made from `source`."""
        if not self.wrote(name):
            return False
        entries = self._entries[key := self._key(name)]
        if [source.request] in entries and all(len(entry) == 1 for entry in entries):
            self._append(*key, *source)  # The model counts as unchanged, and a later change is seen.
        return list(source) in entries

    def finish(self, draft: Path, name: str, source: Source) -> None:
        """Put a finished file in its place. It blocks, and may run on several threads at once."""
        self._append(_digest(name), _content(draft), *source)
        os.fsync(self._file)
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        put(draft, self._folder / name)

    def checksum(self, path: Path) -> str:
        """The SHA-256 of a file of the model."""
        if not (known := self._entries[key := ("checksum", _digest(_stat(path)))]):
            self._append(*key, _content(path))
        return known[-1][0]

    @contextmanager
    def drafts(self) -> Iterator[Path]:
        """A folder for unfinished files."""
        folder = self._folder / FOLDER / "drafts"
        try:
            folder.mkdir()
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _key(self, name: str) -> tuple[str, str]:
        """The hashes of an output file's name and content. It is read again only if it has changed."""
        path = self._folder / name
        if (seen := (name, _stat(path))) not in self._keys:
            self._keys[seen] = _digest(name), _content(path)
        return self._keys[seen]

    def _append(self, *fields: str) -> None:
        # The line break comes first, to end a line that was cut short.
        self._file.write(f"\n{' '.join(fields)}".encode())
        self._file.flush()
        self._entries[fields[:2]].append(list(fields[2:]))


@contextmanager
def opened(folder: Path) -> Iterator[Journal]:
    try:
        (folder / FOLDER).mkdir(parents=True, exist_ok=True)
        with (folder / FOLDER / "journal").open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder / FOLDER / "drafts", ignore_errors=True)  # Left by a run that was killed.
            file.seek(0)
            yield Journal(folder, file)
    except BlockingIOError:
        raise ConfigError(f"Another batch is writing to {str(folder)!r}. Wait for it to end.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write to {str(folder)!r}: {error.strerror}.") from None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _content(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stat(path: Path) -> str:
    """A stamp that changes with every write. No tool can set ctime back, as `cp -p` does mtime."""
    status = path.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

"""What a batch has written to its folder, so that another run goes on where it stopped."""

import fcntl
import hashlib
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from omni_core import ConfigError
from omni_entrypoints.cli.record import put

FOLDER = ".omni-batch"


class Journal:
    """An entry holds the digests of a file's name, of its content, and of what it was made from. It is
    written before the file takes its place, so a run may be killed at any moment."""

    def __init__(self, folder: Path, file: TextIO) -> None:
        self.drafts = folder / FOLDER / "drafts"
        self._folder, self._file = folder, file
        self._sources: defaultdict[str, set[str]] = defaultdict(set)
        for entry in file:
            made, _, source = entry.strip().rpartition(" ")
            self._sources[made].add(source)

    def sources(self, name: str) -> set[str]:
        """What the file was made from. Empty if it is missing, or no batch wrote it."""
        path = self._folder / name
        return self._sources[_made(name, path)] if path.exists() else set()

    def discard(self, name: str) -> None:
        """Remove a file, if a batch wrote it."""
        if self.sources(name):
            (self._folder / name).unlink()

    def finish(self, draft: Path, name: str, source: str) -> None:
        # The line break comes first, to end an entry that was cut short.
        self._file.write(f"\n{_made(name, draft)} {source}")
        self._file.flush()
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        put(draft, self._folder / name)


@contextmanager
def opened(folder: Path) -> Iterator[Journal]:
    try:
        (folder / FOLDER).mkdir(parents=True, exist_ok=True)
        with (folder / FOLDER / "journal").open("a+", encoding="ascii", errors="replace") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.seek(0)
            journal = Journal(folder, file)
            journal.drafts.mkdir(exist_ok=True)
            try:
                yield journal
            finally:
                shutil.rmtree(journal.drafts)
    except BlockingIOError:
        raise ConfigError(f"Another batch is writing to {str(folder)!r}. Wait for it to end.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write to {str(folder)!r}: {error.strerror}.") from None


def _made(name: str, path: Path) -> str:
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256")
    return f"{hashlib.sha256(name.encode()).hexdigest()} {content.hexdigest()}"

"""Reads the text and batch files of `omni speak`."""

import os
from collections.abc import Iterator
from pathlib import Path

from omni_core import ConfigError
from omni_entrypoints.engine.segments import MAX_CHARACTERS

MAX_LINE = 32 << 20
"""The longest line, in characters. A line of a batch may hold a clip."""


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the file's non-empty lines with their numbers."""
    name, number = repr(str(path)), 0
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            while line := file.readline(MAX_LINE):
                number += 1
                if "\0" in line:
                    raise ConfigError(
                        f"{name}, line {number}: it has a NUL, as UTF-16 does. Save it as UTF-8."
                    )
                if len(line) == MAX_LINE:
                    raise ConfigError(f"{name}, line {number}: it has over {MAX_LINE:,} characters.")
                # Files that were joined have a mark in the middle.
                if line := line.removeprefix("\ufeff").strip():
                    yield number, line
    except OSError as error:
        raise ConfigError(f"Cannot read {name}: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"Cannot read {name}: it is not text in UTF-8. Save it as that.") from None


def read_text(path: Path) -> str:
    """The file's text. A run of empty lines becomes one, which ends a paragraph."""
    kept: list[str] = []
    size = previous = 0
    for number, line in lines(path):
        kept.append("\n" * min(number - previous, 2) * bool(kept) + " ".join(line.split()))
        size, previous = size + len(kept[-1]), number
        if size > MAX_CHARACTERS:
            raise ConfigError(f"{str(path)!r} has over {MAX_CHARACTERS:,} characters. Read it in parts.")
    return "".join(kept)

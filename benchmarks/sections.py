"""The sections, in the order in which they run. Neighbours that name the same server share one start."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Section:
    name: str
    function: str
    """Takes the `Run`, and the `Server` if it names one. Gives `Rows`."""
    about: str
    server: str | None = None
    needs: tuple[str, ...] = ()
    """Earlier sections whose figures it reads."""
    group: str = "gpu"
    seconds: float = 240


SECTIONS = [
    Section(
        "runner",
        "benchmarks.runner:against_transformers",
        "SmolLM2 at 16 requests, and Transformers",
        group="cpu",
        seconds=900,
    ),
]


def choose(names: Collection[str], done: Collection[str] = ()) -> list[Section]:
    """The sections or groups named, or all, with those that they need."""
    wanted = {s.name for s in SECTIONS if not names or s.name in names or s.group in names}.difference(done)
    for section in reversed(SECTIONS):
        if section.name in wanted:
            wanted |= set(section.needs).difference(done)
    return [section for section in SECTIONS if section.name in wanted]

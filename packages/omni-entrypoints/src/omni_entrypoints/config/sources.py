"""Settings from one source, each with the place where it was said."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from omni_core import ConfigError


class Setting(NamedTuple):
    value: Any
    where: str
    """A keyword, or a file and a key's path in it."""

    def refuse(self, reason: str) -> NoReturn:
        raise ConfigError(f"{self.where} is refused. {reason}", self.where.rpartition(".")[2])


Entries = dict[str, Setting]


@dataclass
class Layer:
    shared: Entries = field(default_factory=dict)
    stages: dict[str, Entries] = field(default_factory=dict)
    """By number or name."""
    connectors: dict[str, Entries] = field(default_factory=dict)
    """By a file's own label."""

    def add(self, stronger: "Layer") -> None:
        self.shared = merged(self.shared, stronger.shared)
        for own, other in ((self.stages, stronger.stages), (self.connectors, stronger.connectors)):
            for name, entries in other.items():
                own[name] = merged(own.get(name, {}), entries)


def merged(*layers: Entries) -> Entries:
    """The later wins, and mappings are merged key by key."""
    result: Entries = {}
    for entries in layers:
        for key, said in entries.items():
            result[key] = Setting(_deep(result[key].value, said.value), said.where) if key in result else said
    return result


def _deep(weak: Any, strong: Any) -> Any:
    if not (isinstance(weak, dict) and isinstance(strong, dict)):
        return strong
    return weak | {key: _deep(weak.get(key), value) for key, value in strong.items()}

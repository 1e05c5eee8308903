"""Settings from one source, each with its location for error messages."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from omni_core import ConfigError


class Setting(NamedTuple):
    value: Any
    where: str
    """The location: a keyword, or a file and a key's path in it."""

    def refuse(self, reason: str) -> NoReturn:
        raise ConfigError(f"{self.where} is refused. {reason}", self.where.rpartition(".")[2])


Entries = dict[str, Setting]


@dataclass
class ConfigLayer:
    shared: Entries = field(default_factory=dict)
    stages: dict[str, Entries] = field(default_factory=dict)
    """Each stage's settings, by stage number or name."""
    connectors: dict[str, Entries] = field(default_factory=dict)
    """Each connector's settings, by its label in the file."""

    def add(self, stronger: "ConfigLayer") -> None:
        self.shared = merged(self.shared, stronger.shared)
        for own, other in ((self.stages, stronger.stages), (self.connectors, stronger.connectors)):
            for name, entries in other.items():
                own[name] = merged(own.get(name, {}), entries)


def merged(*layers: Entries) -> Entries:
    """Merge settings. The later source wins, and mappings are merged key by key."""
    result: Entries = {}
    for entries in layers:
        for key, setting in entries.items():
            value = _deep(result[key].value, setting.value) if key in result else setting.value
            result[key] = Setting(value, setting.where)
    return result


def _deep(weak: Any, strong: Any) -> Any:
    if not (isinstance(weak, dict) and isinstance(strong, dict)):
        return strong
    return weak | {key: _deep(weak.get(key), value) for key, value in strong.items()}

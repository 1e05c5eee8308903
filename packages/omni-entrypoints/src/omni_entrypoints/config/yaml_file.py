"""Reads a YAML file as plain data, within limits."""

from pathlib import Path
from typing import Any, NoReturn

import yaml

from omni_core import ConfigError

MAX_BYTES = 256 << 10
MAX_DEPTH = 32
MAX_VALUES = 20_000
"""The most values in a file, with every alias expanded."""


def read_yaml(path: Path) -> Any:
    try:
        if not path.is_file():  # Opening a pipe could wait for ever.
            raise ConfigError(f"The deployment file {path} does not exist, or is no plain file.")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over the limit of {MAX_BYTES >> 10} KiB for a deployment file.")
    try:
        return yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        hint = " It has a no-break space, which YAML takes for a letter." if b"\xc2\xa0" in data else ""
        raise ConfigError(f"{path}{line}: {cause}.{hint}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path}: {str(error).splitlines()[0]}. Save it as UTF-8 text.") from None
    except (ValueError, LookupError, AttributeError) as error:  # PyYAML's, for a date or a tag that lies.
        raise ConfigError(
            f"{path} holds a value that is not of its type ({error!s:.80}). Quote it."
        ) from None


class _Loader(yaml.SafeLoader):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._depth = self._count = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, before = self.peek_event().start_mark, self._count
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > MAX_DEPTH:
            _refuse(f"it is nested over {MAX_DEPTH} levels deep", mark)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias and node not in self._sizes:
            _refuse("an alias stands inside what it names", mark)
        self._count += self._sizes[node] if is_alias else 1
        self._sizes[node] = self._count - before
        if self._count > MAX_VALUES:
            _refuse(f"with its aliases written out, it holds over {MAX_VALUES} values", mark)
        if isinstance(node, yaml.MappingNode) and not is_alias:
            seen = set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in seen:
                    _refuse(f"the key {key.value!r:.80} is repeated. Keep one", key.start_mark)
                seen.add(key.value)
        return node


def _refuse(problem: str, mark: Any) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)

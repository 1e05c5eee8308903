"""Deployment files: `stage_args` lists the whole pipeline, and `stages` changes the model's own."""

import logging
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

import yaml

from omni_connectors import OmniConnectorFactory
from omni_core import ConfigError
from omni_core.device import accelerator
from omni_entrypoints.config import keys
from omni_entrypoints.config.sources import ConfigLayer, Entries, Setting, merged
from omni_entrypoints.config.validate import KeyValidator
from omni_entrypoints.inputs.validate import unknown

MAX_FILES = 8
"""The most files in a chain of `base_config`."""
PLATFORMS = ("cuda", "cpu", "rocm", "npu", "xpu", "musa")
PLAIN = (*keys.SETTINGS, *keys.PIPELINE)
SECTION = (*PLAIN, "stages", "stage_args", "runtime", "connectors", "edges", "engine_extras")
CONNECTORS = {"SharedMemoryConnector": "shm", "NixlConnector": "nixl"}
OF_STAGE = {
    "codec_chunk_frames": "codec_chunk_frames",
    "initial_codec_chunk_frames": "initial_codec_chunk_frames",
    "codec_streaming": "async_chunk",
    "decode_batch_max_size": "decode_batch_max_size",
    "shm_threshold_bytes": "shm_threshold_bytes",
}
"""Maps keys of a connector's `extra` to settings of the receiving stage."""
OF_NETWORK = ("host", "port", "secret", "timeout_seconds")
log = logging.getLogger("omni")
MAX_BYTES = 256 << 10
MAX_DEPTH = 32
MAX_VALUES = 20_000
"""The most values in a file, with every alias expanded."""


def read_file(path: Path, devices: Setting | None, ignored: set[str]) -> ConfigLayer:
    """Read a deployment file and its bases. `devices`, from the keywords, may decide the platform."""
    chain: list[tuple[KeyValidator, dict[str, Any]]] = []
    while True:
        validator, document = KeyValidator(str(path), ignored), read_yaml(path)
        if document is None:
            raise ConfigError(f"{path} is empty. Give it `stages`, or leave the file out.")
        top = validator.pick(document, "", (*SECTION, "base_config", "platforms"))
        chain.insert(0, (validator, top))
        if "base_config" not in top:
            break
        if len(chain) == MAX_FILES:
            validator.setting(None, "base_config").refuse(
                f"The chain is a circle, or has over {MAX_FILES} files."
            )
        base = path.parent / validator.typed(top["base_config"], str, "base_config")
        if not os.path.isfile(base):
            validator.setting(None, "base_config").refuse(f"There is no file {str(base)!r:.300}.")
        path = base
    layer = ConfigLayer()
    for validator, top in chain:
        layer.add(_section(validator, top, ""))
    sections = [
        (validator, validator.pick(top.get("platforms", {}), "platforms", PLATFORMS))
        for validator, top in chain
    ]
    platform = _platform(layer, devices) if any(found for _, found in sections) else ""
    for validator, found in sections:
        if platform in found:
            place = f"platforms.{platform}"
            layer.add(_section(validator, validator.pick(found[platform], place, SECTION), place))
    return _wired(layer)


def read_inline(stages: object, ignored: set[str]) -> ConfigLayer:
    return _wired(ConfigLayer(stages=_stages(KeyValidator("", ignored), stages, "stages", whole=True)))


def _section(validator: KeyValidator, given: dict[str, Any], path: str) -> ConfigLayer:
    def at(key: str) -> str:
        return f"{path}.{key}".removeprefix(".")

    layer = ConfigLayer(validator.entries({key: given[key] for key in given if key in PLAIN}, path))
    if (mode := layer.shared.pop("session_mode", None)) and mode.value != "turn":
        mode.refuse(f"It must be 'turn', not {mode.value!r:.80}. {keys.refusal('duplex')}")
    if "stages" in given and "stage_args" in given:
        validator.setting(None, at("stages")).refuse("Give stages or stage_args, not both.")
    for key in given.keys() & {"stages", "stage_args"}:
        layer.stages = _stages(validator, given[key], at(key), whole=key == "stage_args")
    runtime = validator.pick(
        given.get("runtime", {}), at("runtime"), ("enabled", "defaults", "connectors", "edges")
    )
    if not validator.typed(runtime.get("enabled", True), bool, at("runtime.enabled")):
        runtime = {}
    parts = {"runtime.defaults": runtime.get("defaults"), "engine_extras": given.get("engine_extras")}
    for place, part in parts.items():
        more = validator.entries(validator.pick(part or {}, at(place), keys.SETTINGS), at(place))
        layer.shared = merged(more, layer.shared)
    for place, holder in ((at("runtime."), runtime), (at(""), given)):
        labels = validator.typed(holder.get("connectors", {}), dict[str, Any], f"{place}connectors")
        for label, connector in labels.items():
            layer.connectors[label] = _connector(validator, connector, f"{place}connectors.{label:.80}")
        for number, edge in enumerate(validator.typed(holder.get("edges", []), list[Any], f"{place}edges")):
            where = f"{place}edges[{number}]"
            ends = validator.pick(edge, where, ("from", "to"))
            source, target = (
                validator.typed(ends.get(end), keys.Index, f"{where}.{end}") for end in ("from", "to")
            )
            _require_next(source, target, validator.setting(edge, where))
            layer.stages.setdefault(str(target), {}).setdefault(
                "stage_id", validator.setting(target, f"{where}.to")
            )
    return layer


def _stages(validator: KeyValidator, given: object, path: str, whole: bool) -> dict[str, Entries]:
    stages: dict[str, Entries] = {}
    for index, entry in enumerate(validator.typed(given, list[Any], path)):
        place = f"{path}[{index}]"
        entries = validator.stage(entry, place, ("stage_id", "input_connectors", "output_connectors"))
        if "stage_id" not in entries:
            validator.setting(entry, place).refuse("It needs a stage_id: the stage's number, from 0.")
        number = validator.typed(entries["stage_id"].value, keys.Index, f"{place}.stage_id")
        if str(number) in stages:
            entries["stage_id"].refuse(f"Stage {number} is listed twice. Keep one.")
        if source := entries.pop("engine_input_source", None):
            for one in source.value:
                _require_next(one, number, source)
        for key, side in (("input_connectors", "from"), ("output_connectors", "to")):
            links = entries.pop(key).value if key in entries else {}
            for name, label in validator.typed(links, dict[str, str], f"{place}.{key}").items():
                entries[side] = setting = validator.setting(label, f"{place}.{key}.{name:.80}")
                if not (match := re.fullmatch(rf"{side}_stage_([0-9]{{1,2}})", name)):
                    setting.refuse(
                        unknown("key", name, [f"{side}_stage_{number + (1 if side == 'to' else -1)}"])
                    )
                other = int(match[1])
                _require_next(other if side == "from" else number, other if side == "to" else number, setting)
        stages[str(number)] = entries | ({"listed": validator.setting(True, path)} if whole else {})
    if whole and not stages:
        validator.setting(given, path).refuse("It is the whole pipeline, so it cannot be empty.")
    return stages


def _require_next(source: int, target: int, setting: Setting) -> None:
    if source < 0 or target != source + 1:
        setting.refuse(
            f"Stage {source} cannot feed stage {target}: each feeds the next, with no cycle or branch."
        )


def _connector(validator: KeyValidator, given: object, path: str) -> Entries:
    own = validator.pick(given, path, ("name", "extra"))
    entries = {"label": validator.setting(None, path)}
    if "name" in own:
        entries["name"] = validator.setting(validator.typed(own["name"], str, f"{path}.name"), f"{path}.name")
    # Which keys are right depends on the name, which a later file may change.
    extra = validator.typed(own.get("extra", {}), dict[str, Any], f"{path}.extra")
    return entries | {
        f"extra.{key}": Setting((validator, value), f"{path}.extra") for key, value in extra.items()
    }


def _wired(layer: ConfigLayer) -> ConfigLayer:
    """Turn the connectors that edges name into settings of the stages that receive."""
    for number, entries in list(layer.stages.items()):
        if sent := entries.pop("to", None):
            receiver = layer.stages.setdefault(str(int(number) + 1), {"stage_id": sent})
            if (received := receiver.setdefault("from", sent)).value != sent.value:
                sent.refuse(f"It contradicts {received.where}. Name one connector for the edge.")
    used, options = set(), dict[str, dict[str, Any]]()
    for number, entries in layer.stages.items():
        if not (link := entries.pop("from", None)):
            continue
        if link.value not in layer.connectors:
            labels = layer.connectors
            link.refuse(
                unknown("connector", link.value, labels) if labels else "No `connectors` are defined."
            )
        used.add(link.value)
        name, settings, own = _transport(layer.connectors[link.value])
        if options.setdefault(name.value, own) != own:
            name.refuse("Connectors of one kind share their options, and another of this kind has others.")
        layer.stages[number] = settings | {"input_connector": name} | entries
        if own:
            layer.shared = merged({"connector_options": Setting({name.value: own}, name.where)}, layer.shared)
    for label in sorted(layer.connectors.keys() - used):
        log.warning("%s is ignored: no edge names it.", layer.connectors[label]["label"].where)
    return layer


def _transport(connector: Entries) -> tuple[Setting, Entries, dict[str, Any]]:
    """A connector's name, the settings it gives the receiving stage, and its own options."""
    given = connector.get("name") or connector["label"].refuse("It needs a name, such as shm.")
    name, known = CONNECTORS.get(given.value, given.value), OmniConnectorFactory.list_registered_connectors()
    if name not in known:
        if missing := keys.MISSING_CONNECTORS.fullmatch(name):
            given.refuse(f"Omni has no {missing[1]} transport. Use zmq, nccl or nixl between machines.")
        given.refuse(f"{unknown('connector', name, known)} Available: {', '.join(known)}.")
    settings, own = {}, {}
    for entry in (entry for entry in connector if entry.startswith("extra.")):
        key, ((validator, value), path) = entry.removeprefix("extra."), connector[entry]
        network = OF_NETWORK if name != "shm" else ()
        valid: Collection[str] = (*OF_STAGE, "pool_bytes", "ttl_seconds", *network)
        if name not in ("shm", "zmq", "nccl", "nixl"):
            valid = [key]  # An installed connector checks its own.
        if validator.pick({key: value}, path, valid):
            if option := OF_STAGE.get(key):
                place = f"{path}.{key}"
                settings[option] = validator.setting(validator.typed(value, keys.TYPES[option], place), place)
            else:
                own[key] = value
    return Setting(name, given.where), settings, own


def _platform(layer: ConfigLayer, devices: Setting | None) -> str:
    """The kind of the GPUs named, so that a machine without them can plan for them; else this machine's."""
    given = [devices] if devices else [one.get("devices") for one in (layer.shared, *layer.stages.values())]
    names = {name for one in given if one for name in one.value} - {"auto"} or {accelerator.preferred()}
    return accelerator.spelled_out(min(names - {"cpu"}, default="cpu")).partition(":")[0]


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

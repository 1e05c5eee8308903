"""Sorts the keys of one source into honoured, ignored and refused, and checks their values."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from omni_core import ConfigError, InvalidRequestError, SamplingParams
from omni_core.deployment import PRECISION_KEYS
from omni_entrypoints.config import keys, lora_modules, precision
from omni_entrypoints.config.sources import Entries, Setting, merged
from omni_entrypoints.inputs.validate import unknown

MAX_ERRORS = 50
NESTS = ("runtime", "engine_args", "engine_extras")
PARTS = (*NESTS, "tts_args", "subtalker_sampling_params", "max_batch_size")
STAGE_KEYS = (*keys.STAGE, *keys.HOISTED, *keys.CLAIMS, *PARTS)
SAMPLING = {field.name: field.type for field in msgspec.structs.fields(SamplingParams)}
SUBTALKER = {"do_sample": bool, "temperature": float, "top_k": int, "top_p": float}
SYNONYMS = {"device": "devices", "quantization_config": "quantization"}
JSON_TEXT = (
    "limit_mm_per_prompt",
    "mm_processor_kwargs",
    "default_chat_template_kwargs",
    "connector_options",
    "env",
)


def with_suggestion(name: object, valid: Collection[str]) -> str:
    """An unknown name in quotes, followed by a valid one if it looks like a misspelling of that."""
    shown = str(name)[:80]
    near = get_close_matches(shown, valid, n=1, cutoff=0.75)
    return f"{shown!r} (did you mean {near[0]!r}?)" if near else repr(shown)


def raise_all(errors: list[ConfigError]) -> None:
    """Raise one error with the messages of all, so that one run shows everything there is to fix."""
    if errors:
        more = [f"And {len(errors) - MAX_ERRORS} more."] if len(errors) > MAX_ERRORS else []
        raise ConfigError(" ".join([*map(str, errors[:MAX_ERRORS]), *more]), errors[0].param)


class KeyValidator:
    """Validates the keys of `source`, a file name or "" for keywords. Ignored keys go to `ignored`."""

    def __init__(self, source: str, ignored: set[str]) -> None:
        self._source, self._ignored = source, ignored

    def setting(self, value: Any, path: str) -> Setting:
        return Setting(value, f"{self._source}: {path}" if self._source else path)

    def pick(self, given: object, path: str, valid: Collection[str]) -> dict[str, Any]:
        """The honoured entries of a mapping. None counts as left out. One error names all wrong keys."""
        kept, errors = {}, []
        for key, value in self.typed(given, dict[Any, Any], path or "the top level").items():
            try:
                if value is not None and self._is_honoured(key, value, path, valid):
                    kept[key] = value
            except ConfigError as error:
                errors.append(error)
        raise_all(errors)
        return kept

    def _is_honoured(self, key: Any, value: object, path: str, valid: Collection[str]) -> bool:
        setting = self.setting(value, f"{path}.{key!s:.80}".removeprefix("."))
        if self._is_ignored(str(key), value, path):
            self._ignored.add(key)
            return False
        if key in valid:
            return True
        if reason := keys.refusal(str(key)):
            if not keys.asks_for_nothing(key, value):
                setting.refuse(reason)
            return False
        if key in keys.ENGINE_WIDE and path and "max_num_seqs" in valid:
            outside = "at the top level" if self._source else "outside stage_overrides and stages"
            setting.refuse(f"It holds for all stages together: put it {outside}.")
        raise ConfigError(f"{setting.where}: Unknown key {with_suggestion(key, valid)}.", str(key))

    def typed(self, value: object, kind: Any, path: str) -> Any:
        """Convert a value to `kind`. In a file, "8" is a number too: YAML reads 5e-1, say, as text."""
        try:
            return msgspec.convert(value, kind, strict=not self._source)
        except msgspec.ValidationError as error:
            cause = str(error).replace("`$", f"`{path.rpartition('.')[2]}") + "."
            if choices := [name for name in get_args(kind) if isinstance(name, str)]:
                cause = unknown("value", value, choices)
            raise ConfigError(
                f"Bad value {value!r:.80} for {self.setting(value, path).where}. {cause}",
                path.rpartition(".")[2],
            ) from None

    def entries(self, given: Mapping[str, Any], path: str) -> Entries:
        """Validate plain keys, and convert them to the spellings of `StageOptions` and `Deployment`."""
        entries = {}
        for key, value in given.items():
            place = f"{path}.{key}".removeprefix(".")
            if SYNONYMS.get(key) in given:
                self.setting(value, place).refuse(f"Give {key} or {SYNONYMS[key]}, not both.")
            key = SYNONYMS.get(key, key)
            setting = self.setting(
                self.typed(self._respelled(key, value, place), keys.TYPES[key], place), place
            )
            try:
                msgspec.msgpack.encode(setting.value)  # As it will be, for the workers.
            except (OverflowError, TypeError, ValueError, RecursionError) as error:
                setting.refuse(f"It must hold plain values of an ordinary size ({error}).")
            entries[key] = setting
        return entries

    def stage(self, given: object, path: str, more: Collection[str] = ()) -> Entries:
        """A stage's keys, flat or nested. The values of `more` are left as they are."""
        own = self.pick(given, path, (*STAGE_KEYS, *more))
        entries = {key: self.setting(own.pop(key), f"{path}.{key}") for key in more if key in own}
        entries |= self._flat(own, path)
        for key in entries.keys() & PRECISION_KEYS:
            if isinstance(entries[key].value, dict):
                entries[key].refuse("A stage takes one name, such as fp8. Put a mapping outside the stages.")
        if "max_batch_size" in entries:
            entries["max_num_seqs"] = entries.pop("max_batch_size")
        return entries

    def _flat(self, own: dict[str, Any], path: str) -> Entries:
        nests = [(name, own.pop(name)) for name in NESTS if name in own]
        speech = self.pick(own.pop("tts_args", {}), f"{path}.tts_args", ["max_instructions_length"])
        subtalker = own.pop("subtalker_sampling_params", None)
        entries = self.entries(own, path)
        for name, value in speech.items():
            place = f"{path}.tts_args.{name}"
            entries[f"tts_{name}"] = self.setting(self.typed(value, keys.TYPES[f"tts_{name}"], place), place)
        if subtalker is not None:
            place = f"{path}.subtalker_sampling_params"
            entries["subtalker"] = self.setting(self._sampling(subtalker, SUBTALKER, place), place)
        for name, nest in nests:
            inner = self._flat(self.pick(nest, f"{path}.{name}", STAGE_KEYS), f"{path}.{name}")
            for key in inner.keys() & entries.keys():
                if inner[key].value != entries[key].value:
                    inner[key].refuse(f"It contradicts {entries[key].where}. Keep one.")
            entries = merged(entries, inner)
        return entries

    def _sampling(self, given: object, types: Mapping[str, Any], path: str) -> dict[str, Any]:
        own = self.pick(given, path, types)
        own = {key: self.typed(value, types[key], f"{path}.{key}") for key, value in own.items()}
        try:
            replace(SamplingParams(max_tokens=None), **{k: own[k] for k in own.keys() & SAMPLING}).checked()
        except InvalidRequestError as error:
            self.setting(given, f"{path}.{error.param}").refuse(str(error))
        return own

    def _respelled(self, key: str, value: Any, path: str) -> Any:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if key == "devices":
            listed = value if isinstance(value, list | tuple) else str(value).split(",")
            names = (str(name).strip() for name in listed)
            return [f"gpu:{name}" if name.isdigit() else name for name in names]
        if key == "forced_aligner" and isinstance(value, dict):
            self.setting(value, path).refuse(str(keys.refusal("forced_aligner_config")))
        if key == "dtype":
            dtype = str(value).removeprefix("torch.")
            return {"half": "float16", "float": "float32"}.get(dtype, dtype)
        if key in PRECISION_KEYS:
            return precision.respelled(key, self.setting(value, path))
        if key == "lora_modules":
            return lora_modules.respelled(value)
        if key == "default_sampling_params":
            own = self._sampling(value, SAMPLING | keys.DIFFUSION_DEFAULTS, path)
            extra = {name: own.pop(name) for name in own.keys() & keys.DIFFUSION_DEFAULTS.keys()}
            return own | {"extra_args": own.get("extra_args", {}) | extra} if extra else own
        if key == "output_modalities" and isinstance(value, str):
            return [name.strip() for name in value.split(",")]
        if key in JSON_TEXT and isinstance(value, str):
            try:
                return msgspec.json.decode(value)
            except (ValueError, RecursionError) as error:
                where = self.setting(value, path).where
                raise ConfigError(f"{where} must be a JSON object: {error}.", key) from None
        return value

    def _is_ignored(self, key: str, value: object, path: str) -> bool:
        if key == "hf_overrides":
            with suppress(ValueError, RecursionError):
                value = msgspec.json.decode(value) if isinstance(value, str) else value
            return isinstance(value, dict) and all(
                name == "architectures" or (name, entry) == ("quantization_config", None)
                for name, entry in value.items()
            )
        if key in ("custom_process_input_func", "custom_process_next_stage_input_func"):
            return str(value).startswith("vllm_omni.")
        if key == "distributed_executor_backend":  # Below the keywords, it is vLLM's choice within a stage.
            return value == "mp" and bool(self._source or path)
        return key in keys.IGNORED or (key, value) == ("worker_backend", "multi_process")

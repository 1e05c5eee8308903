"""A pipeline's folder: the classes that its model_index.json names, and its parts' files."""

import importlib
import inspect
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from omni_core.errors import ConfigError, first_line
from omni_core.hub import read_config

INDEX = "model_index.json"
VARIANTS = (None, "bf16", "fp16")
"""The copies of a part's weights that a folder may have, in the order of preference."""


def patterns(variant: str | None) -> list[str]:
    """The names of one copy's safetensors files."""
    tag = f".{variant}" if variant else ""
    stems = ("model", "diffusion_pytorch_model")
    return [f"{stem}{tag}{shard}.safetensors" for stem in stems for shard in ("", "-?????-of-?????")]


def weight_files(folder: Path) -> tuple[str | None, list[Path]] | None:
    """The best variant that a part has, and its files."""
    for variant in VARIANTS:
        if files := sorted(path for pattern in patterns(variant) for path in folder.glob(pattern)):
            return variant, files
    return None


@contextmanager
def quiet() -> Iterator[None]:
    """Without the libraries' warnings, which quote users' prompts."""
    with ExitStack() as stack:
        for library in ("diffusers", "transformers"):
            log = importlib.import_module(f"{library}.utils.logging")
            stack.callback(log.set_verbosity, log.get_verbosity())
            log.set_verbosity_error()
        yield


@quiet()
def library_class(library: object, name: object) -> Any:
    """A class of diffusers or Transformers. No name in a checkpoint leads to any other code."""
    import diffusers

    try:
        if library in ("diffusers", "transformers"):
            found = getattr(importlib.import_module(str(library)), str(name), None)
        else:  # Such as the safety checker of "stable_diffusion".
            found = getattr(getattr(diffusers.pipelines, str(library), None), str(name), None)
        hasattr(found, "components")  # Raises if the class needs a package that is not installed.
    except (ImportError, RuntimeError) as error:
        raise ConfigError(f"{name} cannot be imported. Install what it needs. {first_line(error)}") from error
    if not isinstance(found, type) or found.__module__.partition(".")[0] not in ("diffusers", "transformers"):
        raise ConfigError(
            f"The model needs {name!r:.80} of {library!r:.80}, which is not in Transformers or diffusers "
            f"{diffusers.__version__}. Omni runs no code from a checkpoint. If it is new, upgrade diffusers."
        )
    return found


@dataclass(frozen=True)
class Index:
    folder: Path
    pipeline: Any
    parts: dict[str, Any]
    """The class of each part that it has."""
    settings: dict[str, Any]
    """The other arguments of the pipeline's constructor. A part that it lacks is None here."""

    @classmethod
    def read(cls, folder: str) -> Self:
        entries = read_config(Path(folder, INDEX), dict)
        if "_class_name" not in entries:
            raise ConfigError(f"{Path(folder, INDEX)} has no _class_name. Save the pipeline again.")
        pipeline = library_class("diffusers", entries["_class_name"])
        parts, settings = {}, dict[str, Any]()
        for name in parameters(pipeline.__init__).keys() & entries.keys():
            match entries[name]:
                case [None, None]:
                    settings[name] = None
                case [str(library), str(kind)]:
                    parts[name] = library_class(library, kind)
                case value:
                    settings[name] = value
        return cls(Path(folder), pipeline, dict(sorted(parts.items())), settings)

    def check_configs(self) -> None:
        for part in self.networks:
            config = self.config(part)
            if config.get("quantization_config"):
                raise ConfigError(f"The model's {part} is quantized. Choose a checkpoint with dense weights.")
            if any("attn_implementation" in key and "/" in str(value) for key, value in config.items()):
                raise ConfigError(f"The config of the model's {part} names a kernel on the hub. Remove that.")

    @property
    def networks(self) -> list[str]:
        """The parts that have weights."""
        return [name for name, kind in self.parts.items() if hasattr(kind, "state_dict")]

    def config(self, part: str) -> dict[str, Any]:
        """A network's or a scheduler's settings. Empty if there is no such part."""
        name = "config.json" if part in self.networks else "scheduler_config.json"
        path = self.folder / part / name
        try:  # Not `read_config`: some schedulers save -Infinity, which is no JSON.
            return dict(json.loads(path.read_bytes())) if part in self.parts else {}
        except (OSError, TypeError, ValueError) as error:
            raise ConfigError(f"Cannot read {path}: {error}") from error


@cache
def parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    """A method's parameters that have names of their own."""
    _, *own = inspect.signature(function).parameters.values()
    return {one.name: one for one in own if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}


@cache
def changes_networks(pipeline: Any) -> bool:
    """Whether a call puts things of its own into the shared networks, so that no other may run meanwhile."""
    changes = r"set_attn_processor|_set_pag_attn|register_forward_hook|set_adapters\(|able_adapters\("
    return bool(re.search(changes, inspect.getsource(pipeline)))

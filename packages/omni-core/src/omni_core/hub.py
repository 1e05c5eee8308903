"""Finds a model's files, in a folder or on the Hugging Face hub, and the family that serves them."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from omni_core.errors import ConfigError, FetchError, first_line
from omni_core.pipeline import names_family

__all__ = ["fetch", "read_config"]

T = TypeVar("T")
ANY_TEXT_MODEL = "any_text_model"
"""The entry point that takes a `model_type` which no other does, if the thinker may run on vLLM."""
DIFFUSERS = "diffusers"
"""The entry point that takes a folder with a model_index.json."""
OUTAGE_SECONDS = 60
_outages: list[tuple[float, Exception]] = []
"""Until when the hub counts as out of reach, and why. One start fetches many times, and should wait once."""


def fetch(model: str, patterns: Sequence[str], revision: str | None = None) -> str:
    """The folder that holds the model's files matching `patterns`, downloaded if need be. If the hub
    refuses or cannot be reached, its cache has to do."""
    folder = Path(os.path.expanduser(model))
    if os.path.isdir(folder):
        return str(folder.resolve())
    if os.path.isfile(folder):
        raise ConfigError(f"{model!r} is a file. Give the folder that holds the model's config.json.")
    from huggingface_hub import snapshot_download

    with _deadlines():
        refusal = _ask(model, revision)
        try:
            return snapshot_download(
                model, revision=revision, allow_patterns=list(patterns), local_files_only=bool(refusal)
            )
        except Exception as error:
            _outages.clear()  # Whoever tries again may have mended the network.
            raise FetchError(_explain(refusal or error, model, revision), model) from refusal or error


def _ask(model: str, revision: str | None) -> Exception | None:
    """Why the hub does not give the model, if it does not."""
    from huggingface_hub import constants, errors, model_info

    if _outages and time.monotonic() < _outages[-1][0]:
        return _outages[-1][1]
    try:
        model_info(model, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        return error
    except Exception as error:
        _outages[:] = [(time.monotonic() + OUTAGE_SECONDS, error)]
        return error
    return None


@contextmanager
def _deadlines() -> Iterator[None]:
    """Give hub requests a timeout, which `snapshot_download` lacks when it lists a repository."""
    from huggingface_hub import constants, get_session

    def limit(request: Any) -> None:
        given = request.extensions["timeout"]
        request.extensions["timeout"] = {k: v or 3 * constants.HF_HUB_ETAG_TIMEOUT for k, v in given.items()}

    hooks = get_session().event_hooks["request"]
    hooks.append(limit)
    try:
        yield
    finally:
        hooks.remove(limit)


def _explain(error: BaseException, model: str, revision: str | None) -> str:
    from huggingface_hub import errors

    name, log_in = f"{model!r:.200}", "run `hf auth login` or set HF_TOKEN"
    match error:
        case errors.LocalEntryNotFoundError(__cause__=BaseException() as cause):
            return _explain(cause, model, revision)
        case errors.HFValidationError():
            return f"There is no folder {name}, and it is no name on the hub either. Check the path."
        case errors.GatedRepoError():
            return f"{name} is gated. Ask for access on its page on the hub, then {log_in}."
        case errors.RevisionNotFoundError():
            return f"{name} has no revision {revision!r:.80}. Name one of its branches, tags or commits."
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            return (
                f"{name} is not a folder, and the hub gives no such model ({error.response.status_code}). "
                f"Check the name. If the model is private, {log_in}."
            )
        case errors.OfflineModeIsEnabled():
            return (
                f"{name} is not a folder, nor all in the hub's cache, and HF_HUB_OFFLINE forbids a download. "
                "Unset that, or give a local folder."
            )
        case OSError(errno=int()):
            return f"Cannot store {name}: {error}. Make room, or set HF_HOME to a folder that you can write."
    return (
        f"{name} is not a folder, nor all in the hub's cache, and the hub cannot be reached "
        f"({first_line(error)}). Check the network and HF_ENDPOINT, or give a local folder."
    )


def read_config(path: str | Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(Path(path).read_text(encoding="utf-8-sig"), type=kind)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}: {error}") from error


class _ModelType(msgspec.Struct):
    model_type: str = ""


def family_by_name(model: str) -> str | None:
    """The family of a model that has no config.json: its entry point's name, its `module:attribute`, or a
    name that it `claims`. Only the families that are also in the group `omni.names` are asked for that."""
    known = {point.name: point.value for point in entry_points(group="omni.pipelines")}
    if model in known or names_family(model):
        return known.get(model, model)
    claimants = () if os.path.isdir(os.path.expanduser(model)) else entry_points(group="omni.names")
    return next((point.value for point in claimants if point.load().claims(model)), None)


def find_family(model: str, revision: str | None, may_use_vllm: bool = False) -> str:
    """The `module:attribute` of the family for a model name or folder."""
    if family := family_by_name(model):
        return family
    known = {point.name: point.value for point in entry_points(group="omni.pipelines")}
    config = Path(fetch(model, ["config.json"], revision), "config.json")
    if not (kind := os.path.exists(config) and read_config(config, _ModelType).model_type):
        if os.path.exists(Path(fetch(model, ["model_index.json"], revision), "model_index.json")):
            kind = DIFFUSERS
        else:
            raise ConfigError(
                f"{model!r} has no config.json with a model_type, and no model_index.json. Give a "
                "checkpoint in the format of Transformers or diffusers."
            )
    if kind not in known and may_use_vllm:
        kind = ANY_TEXT_MODEL
    if kind not in known:
        raise ConfigError(
            f"{model!r} is a {kind!r} model, which no installed family serves. "
            f"Choose a model of one of: {', '.join(sorted(known.keys() - {ANY_TEXT_MODEL}))}. "
            "Other text models run with engine='vllm'."
        )
    return known[kind]

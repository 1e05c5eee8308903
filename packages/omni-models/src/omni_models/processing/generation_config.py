"""A checkpoint's generation_config.json, as the default sampling of a stage."""

from pathlib import Path

import msgspec

from omni_core.errors import ConfigError, InvalidRequestError
from omni_core.hub import read_config
from omni_core.sampling import SamplingParams

FILE = "generation_config.json"


class GenerationConfig(msgspec.Struct):
    """The settings that Omni reads. None stands for one that the file leaves out, or sets to null."""

    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    max_new_tokens: int | None = None

    def over(self, defaults: SamplingParams) -> SamplingParams:
        """`defaults` with these settings in place. As in vLLM, a temperature or a filter needs no
        `do_sample` beside it."""
        filters = {"top_k": self.top_k, "top_p": self.top_p, "min_p": self.min_p}
        temperature = self.temperature
        if self.do_sample is False:
            temperature = 0.0
        elif temperature is None and (self.do_sample or any(filters.values())):
            temperature = defaults.temperature or 1.0
        settings = filters | {
            "temperature": temperature,
            "repetition_penalty": self.repetition_penalty,
            "max_tokens": self.max_new_tokens,
        }
        given = {name: value for name, value in settings.items() if value is not None}
        try:
            return msgspec.structs.replace(defaults, **given).checked()
        except InvalidRequestError as error:
            raise ConfigError(f"In the checkpoint's {FILE}: {error} Correct that file.") from None


def read_generation_config(folder: str | Path, *prefixes: str) -> GenerationConfig:
    """The settings whose names begin with one of `prefixes`, such as "talker_". A later prefix overrules an
    earlier one. By default, those without any."""
    path = Path(folder, FILE)
    found = read_config(path, dict) if path.exists() else {}
    settings = {
        name: found[prefix + name]
        for prefix in prefixes or ("",)
        for name in GenerationConfig.__struct_fields__
        if found.get(prefix + name) is not None
    }
    try:
        return msgspec.convert(settings, GenerationConfig)
    except msgspec.ValidationError as error:
        raise ConfigError(f"Cannot read {path}: {error}") from None

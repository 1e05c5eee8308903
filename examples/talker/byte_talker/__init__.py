"""Text to speech in two stages: a talker reads UTF-8 bytes and draws codes, and a vocoder makes them audio.

The frontend imports this file, so it needs no PyTorch. The models are in `stages.py`.
"""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from omni_core import ConfigError, Deployment, InvalidRequestError, SamplingParams
from omni_core.hub import fetch, read_config
from omni_core.pipeline import Family, Files, Pipeline, Processor, StageSpec, deferred
from omni_core.request import Leg, Plan, Request, Speech, refuse_changes
from omni_core.runners.vocoder.frames import Frames, StreamInput
from omni_models.layers.config import DecoderConfig
from omni_models.processing.frame_sampling import refuse_text_options, talker_sampling


class Config(msgspec.Struct):
    """config.json. The talker's ids are the codes, the end token, the start token, and then the 256 bytes."""

    talker: DecoderConfig
    codebook_size: int
    vocoder_width: int
    samples_per_frame: int
    sample_rate: int

    @property
    def end_id(self) -> int:
        return self.codebook_size

    @property
    def seconds_per_frame(self) -> float:
        return self.samples_per_frame / self.sample_rate


class ByteProcessor(Processor):
    def __init__(self, config: Config) -> None:
        self.config = config

    def plan(self, request: Request, max_model_len: Mapping[str, int]) -> Plan:
        speech, sampling = request.speech or Speech(text=request.prompt or ""), request.sampling[0]
        refuse_changes(speech, Speech(text=""), "text", "voice")
        refuse_text_options(talker=sampling, vocoder=request.sampling[1])
        if sampling.extra_args:
            raise InvalidRequestError("This model takes no extra_args. Leave them out.", "extra_args")
        if speech.voice not in (None, "default"):
            raise InvalidRequestError("This model has one voice. Ask for 'default'.", "voice")
        if request.modalities not in (None, ["audio"]):
            raise InvalidRequestError("This model makes only audio. Ask for that alone.", "modalities")
        start, context = self.config.end_id + 1, max_model_len["talker"]
        ids = [*(start + 1 + byte for byte in speech.text.encode(errors="replace")), start]
        if not 1 < len(ids) < context:
            raise InvalidRequestError(f"Send a text of 1 to {context - 2} bytes.", "input")
        frames = min(sampling.max_tokens or context, context - len(ids))
        talker = Leg("talker", ids, talker_sampling(sampling, self.config.end_id + 1, frames))
        return Plan(legs=[talker, Leg("vocoder", StreamInput(), output=True)], prompt_token_ids=ids)


class ByteTalker(Family):
    def fetch(self, model: str, deployment: Deployment) -> Files:
        if deployment.tokenizer or deployment.mm_processor_kwargs:
            raise ConfigError("This model takes no tokenizer and no mm_processor_kwargs. Leave them out.")
        formats = {deployment.options(name, n).load_format for n, name in enumerate(["talker", "vocoder"])}
        weights = [] if formats == {"dummy"} else ["*.safetensors"]
        return {"model": fetch(model, ["config.json", *weights], deployment.revision)}

    def pipeline(self, files: Files, deployment: Deployment) -> Pipeline:
        config = read_config(Path(files["model"], "config.json"), Config)
        talker = StageSpec(
            name="talker",
            build=deferred("byte_talker.stages:build_talker", files["model"], config),
            input=list[int],
            sends=Frames,
            sampling=SamplingParams(temperature=0.9, top_k=50, max_tokens=None),
        )
        vocoder = StageSpec(
            name="vocoder",
            build=deferred("byte_talker.stages:build_vocoder", files["model"], config),
            input=StreamInput,
            output="audio",
        )
        return Pipeline(
            stages=(talker, vocoder),
            processor=lambda: ByteProcessor(config),
            sample_rate=config.sample_rate,
            accepts={"speech", "prompt"},
        )


family = ByteTalker()

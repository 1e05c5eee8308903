"""Speech to text with wav2vec 2.0's CTC checkpoints, as a family of one stage."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import soxr
import torch

from omni_core import ConfigError, Deployment, InvalidRequestError, SamplingParams
from omni_core.hub import fetch
from omni_core.outputs import Text
from omni_core.pipeline import Family, Files, Pipeline, Processor, StageSpec
from omni_core.request import Clip, Leg, Plan, Request, Transcription, refuse_changes
from omni_core.runners.oneshot import OneShotModel, OneShotRunner
from omni_core.stage import Job, StageContext
from omni_core.weights import Checkpoint, load_model

SHORTEST, LONGEST = 0.1, 60
"""Seconds. The memory that attention takes grows with the square of a clip's length."""
GREEDY = SamplingParams(temperature=0.0, max_tokens=None)


class Recognizer(OneShotModel):
    def __init__(self, folder: str, context: StageContext) -> None:
        import transformers  # Here, so that only the worker waits for it.

        def build() -> torch.nn.Module:
            config = transformers.Wav2Vec2Config.from_pretrained(folder, mask_time_prob=0.0)
            config.mask_feature_prob = 0.0  # Only training masks its input.
            model = transformers.Wav2Vec2ForCTC(config)
            # Published checkpoints have a weight norm's tensors under older names than PyTorch's.
            conv = model.wav2vec2.encoder.pos_conv_embed.conv
            norm = conv.parametrizations.weight
            conv.stored = lambda: {"bias": conv.bias, "weight_g": norm.original0, "weight_v": norm.original1}
            norm.stored = dict
            return model

        self.model = load_model(build, Checkpoint(folder, unused=("wav2vec2.masked_spec_embed",)), context)
        self.features = transformers.Wav2Vec2FeatureExtractor.from_pretrained(folder)
        self.tokenizer = transformers.Wav2Vec2CTCTokenizer.from_pretrained(folder)

    def largest_item(self) -> Clip:
        return Clip(np.zeros(LONGEST * 16000, np.float32), 16000)

    def run(self, item: Clip) -> str:
        rate = self.features.sampling_rate
        samples = soxr.resample(item.samples, item.rate, rate)
        sound = self.features(samples, sampling_rate=rate, return_tensors="pt").input_values
        logits = self.model(sound.to(self.model.device, self.model.dtype)).logits
        return self.tokenizer.decode(logits[0].argmax(-1).tolist())

    def deliver(self, job: Job, result: str) -> None:
        job.output(Text(result))


class OneClip(Processor):
    def plan(self, request: Request, max_model_len: Mapping[str, int]) -> Plan:
        # The transcription route also asks in `messages`, for the models that need asking.
        asked = ["transcription", "messages"] if request.transcription else []
        refuse_changes(request, Request(sampling=[]), "sampling", "audio", "modalities", *asked)
        refuse_changes(request.transcription or Transcription(), Transcription())
        refuse_changes(request.sampling[0], GREEDY, "seed", "output_kind")
        if request.modalities not in (None, ["text"]):
            raise InvalidRequestError("This model only writes text. Ask for that alone.", "modalities")
        if len(request.audio) != 1 or not SHORTEST <= request.audio[0].seconds <= LONGEST:
            raise InvalidRequestError(f"Send one clip of {SHORTEST} to {LONGEST} seconds.", "audio")
        return Plan(legs=[Leg("recognizer", request.audio[0], output=True)])


class Wav2Vec2(Family):
    def fetch(self, model: str, deployment: Deployment) -> Files:
        if deployment.tokenizer or deployment.mm_processor_kwargs:
            raise ConfigError("This model takes no tokenizer and no mm_processor_kwargs. Leave them out.")
        weights = [] if deployment.options("recognizer", 0).load_format == "dummy" else ["*.safetensors"]
        return {"model": fetch(model, ["*.json", *weights], deployment.revision)}

    def pipeline(self, files: Files, deployment: Deployment) -> Pipeline:
        def build(context: StageContext) -> OneShotRunner:
            return OneShotRunner(context, partial(Recognizer, files["model"], context))

        stage = StageSpec(name="recognizer", build=build, input=Clip, output="text", sampling=GREEDY)
        return Pipeline(stages=(stage,), processor=OneClip)


family = Wav2Vec2()

"""Qwen3-TTS 12 Hz: reference-audio encoder (Base only), talker with code predictor, vocoder."""

from omni_core.deployment import PRECISION_KEYS, Deployment
from omni_core.pipeline import Family, Files, Pipeline, StageSpec, deferred
from omni_core.runners.vocoder.frames import Frames, StreamInput
from omni_core.sampling import SamplingParams
from omni_models.processing.download import WEIGHT_FILES, Stages, fetch_checkpoint
from omni_models.processing.validate import NO_MEDIA, refuse_media_options
from omni_models.qwen3_tts import config as configs
from omni_models.qwen3_tts.messages import EncoderInput, TalkerInput, Voice

__all__ = ["family"]

REFUSALS = NO_MEDIA | {
    "audio": "This model does not listen. Give a clip to clone as ref_audio.",
    "messages": "This model does not chat. Give it the text to read aloud.",
    "prompt_token_ids": "This model takes text, not prompt_token_ids.",
}


class Qwen3TTS(Family):
    def fetch(self, model: str, deployment: Deployment) -> Files:
        refuse_media_options(deployment)
        return fetch_checkpoint(model, deployment, _stages, [f"{configs.CODEC_FOLDER}/{WEIGHT_FILES}"])

    def pipeline(self, files: Files, deployment: Deployment) -> Pipeline:
        config = configs.read(files["model"])
        generation = config.generation
        sampling = SamplingParams(
            temperature=generation.temperature if generation.do_sample else 0.0,
            top_k=generation.top_k,
            top_p=generation.top_p,
            repetition_penalty=generation.repetition_penalty,
            min_tokens=2,
            max_tokens=None,
        )
        encoder = StageSpec(
            name="encoder",
            build=deferred("omni_models.qwen3_tts.encoder:build", config),
            input=EncoderInput,
            sends=Voice,
            output="audio",
            numbered=False,
        )
        talker = StageSpec(
            name="talker",
            build=deferred("omni_models.qwen3_tts.talker:build", config),
            build_for_answers=deferred(
                "omni_models.qwen3_tts.talker:build_for_answers", config, files["tokenizer"]
            ),
            input=TalkerInput,
            sends=Frames,
            sampling=sampling,
            options=[
                "code_predictor",
                *PRECISION_KEYS,
                *(["silence_ban_frames"] if config.task == "Base" else []),
            ],
        )
        vocoder = StageSpec(
            name="code2wav",
            build=deferred("omni_models.qwen3_tts.vocoder:build", config),
            input=StreamInput,
            output="audio",
        )
        return Pipeline(
            stages=(encoder, talker, vocoder) if config.task == "Base" else (talker, vocoder),
            processor=deferred(
                "omni_models.qwen3_tts.processor:SpeechProcessor", config, files["tokenizer"], deployment
            ),
            sample_rate=config.codec.output_sample_rate,
            voices=tuple(sorted(config.model.talker_config.spk_id)),
            task_type=config.task,
            accepts={"speech", "prompt", "voice"},
            refusals=REFUSALS,
        )


def _stages(files: Files) -> Stages:
    encoder: Stages = {"encoder": None} if configs.read(files["model"]).task == "Base" else {}
    return {**encoder, "talker": 0, "code2wav": 1}


family = Qwen3TTS()

"""Plans the talker's and the vocoder's part in a request."""

from collections.abc import Mapping

import numpy as np

from omni_core.deployment import Deployment
from omni_core.errors import InvalidRequestError
from omni_core.request import Leg, Request
from omni_core.sampling import SamplingParams
from omni_models.processing.frame_sampling import refuse_text_options, talker_sampling
from omni_models.processing.voices import preset
from omni_models.qwen2_5_omni.config import DEFAULT_VOICE, MAX_CODES, SAMPLE_RATE, SpeechConfig
from omni_models.qwen2_5_omni.messages import TAIL_ROWS, TalkerInput, VocoderInput
from omni_models.qwen_thinker.config import Config
from omni_models.qwen_thinker.processor import MultimodalProcessor, SpeechPlan
from omni_models.qwen_thinker.prompt import Prompt


class SpeakingProcessor(MultimodalProcessor):
    speaks = True

    def __init__(self, config: Config, speech: SpeechConfig, deployment: Deployment) -> None:
        super().__init__(config, deployment)
        self._speech = speech

    def talker_rows(self, ids: np.ndarray) -> tuple[np.ndarray, int]:
        return np.ones(len(ids), bool), TAIL_ROWS

    def speak(self, request: Request, prompt: Prompt, max_model_len: Mapping[str, int]) -> SpeechPlan:
        _, sampling, vocoding = request.sampling
        refuse_text_options(talker=sampling, code2wav=vocoding)
        if sampling.extra_args:
            raise InvalidRequestError("Stage 'talker' takes no extra_args. Leave them out.", "extra_args")
        names = [known.name for known in self._speech.voices]
        voice = names.index(preset(request.voice, names, DEFAULT_VOICE))
        talker = prompt.for_talker(*self.talker_rows(np.array(prompt.ids)), max_model_len["talker"])
        input = TalkerInput(
            prompt_ids=talker.ids, positions=talker.positions, voice_token=self._speech.voices[voice].token
        )
        codes = min(sampling.max_tokens or MAX_CODES, talker.room)
        seed = sampling.seed if vocoding.seed is None else vocoding.seed
        vocoder = VocoderInput(voice=voice, whole=_whole(vocoding))
        return SpeechPlan(
            legs=[
                Leg("talker", input, talker_sampling(sampling, self._speech.talker.vocab_size, codes)),
                Leg("code2wav", vocoder, SamplingParams(seed=seed), output=True),
            ],
            state_rows=range(len(prompt.ids)),
            reply_states=True,
            seconds_per_token=self._speech.token2wav.samples_per_code / SAMPLE_RATE,
            max_samples=codes * self._speech.token2wav.samples_per_code,
        )


def _whole(sampling: SamplingParams) -> bool:
    others = dict(sampling.extra_args or {})
    whole = others.pop("whole", False)
    if others or not isinstance(whole, bool):
        raise InvalidRequestError(
            f"In extra_args, stage 'code2wav' takes only whole, true or false; "
            f"got {sampling.extra_args!r:.80}.",
            "extra_args",
        )
    return whole

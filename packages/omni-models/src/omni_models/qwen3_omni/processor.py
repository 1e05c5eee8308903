"""Plans the talker's and the vocoder's part in a request."""

from collections.abc import Mapping

import numpy as np

from omni_core.deployment import Deployment
from omni_core.request import Leg, Request
from omni_core.runners.autoregressive.handler import PredictorSampling
from omni_core.runners.vocoder.frames import StreamInput
from omni_models.processing.frame_sampling import refuse_text_options, residual_filter, talker_sampling
from omni_models.processing.reply import prose_of
from omni_models.processing.voices import preset
from omni_models.qwen3_omni.config import MAX_FRAMES, SAMPLE_RATE, SpeechConfig
from omni_models.qwen3_omni.messages import TAIL_ROWS, TalkerInput
from omni_models.qwen_thinker.config import Config
from omni_models.qwen_thinker.processor import MultimodalProcessor, SpeechPlan
from omni_models.qwen_thinker.prompt import Prompt

DEFAULT_VOICE = "ethan"
PREDICTOR_SAMPLING = PredictorSampling(temperature=1.0, top_k=50, top_p=0.8)


class SpeakingProcessor(MultimodalProcessor):
    speaks = True

    def __init__(self, config: Config, speech: SpeechConfig, deployment: Deployment) -> None:
        super().__init__(config, deployment)
        self._speech = speech
        [newline] = self._builder.vocabulary.encode("\n")
        self._role = [speech.im_start_token_id, speech.assistant_token_id, newline]

    def talker_rows(self, ids: np.ndarray) -> tuple[np.ndarray, int]:
        return self._turns(ids)[0], TAIL_ROWS

    def speak(self, request: Request, prompt: Prompt, max_model_len: Mapping[str, int]) -> SpeechPlan:
        _, sampling, vocoding = request.sampling
        refuse_text_options(talker=sampling, code2wav=vocoding)
        is_user, opening = self._turns(np.array(prompt.ids))
        talker = prompt.for_talker(is_user, TAIL_ROWS, max_model_len["talker"], use_audio_in_video=False)
        speakers = self._speech.talker_config.speaker_id
        input = TalkerInput(
            prompt_ids=talker.ids,
            positions=talker.positions,
            role=self._role,
            opening=self._spoken_opening(prompt.ids[opening:]),
            speaker_id=speakers[preset(request.voice, speakers, DEFAULT_VOICE)],
            residual_filter=residual_filter(sampling, PREDICTOR_SAMPLING),
        )
        frames = min(sampling.max_tokens or MAX_FRAMES, talker.room)
        vocab = self._speech.talker_config.text_config.vocab_size
        return SpeechPlan(
            legs=[
                Leg("talker", input, talker_sampling(sampling, vocab, frames)),
                Leg("code2wav", StreamInput(), output=True),
            ],
            state_rows=prompt.media_rows[is_user[prompt.media_rows]].tolist(),
            seconds_per_token=self._speech.code2wav_config.samples_per_frame / SAMPLE_RATE,
        )

    def _spoken_opening(self, ids: list[int]) -> list[int]:
        """The prose of a reply that the prompt has begun. Templates put empty reasoning there."""
        vocabulary = self._builder.vocabulary
        text = vocabulary.decode(ids)
        return ids if (prose := prose_of(text)) == text else vocabulary.encode(vocabulary.escape(prose))

    def _turns(self, ids: np.ndarray) -> tuple[np.ndarray, int]:
        """Whether each row is in a turn of the user's, and the row at which the reply begins."""
        starts = np.flatnonzero(ids[:-1] == self._speech.im_start_token_id)
        is_user = np.zeros(len(ids), bool)
        for start, end in zip(starts, [*starts[1:], len(ids)], strict=False):
            is_user[start:end] = ids[start + 1] == self._speech.user_token_id
        replying = len(starts) > 0 and ids[starts[-1] :][: len(self._role)].tolist() == self._role
        return is_user, int(starts[-1]) + len(self._role) if replying else len(ids)

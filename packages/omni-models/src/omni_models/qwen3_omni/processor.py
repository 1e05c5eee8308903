"""Plans the talker's and the vocoder's part in a request."""

from collections.abc import Mapping

import numpy as np

from omni_core.deployment import Deployment
from omni_core.errors import InvalidRequestError
from omni_core.request import Leg, Request
from omni_core.runners.frames import StreamInput
from omni_models.frame_sampling import refuse_text_options, residual_filter, talker_sampling
from omni_models.multimodal.config import Config
from omni_models.multimodal.positions import positions
from omni_models.multimodal.processor import MultimodalProcessor, Spoken
from omni_models.multimodal.prompt import Prompt
from omni_models.qwen3_omni.config import MAX_FRAMES, SpeechConfig
from omni_models.qwen3_omni.messages import TAIL_ROWS, TalkerInput

DEFAULT_VOICE = "ethan"
PREDICTOR_SAMPLING = (1.0, 50, 0.8)


class SpeakingProcessor(MultimodalProcessor):
    def __init__(self, config: Config, speech: SpeechConfig, deployment: Deployment) -> None:
        super().__init__(config, deployment, speaks=True)
        self._speech = speech
        [newline] = self._template.vocabulary.encode("\n")
        self._role = [speech.im_start_token_id, speech.assistant_token_id, newline]

    def speak(self, request: Request, prompt: Prompt, max_model_len: Mapping[str, int]) -> Spoken:
        _, sampling, vocoding = request.sampling
        refuse_text_options(sampling, vocoding)
        ids = np.array(prompt.ids)
        is_user, opening = self._turns(ids)
        heard = ids[is_user]
        rows, context = len(heard) + TAIL_ROWS, max_model_len["talker"]
        if rows >= context:
            raise InvalidRequestError(
                f"The user's turns take {rows} positions in the talker, which leaves no room for speech in "
                f"its max_model_len of {context}. Shorten them, ask for text alone, or raise the talker's "
                "max_model_len.",
                "prompt",
            )
        spans = [span for span in prompt.spans if is_user[span.start]]
        places = None
        if any(span.kind != "audio" for span in spans):
            padded = np.pad(heard, (0, TAIL_ROWS), constant_values=self._speech.tts_pad_token_id)
            places = positions(self.config, padded, spans, knows_of_sound=False)
        ids[prompt.media_rows] = -1
        input = TalkerInput(
            heard=ids[is_user].tolist(),
            positions=places,
            role=self._role,
            opening=prompt.ids[opening:],
            speaker_id=self._speaker(request.voice),
            residual_filter=residual_filter(sampling, PREDICTOR_SAMPLING),
        )
        frames = min(sampling.max_tokens or MAX_FRAMES, context - rows)
        vocab = self._speech.talker_config.text_config.vocab_size
        return Spoken(
            legs=[
                Leg("talker", input, talker_sampling(sampling, vocab, frames)),
                Leg("code2wav", StreamInput(), output=True),
            ],
            state_rows=np.flatnonzero(is_user & (ids < 0)).tolist(),
        )

    def _turns(self, ids: np.ndarray) -> tuple[np.ndarray, int]:
        """Whether each row is in a turn of the user's, and the row at which the reply begins."""
        starts = np.flatnonzero(ids[:-1] == self._speech.im_start_token_id)
        is_user = np.zeros(len(ids), bool)
        for start, end in zip(starts, [*starts[1:], len(ids)], strict=False):
            is_user[start:end] = ids[start + 1] == self._speech.user_token_id
        replying = len(starts) > 0 and ids[starts[-1] :][: len(self._role)].tolist() == self._role
        return is_user, int(starts[-1]) + len(self._role) if replying else len(ids)

    def _speaker(self, voice: str | None) -> int:
        ids = {name.lower(): id for name, id in sorted(self._speech.talker_config.speaker_id.items())}
        wanted = "default" if voice is None else voice.lower()
        if wanted in ids:
            return ids[wanted]
        if wanted == "default":
            return ids.get(DEFAULT_VOICE, next(iter(ids.values())))
        raise InvalidRequestError(
            f"Unknown voice {voice!r:.60}. Choose one of: default, {', '.join(ids)}.", "voice"
        )

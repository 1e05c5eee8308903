"""Plans the transcription of one clip."""

from collections.abc import Mapping
from functools import cached_property, lru_cache

from msgspec.structs import replace

from omni_core.errors import InvalidRequestError
from omni_core.pipeline import Processor
from omni_core.request import Leg, Plan, Request, Transcription
from omni_core.sampling import SamplingParams
from omni_models.processing.validate import check_unicode
from omni_models.processing.vocabulary import Vocabulary
from omni_models.qwen3_asr.config import Config
from omni_models.qwen3_asr.features import Features
from omni_models.qwen3_asr.languages import NAMES
from omni_models.qwen3_asr.messages import DecoderInput, Prompt

# The published chat template writes just this, whatever the messages.
BEFORE = "<|im_start|>system\n{context}<|im_end|>\n<|im_start|>user\n<|audio_start|>"
AFTER = "<|audio_end|><|im_end|>\n<|im_start|>assistant\n"
LANGUAGE = "language {name}<asr_text>"
TOKENS_PER_SECOND, SPARE_TOKENS = 40, 16
"""More than speech has in any writing system, and room for the language's name."""
CHARACTERS_PER_TOKEN = 16
"""A context with more than this many characters for each free token is refused without being tokenized."""


class TranscriptionProcessor(Processor):
    def __init__(self, config: Config) -> None:
        self._folder = config.tokenizer_folder
        self._features = Features(config.audio)
        self._vocabulary = Vocabulary(config.tokenizer_folder)
        self._encode = lru_cache(64)(self._vocabulary.encode)  # A recording's pieces share their context.

    @cached_property
    def transcript_tokenizer(self) -> object:
        from transformers import Qwen2Tokenizer

        return Qwen2Tokenizer.from_pretrained(self._folder)

    def plan(self, request: Request, max_model_len: Mapping[str, int]) -> Plan:
        if len(request.audio) != 1 or not len(request.audio[0].samples):
            raise InvalidRequestError("This model transcribes audio. Give it one clip.", "audio")
        [clip], [sampling], asked = request.audio, request.sampling, request.transcription or Transcription()
        for name in ("stop", "include_stop_str_in_output", "detokenize", "skip_special_tokens"):
            if (getattr(sampling, name) or None) != (getattr(SamplingParams(), name) or None):
                raise InvalidRequestError(f"A transcript has no use for {name}. Leave it out.", name)
        context, length = asked.context or "", max_model_len["decoder"]
        check_unicode(context, "prompt")
        if len(context) > CHARACTERS_PER_TOKEN * length:
            raise _too_long(length)
        language = LANGUAGE.format(name=NAMES[asked.language]) if asked.language else ""
        before = self._encode(BEFORE.format(context=self._vocabulary.escape(context)))
        prompt = Prompt(before, self._features.rows(clip), self._encode(AFTER + language))
        most = SPARE_TOKENS + round(TOKENS_PER_SECOND * clip.seconds)
        # Half of `most` still holds fast speech, where a small context has no room for more.
        if (needed := len(prompt) + min(sampling.max_tokens or most, most // 2)) > length:
            if context and needed - len(before) < length:
                raise _too_long(length)
            raise InvalidRequestError(
                f"{clip.seconds:.1f} s of audio and its text need {needed} tokens, and the decoder's context "
                f"is {length}. Raise max_model_len.",
                "audio",
            )
        if may_loop := sampling.max_tokens is None or sampling.max_tokens > most:
            sampling = replace(sampling, max_tokens=most, min_tokens=min(sampling.min_tokens, most))
        heard = DecoderInput(prompt, asked.language, asked.stream, may_loop)
        return Plan(
            legs=[Leg("encoder", self._features.spectrogram(clip)), Leg("decoder", heard, sampling, True)],
            prompt_token_ids=prompt.before + prompt.after,
            audio_tokens=prompt.audio_rows,
        )


def _too_long(length: int) -> InvalidRequestError:
    return InvalidRequestError(
        f"prompt leaves no room for the audio and its text in the decoder's context of {length} tokens. "
        "Shorten it, or raise max_model_len.",
        "prompt",
    )

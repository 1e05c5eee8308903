"""Checks a request against the checkpoint, tokenizes it as the reference does, and plans its stages."""

import math
from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from omni_core.deployment import Deployment
from omni_core.errors import InvalidRequestError, UnavailableError
from omni_core.pipeline import Processor
from omni_core.request import Clip, Leg, Plan, Request, Speech
from omni_core.runners.autoregressive.handler import PredictorSampling
from omni_core.runners.vocoder.frames import StreamInput
from omni_core.sampling import SamplingParams
from omni_models.processing.frame_sampling import refuse_text_options, residual_filter, talker_sampling
from omni_models.processing.validate import check_unicode
from omni_models.processing.vocabulary import read_byte_pairs, read_token_id
from omni_models.processing.voices import preset
from omni_models.qwen3_tts import cloning
from omni_models.qwen3_tts.config import TASKS, Config
from omni_models.qwen3_tts.handler import frames_for, prompt_length
from omni_models.qwen3_tts.messages import EncoderInput, TalkerInput, Voice

DEFAULT_VOICE = "vivian"
MAX_CHARACTERS = 4096
QUICK_CHARACTERS, QUICK_FRAMES = 500, 400
KEPT_TRANSCRIPTS = 256
MIN_FRAMES, MAX_FRAMES = 2, 4096


class SpeechTokenizer:
    """A tokenizer without control tokens, so that nothing that a user writes can become one."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = folder = Path(folder)
        self._start, self._end = read_token_id(folder, "<|im_start|>"), read_token_id(folder, "<|im_end|>")
        self._plain = read_byte_pairs(folder)

    def spoken(self, text: str) -> tuple[list[int], list[int]]:
        """The three ids that open the assistant's turn, and the text's own. They are tokenized together,
        because line breaks at the start of the text merge with the one after the role."""
        ids = [self._start, *self._encode(f"assistant\n{text}")]
        return ids[:3], ids[3:]

    def instruction(self, text: str) -> list[int]:
        return [self._start, *self._encode(f"user\n{text}"), self._end, *self._encode("\n")]

    def for_transformers(self) -> object:
        """The same tokenizer, with its control tokens, behind Transformers' interface."""
        from transformers import Qwen2Tokenizer  # Takes seconds, and serving does not need it.

        return Qwen2Tokenizer.from_pretrained(self._folder)

    def _encode(self, text: str) -> list[int]:
        return self._plain.encode(text).ids


class SpeechProcessor(Processor):
    def __init__(self, config: Config, tokenizer_folder: str, deployment: Deployment) -> None:
        self._config = config
        self._talker = config.model.talker_config
        self._task = config.task
        self._tokenizer = SpeechTokenizer(tokenizer_folder)
        self._transcribed = lru_cache(KEPT_TRANSCRIPTS)(self._tokenizer.spoken)
        self._max_instructions = deployment.tts_max_instructions_length

    @cached_property
    def tokenizer(self) -> object:
        return self._tokenizer.for_transformers()

    @property
    def cloner(self) -> cloning.Cloner | None:
        return cloning.Cloner() if self._task == "Base" else None

    def is_quick(self, request: Request) -> bool:
        """Whether the request has little text and no clip, so that an event loop may plan it itself."""
        if (speech := request.speech) is None or speech.ref_audio is not None:
            return False
        if (
            speech.ref_codes is not None
            and np.size(speech.ref_codes) > QUICK_FRAMES * self._talker.num_code_groups
        ):
            return False
        texts = (
            speech.text,
            speech.instructions,
            speech.ref_text,
            speech.language,
            speech.voice,
            speech.task_type,
        )
        return sum(map(len, filter(None, texts))) <= QUICK_CHARACTERS

    def plan(self, request: Request, max_model_len: Mapping[str, int]) -> Plan:
        speech, sampling = _speech(request), request.sampling[0]
        self._check_task(speech)
        adapter_voice = bool(request.lora and request.lora.is_voice)
        speaker = None if adapter_voice else self._speaker(speech.voice)
        source = None if adapter_voice else cloning.source(speech, self._config)
        codes = source.codes if isinstance(source, Voice) else None
        clip = source if isinstance(source, EncoderInput) else None
        samples_per_frame = self._config.codec.decoder_config.samples_per_frame

        transcript: list[int] = []
        reference_frames = math.ceil(len(clip.samples) / samples_per_frame) if clip else 0
        if codes is not None:
            reference_frames = len(codes)
        if codes is not None or (clip and clip.wants_codes):
            transcript = [*self._transcribed(_text(speech.ref_text or "", "ref_text", MAX_CHARACTERS))[1]]
        role, text = self._tokenizer.spoken(_text(speech.text, "input", MAX_CHARACTERS))
        whole_text = speech.non_streaming_mode
        if whole_text is None:
            whole_text = self._task != "Base" or adapter_voice
        talker = TalkerInput(
            text=text,
            role=role,
            instruction=self._instruction(speech.instructions or ""),
            transcript=transcript,
            language_id=self._language(speech.language, speaker),
            speaker_id=self._talker.spk_id[speaker] if speaker else None,
            voice=source if isinstance(source, Voice) else None,
            adapter_voice=adapter_voice,
            streaming_text=not whole_text,
            residual_filter=self._residual_filter(sampling),
        )

        rows, context = prompt_length(talker, reference_frames), max_model_len["talker"]
        if rows >= context:
            raise InvalidRequestError(
                f"The prompt takes {rows} positions, which leaves no room for speech in the talker's "
                f"max_model_len of {context}. Shorten the input, or raise max_model_len.",
                "input",
            )
        most = self._config.generation.max_new_tokens or MAX_FRAMES
        frames = min(_frame_limit(speech, sampling, len(text), most), context - rows)
        legs = [Leg("encoder", clip)] if clip else []
        legs.append(
            Leg("talker", talker, talker_sampling(sampling, self._talker.vocab_size, frames, MIN_FRAMES))
        )
        legs.append(Leg("code2wav", _stream(speech), output=True))
        return Plan(
            legs=legs,
            prompt_token_ids=talker.instruction + transcript + text,
            audio_tokens=reference_frames if transcript else 0,
            max_samples=frames * samples_per_frame,
            ref_audio=Clip(clip.samples, cloning.SAMPLE_RATE) if clip else None,
            draws_voice=speaker is None and source is None and not adapter_voice,
        )

    def plan_answer(self, request: Request, max_model_len: Mapping[str, int]) -> Plan:
        speech, sampling = _speech(request), request.sampling[0]
        if speech.ref_audio is not None:  # Only while a saved voice's encoding may be out of date.
            raise UnavailableError("The voice cannot be encoded while the engine is paused. Send it again.")
        has_voice = speech.speaker_embedding is not None or (request.lora and request.lora.is_voice)
        if self._task == "Base" and not has_voice and speech.voice in (None, "default"):
            raise InvalidRequestError(
                "A Base checkpoint has no voice of its own. Name a saved voice, or save one as 'default'.",
                "voice",
            )
        frames = sampling.max_tokens or min(self._config.generation.max_new_tokens or MAX_FRAMES, MAX_FRAMES)
        request = replace(
            request,
            speech=replace(speech, non_streaming_mode=False),
            sampling=[replace(sampling, max_tokens=frames), *request.sampling[1:]],
        )
        plan = self.plan(request, max_model_len)
        talker: TalkerInput = plan.legs[0].input
        talker.text, talker.limits_frames = [], sampling.max_tokens is None and not sampling.ignore_eos
        return plan

    def _check_task(self, speech: Speech) -> None:
        if speech.task_type is not None and speech.task_type.lower() != self._task.lower():
            raise InvalidRequestError(
                f"task_type is {speech.task_type!r:.60}, but this is a {self._task} checkpoint. "
                f"Leave it out, or load the checkpoint for your task, one of {', '.join(TASKS.values())}.",
                "task_type",
            )
        goes_on = self._task == "VoiceDesign" and speech.ref_codes is not None
        cloning_fields = {
            "ref_audio": speech.ref_audio is not None,
            "ref_codes": speech.ref_codes is not None and not goes_on,
            "ref_text": speech.ref_text and not goes_on,
            "speaker_embedding": speech.speaker_embedding is not None,
            "x_vector_only_mode": speech.x_vector_only_mode,
        }
        for name, given in cloning_fields.items():
            if given and self._task != "Base":
                raise InvalidRequestError(
                    f"{name} is for cloning, which needs a Base checkpoint. This one is {self._task}.",
                    name,
                )

    def _speaker(self, voice: str | None) -> str | None:
        """The name of a preset speaker as the config spells it; None in a checkpoint without any."""
        if self._talker.spk_id:
            return preset(voice, self._talker.spk_id, DEFAULT_VOICE)
        if voice is None or voice.lower() in ("default", DEFAULT_VOICE):
            return None
        field = "ref_audio or speaker_embedding" if self._task == "Base" else "instructions"
        raise InvalidRequestError(
            f"Unknown voice {voice!r:.60}. A {self._task} checkpoint has no preset voices: leave voice out, "
            f"and give {field}.",
            "voice",
        )

    def _language(self, language: str | None, speaker: str | None) -> int | None:
        ids = self._talker.codec_language_id
        # A dialect comes with its speaker, and cannot be asked for.
        known = ["auto", *sorted(name for name in ids if "dialect" not in name)]
        wanted = "auto" if language is None else language.lower()
        if wanted not in known:
            raise InvalidRequestError(
                f"Unknown language {language!r:.60}. Choose one of: {', '.join(known).title()}.", "language"
            )
        dialect = self._talker.spk_is_dialect.get(speaker or "")
        if isinstance(dialect, str) and wanted in ("auto", "chinese"):
            return ids[dialect]
        return ids.get(wanted)

    def _instruction(self, instructions: str) -> list[int]:
        if not instructions.strip():
            if self._task == "VoiceDesign":
                raise InvalidRequestError(
                    "instructions is missing. A VoiceDesign checkpoint needs it to describe the voice.",
                    "instructions",
                )
            return []
        if self._task == "Base" or self._config.model.tts_model_size == "0b6":
            raise InvalidRequestError(
                "Only 1.7B CustomVoice and VoiceDesign checkpoints take instructions. Leave them out.",
                "instructions",
            )
        return self._tokenizer.instruction(_text(instructions, "instructions", self._max_instructions))

    def _residual_filter(self, sampling: SamplingParams) -> PredictorSampling:
        published = self._config.generation
        temperature = published.subtalker_temperature if published.subtalker_dosample else 0.0
        return residual_filter(
            sampling, PredictorSampling(temperature, published.subtalker_top_k, published.subtalker_top_p)
        )


def _speech(request: Request) -> Speech:
    if request.modalities is not None and set(request.modalities) != {"audio"}:
        raise InvalidRequestError("This model makes only audio. Leave modalities out.", "modalities")
    refuse_text_options(talker=request.sampling[0], code2wav=request.sampling[1])
    if request.speech is not None:
        if request.voice is not None:
            raise InvalidRequestError("Name the voice beside the text to read aloud.", "voice")
        return request.speech
    return Speech(text=request.prompt or "", voice=request.voice)


def _text(text: str, field: str, limit: int) -> str:
    if len(text) > limit:
        raise InvalidRequestError(f"{field} has {len(text)} characters, and the limit is {limit}.", field)
    if not text.strip():
        raise InvalidRequestError(f"{field} is empty. Give the text to speak.", field)
    check_unicode(text, field)
    return text


def _frame_limit(speech: Speech, sampling: SamplingParams, text_tokens: int, checkpoint_limit: int) -> int:
    if speech.max_new_tokens is not None:
        if not 1 <= speech.max_new_tokens <= MAX_FRAMES:
            raise InvalidRequestError(
                f"max_new_tokens must be from 1 to {MAX_FRAMES} frames.", "max_new_tokens"
            )
        return speech.max_new_tokens
    by_length = max(sampling.min_tokens, min(frames_for(text_tokens), checkpoint_limit))
    return sampling.max_tokens or min(MAX_FRAMES, by_length)


def _stream(speech: Speech) -> StreamInput:
    first = speech.initial_codec_chunk_frames
    if first is not None and not 0 <= first <= MAX_FRAMES:
        raise InvalidRequestError(
            f"initial_codec_chunk_frames must be from 0 to {MAX_FRAMES}.", "initial_codec_chunk_frames"
        )
    return StreamInput(first)

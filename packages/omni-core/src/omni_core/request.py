"""What a frontend asks for (`Request`), and the work a family's processor makes of it (`Plan`)."""

from typing import Any, Literal

import msgspec
import numpy as np

from omni_core.errors import InvalidRequestError
from omni_core.sampling import SamplingParams

__all__ = [
    "Clip",
    "Diffusion",
    "Leg",
    "Lora",
    "Message",
    "Modality",
    "Part",
    "Plan",
    "Request",
    "RgbImage",
    "Speech",
    "Tool",
    "ToolCall",
    "Transcription",
    "Video",
    "refuse_changes",
]

Modality = Literal["text", "audio", "image", "video"]


class Clip(msgspec.Struct):
    """Decoded audio: mono float32 `[samples]`, all finite."""

    samples: np.ndarray
    rate: int
    digest: bytes | None = None
    """A hash of `samples`, from a caller that sends the clip again and again. It spares hashing them."""

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate


class RgbImage(msgspec.Struct):
    """RGB uint8 `[height, width, 3]`."""

    pixels: np.ndarray
    full_size: tuple[int, int] | None = None
    """The original height and width, if the image was scaled down while it was decoded."""
    digest: bytes | None = None
    """A hash of all that `pixels` were made from. It spares hashing them."""


class Video(msgspec.Struct):
    frames: np.ndarray
    """RGB uint8 `[frames, height, width, 3]`."""
    fps: float = 2.0
    """The rate of `frames`, not of the file they were sampled from."""
    sound: Clip | None = None
    full_size: tuple[int, int] | None = None
    """A frame's original height and width, if it was scaled down while it was decoded."""
    digest: bytes | None = None
    """A hash of all that `frames` were made from. It spares hashing them."""


class Part(msgspec.Struct):
    """One part of a message. The n-th part of a media type is the request's n-th item of that type."""

    type: Literal["text", "audio", "image", "video"]
    text: str = ""


class Tool(msgspec.Struct):
    """A function that the model may call."""

    name: str
    definition: dict[str, Any]
    """The caller's JSON, key for key. Only the chat template reads it."""
    forced: bool = False
    """Whether the reply must begin with a call to this tool, or to another forced one."""


class ToolCall(msgspec.Struct):
    name: str
    arguments: str
    """JSON text."""


class Message(msgspec.Struct):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | list[Part]
    tool_calls: list[ToolCall] = []
    reasoning: str = ""
    """An assistant's reasoning. The chat template decides whether the model sees it again."""
    call_ids: list[str] = []
    """The caller's id for each of `tool_calls`, or that of the call which a tool's message answers."""


class Speech(msgspec.Struct, kw_only=True):
    """Text to be read aloud, and how. None leaves a choice to the model."""

    text: str
    task_type: str | None = None
    voice: str | None = None
    language: str | None = None
    instructions: str | None = None
    ref_audio: Clip | None = None
    ref_codes: np.ndarray | None = None
    """`[frames, codebooks]`: speech that says `ref_text`, already encoded, in place of `ref_audio`."""
    ref_text: str | None = None
    x_vector_only_mode: bool | None = None
    speaker_embedding: list[float] | np.ndarray | None = None
    max_new_tokens: int | None = None
    non_streaming_mode: bool | None = None
    initial_codec_chunk_frames: int | None = None
    times: Literal["word", "sentence"] | None = None
    """What the frontend is to time. No processor sees it."""


class Transcription(msgspec.Struct, kw_only=True):
    """How to write down the request's one clip: a piece of speech, which the frontend has cut from a
    recording and checked against `Pipeline.recognition`.

    The recogniser takes `temperature`, `seed`, `max_tokens` and `logprobs` from the request's first sampling
    settings. It outputs `Text`, then a `Transcript`.
    """

    language: str | None = None
    """An ISO 639 code, such as "en". None has it detected."""
    context: str | None = None
    """Words that help to spell what is said."""
    translate: bool = False
    """Whether to write in English, whatever is spoken."""
    segment_times: bool = False
    word_times: bool = False
    stream: bool = False
    """Whether the caller wants the text as it is decoded. Otherwise one `Text` at the end is cheaper."""


class Diffusion(msgspec.Struct, kw_only=True):
    """Images or a video to make, under the names of diffusers. None leaves a choice to the model.

    What is to be edited or animated is in `Request.images` and `Request.videos`.
    """

    prompt: str
    negative_prompt: str | None = None
    mask_image: RgbImage | None = None
    """White where the first image is to be repainted."""
    height: int | None = None
    width: int | None = None
    num_frames: int | None = None
    seconds: float | None = None
    """A video's length, in place of `num_frames`."""
    fps: float | None = None
    num_outputs_per_prompt: int | None = None
    seed: int | None = None
    """All outputs are drawn from one `torch.Generator` with this seed."""
    generator_device: str | None = None
    """That generator's device: "cpu", or by default the stage's."""
    generator_state: np.ndarray | None = None
    """The `get_state()` of a caller's generator on `generator_device`, in place of `seed`."""
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    guidance_scale_2: float | None = None
    true_cfg_scale: float | None = None
    strength: float | None = None
    sigmas: list[float] | None = None
    max_sequence_length: int | None = None
    latents: np.ndarray | None = None
    """The noise to start from, as float32 in the pipeline's shape."""
    output_type: Literal["pixels", "latent"] = "pixels"
    return_trajectory_latents: bool = False
    extra_args: dict[str, Any] = {}
    """`flow_shift`, and other parameters of the pipeline's call that are numbers, flags or short texts."""


class Lora(msgspec.Struct, frozen=True):
    """A loaded adapter, by its name."""

    name: str
    scale: float | None = None
    """A factor on the adapter's own scaling. None is the one that it was loaded with."""
    is_voice: bool = False
    """Whether the request speaks in the adapter's own voice. The orchestrator sets it for the processor."""


class Request(msgspec.Struct, kw_only=True):
    """One request, free of any dialect. Every field that a model cannot honour is refused: see
    `Pipeline.accepts` and `refuse_changes`.

    With `speech`, that text is read aloud, and with `diffusion`, images or a video are made. Otherwise the
    model answers `messages`, `prompt` or `prompt_token_ids` (the last two with the chat template applied),
    and the media.
    """

    sampling: list[SamplingParams]
    """The settings of each numbered stage, already `checked()`."""
    speech: Speech | None = None
    diffusion: Diffusion | None = None
    prompt: str | None = None
    prompt_token_ids: list[int] | None = None
    messages: list[Message] | None = None
    audio: list[Clip] = []
    images: list[RgbImage] = []
    videos: list[Video] = []
    mm_processor_kwargs: dict[str, Any] = {}
    tools: list[Tool] = []
    parallel_tool_calls: bool = True
    """Whether the reply may hold more than one call."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    voice: str | None = None
    """The voice that speaks the answer."""
    language: str | None = None
    voice_instructions: str | None = None
    """The language that the answer is spoken in, and how. See `Speech`."""
    saved_voice: Speech | None = None
    """In place of `voice`: a saved voice, as the frontend has looked it up. It has no text."""
    transcription: Transcription | None = None
    """Set when the answer is to be the words in `audio`. A pipeline without `recognition` need not read
    it, since it is also asked in `messages`."""
    modalities: list[Modality] | None = None
    """The outputs wanted. None asks for all that the pipeline makes."""
    lora: Lora | None = None
    cache_salt: str = ""
    """Requests share the prefix cache only with those of the same salt. The orchestrator honours both."""


class Leg(msgspec.Struct):
    """One stage's part in a request."""

    stage: str
    input: Any
    """An instance of that stage's `StageSpec.input`."""
    sampling: SamplingParams | None = None
    output: bool = False
    """Whether the caller gets this stage's output."""


class Plan(msgspec.Struct, kw_only=True):
    """The stages a request walks, in order. Each leg streams into the next."""

    legs: list[Leg]
    prompt_token_ids: list[int] = []
    reply_prefix: str = ""
    """Reasoning or a tool call that the prompt has begun, from its tag on. The reply's text continues it."""
    context_share: float | None = None
    """An estimate of how full the prompt makes the context, for a model whose tokenizer is elsewhere."""
    audio_tokens: int = 0
    """Input tokens that stand for audio."""
    max_samples: int | None = None
    """The samples at the frame limit: audio of exactly this length was cut off."""
    ref_audio: Clip | None = None
    """The reference clip at the model's rate, so that later segments need not resample it."""
    draws_voice: bool = False
    """Whether the model invents the voice. Later segments must then continue it through `ref_codes`."""
    lora: Lora | None = None
    cache_salt: bytes = b""
    """A hash of the request's. The orchestrator sets both."""


def refuse_changes(given: msgspec.Struct, plain: msgspec.Struct, *honoured: str) -> None:
    """Refuse each field of `given` that differs from `plain`, but for those that the model honours.

    A processor that lists what it reads also refuses the fields that are added after it was written.
    """
    for name, usual in msgspec.structs.asdict(plain).items():
        value = getattr(given, name)
        # An array has no single answer to `!=`.
        if name not in honoured and (value is not None if usual is None else value != usual):
            raise InvalidRequestError(f"This model has no use for {name}. Leave it out.", name)

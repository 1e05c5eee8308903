"""What runs: a family's chain of stages, and the processor that plans requests for it.

This interface is provisional. docs/guide/new-family.md goes through an example.
"""

import math
import pkgutil
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from omni_core.deployment import Deployment
from omni_core.errors import ConfigError, InvalidRequestError
from omni_core.request import Clip, Modality, Plan, Request, Speech, refuse_changes
from omni_core.sampling import SamplingParams

if TYPE_CHECKING:
    from omni_core.stage import Stage, StageContext

__all__ = [
    "AlignPlanner",
    "Aligner",
    "Cloner",
    "Family",
    "Files",
    "Imaging",
    "Pipeline",
    "Processor",
    "Reading",
    "Recognition",
    "StageSpec",
    "deferred",
]

Files = dict[str, str]
"""Local paths of a model's parts, under names the family chooses."""
_PARAMS = {"speech": "model", "images": "image", "videos": "video"}
"""The parameter that an error names, where callers do not know a field of `Request` by its own name."""
_ALWAYS = ("sampling", "modalities", "lora", "cache_salt")
"""The fields of `Request` that every pipeline accepts."""
ONLY_TRANSCRIBES = (
    "This model only transcribes. Send it audio at /v1/audio/transcriptions, or with transcribe()."
)
ONLY_DRAWS = (
    "This model only makes images or video. Send it a prompt at /v1/images/generations or /v1/videos, or "
    "with generate()."
)


def deferred(name: str, *first: object) -> Callable[..., Any]:
    """A `functools.partial` of the "module:function" `name`, which is imported only when it is called.

    For `StageSpec.build` and `Pipeline.processor`: the frontend needs no PyTorch, and a worker no tokenizer.
    """
    return lambda *rest: pkgutil.resolve_name(name)(*first, *rest)


class Cloner(Protocol):
    def plan(self, clip: Clip | None) -> Plan:
        """A plan whose output is the clip's `VoiceEncoding`. With no clip, that has only the fingerprint."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How a model reads a text aloud, for the times of its words."""

    by_sentence: bool = False
    """Whether a sentence sounds the same without its neighbours."""
    spoken_form: Callable[[str], str] = str
    """The words that it says for a sentence of plain text."""
    language: str | None = None
    """The ISO 639 code of its language, if it has only one."""


class Processor(Protocol):
    """Turns requests into plans, on any frontend thread, with no device. A subclass needs only `plan`."""

    def plan(self, request: Request, max_model_len: Mapping[str, int]) -> Plan:
        """Check the request against the model and each stage's context (by stage name), and
        tokenize it. Raises `InvalidRequestError` before any stage does work."""

    def plan_answer(self, request: Request, max_model_len: Mapping[str, int]) -> Plan:
        """With `StageSpec.build_for_answers`: as `plan` for `request.speech`, whose text only stands in for
        an answer that is yet to be written. The first leg is that stage's."""
        raise NotImplementedError

    def tokenize(self, request: Request, max_model_len: Mapping[str, int], limit: int) -> list[int]:
        """The prompt's ids as `plan` gives them, for `/tokenize`: past the context too, up to `limit`."""
        return self.plan(request, dict.fromkeys(max_model_len, limit)).prompt_token_ids

    @property
    def tokenizer(self) -> object:
        """A Transformers tokenizer for `get_tokenizer()` and `/tokenize`, if the model reads text."""
        return None

    @property
    def transcript_tokenizer(self) -> object:
        """The tokenizer that spells a transcript's ids. It is read only when their logprobs are wanted."""
        return self.tokenizer

    @property
    def calls_tools(self) -> bool:
        """Whether it honours `Request.tools`. `omni_models.processing.reply` has the calls' format."""
        return False

    @property
    def cloner(self) -> Cloner | None:
        """The `Cloner`, if the model can speak in a voice from a clip. Frontends then offer saved voices."""
        return None

    def reading(self, speech: Speech) -> Reading:
        """How the voice of `speech` reads. It may raise what `plan` would."""
        return Reading()

    @property
    def prefills(self) -> bool:
        """Whether its stages honour `Job.prefill_only`, as the runners in `omni_core.runners` do. A live call
        then has its prompt prefilled while the caller speaks."""
        return False

    @property
    def audio_window(self) -> float:
        """The seconds of a clip that are encoded together, so that later audio changes none of their rows."""
        return math.inf

    def is_quick(self, request: Request) -> bool:
        """Whether `plan` is faster than a trip to a thread and back, so that an event loop may call it."""
        return False


class _NoProcessor(Processor):
    def plan(self, request: Request, max_model_len: Mapping[str, int]) -> Plan:
        raise InvalidRequestError("This pipeline has no processor. Give it one, or submit a Plan directly.")


@dataclass(frozen=True, kw_only=True)
class StageSpec:
    name: str
    build: Callable[["StageContext"], "Stage"]
    """The stage's factory, called in the worker."""
    build_for_answers: Callable[["StageContext"], "Stage"] | None = None
    """For stage 0 of a speech model that can begin before its text is whole: its factory behind a thinker,
    which sends it `omni_models.text.messages.TextChunk`s. Any other is given an answer clause by clause."""
    input: type
    """The type of `Leg.input` for this stage: one that msgspec encodes, with NumPy arrays anywhere in it."""
    sends: type | None = None
    """The type of what the stage gives `Job.send` for the next stage, under the same rules."""
    output: Modality | None = None
    """What the stage can give the caller."""
    sampling: SamplingParams = field(default_factory=SamplingParams)
    """The defaults of a request."""
    numbered: bool = True
    """Whether users see it as stage 0, 1, ... and give it `SamplingParams`. Input encoders are not."""
    cpu_only: bool = False
    answers_only: bool = False
    """Whether text that is read aloud, and audio that is only transcribed, skip this first numbered stage."""
    options: Collection[str] = ()
    """The settings that it honours, of those that only some stages do: "model", `ENGINE_KEYS` or just
    `PRECISION_KEYS`, `IMAGE_KEYS`, "silence_ban_frames", "code_predictor" for the sampling of later
    codebooks, and "default_sampling_params" in a stage without a number."""
    stream_priority: int = 0
    """The priority of its CUDA stream, from 0 to -2. The kernels of a lower number start first."""
    usual_tokens: int | None = None
    """The length of most requests, if that is far below the context. Its KV cache then holds a batch of
    those, and leaves more to the other stages of its device."""


@dataclass(frozen=True, kw_only=True)
class Recognition:
    """What a pipeline's recogniser can do. The frontend refuses a `Transcription` that asks for more."""

    max_seconds: float = 30.0
    """The longest piece that it is given. Pieces are mono at 16 kHz, and hold speech."""
    languages: Collection[str] = ()
    """The ISO 639 codes that it can be told. With none, its processor checks the language."""
    takes_context: bool = False
    translates: bool = False
    segment_times: bool = False
    """Without them, a piece ends at each pause when segments are wanted, and is a segment."""
    word_times: bool = False
    logprobs: bool = False
    """Whether its `Text` has ids and their logprobs, when the sampling settings ask for those."""


@dataclass(frozen=True, kw_only=True)
class Imaging:
    """What a pipeline that makes images or video takes. Its processor refuses a `Diffusion` that asks for
    more, or that is past a limit. The last stage's `output` says which of the two it makes."""

    parameters: Collection[str]
    """The fields of `Diffusion` that it honours, and the keys of `extra_args`."""
    defaults: Mapping[str, Any]
    """Values for those that a request leaves out, as far as they are known without the weights."""
    min_images: int = 0
    max_images: int = 0
    """The number of `Request.images` that it takes, to edit or to animate."""
    takes_video: bool = False
    max_area: int
    """The most pixels in an image or a frame."""
    max_frames: int
    max_steps: int = 200
    max_outputs: int = 10
    max_pixels: int = 1 << 28
    """The most pixels in all of a request's images and frames together."""


class AlignPlanner(Protocol):
    def plan(
        self, clip: Clip, words: list[str], language: str | None, max_model_len: Mapping[str, int]
    ) -> Plan:
        """A plan whose output is a `Transcript` with a `Word` for each of `words`, which keep their
        punctuation. The clip is at 16 kHz, and `language` an ISO 639 code."""


@dataclass(frozen=True, kw_only=True)
class Aligner:
    """Stages that time the words of a known text. They run plans of their own, beside any pipeline.

    A family that can align has two more methods: `fetch_aligner(model, weights)` gives a folder, and
    `aligner(folder)` gives this.
    """

    stages: tuple[StageSpec, ...]
    """None is numbered. The last is named `ALIGNER`, and has the output "text"."""
    planner: Callable[[], AlignPlanner]
    max_seconds: float
    """The longest clip that it is given."""
    languages: Collection[str] = ()
    """The ISO 639 codes that it can be told. With none, its planner checks the language."""


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    stages: tuple[StageSpec, ...]
    """The stages, in the order in which a request passes them. It may skip some."""
    processor: Callable[[], Processor] = _NoProcessor
    """The processor's factory, called once in each frontend. `Orchestrator.submit` alone needs none."""
    sample_rate: int = 24000
    """The sample rate of the output audio."""
    voices: tuple[str, ...] = ()
    """The names of the preset speakers."""
    voice_languages: Mapping[str, Collection[str]] = field(default_factory=dict)
    """If each preset speaks one language: the names of that, by preset. The first preset is the default."""
    task_type: str | None = None
    """The one `Speech.task_type` that it serves, in a family with a checkpoint for each."""
    system_prompt: str = ""
    """What the model must be told in order to speak well. The frontends put it before messages that are to
    be answered aloud and have no system message."""
    recognition: Recognition | None = None
    """Set if it has a recogniser: its stage 0, or input stages before a thinker that `answers_only`. Without
    one, a thinker that takes audio is asked in `messages` to transcribe."""
    imaging: Imaging | None = None
    """Set if it makes images or video. Every request then has `diffusion`."""
    aligner: Aligner | None = None
    """That of `Deployment.forced_aligner`. No family sets it. Its stages are the last of `stages`."""
    accepts: Collection[str] | None = None
    """The fields of `Request` that the processor reads, beside `sampling` and `modalities`. A request that
    sets another is refused before it is planned. None leaves that to the processor."""
    refusals: Mapping[str, str] = field(default_factory=dict)
    """Error messages by field of `Request`, where there is better advice than to leave the field out."""

    def __post_init__(self) -> None:
        names = [stage.name for stage in self.stages]
        if len(set(names)) < len(names) or any(name.isdigit() for name in names):
            raise ConfigError(f"Give each stage a name of its own, and no number; got {names}.")
        if not self.numbered:
            raise ConfigError("A pipeline needs a numbered stage. Add one, or leave `numbered` true.")

    def check(self, request: Request) -> None:
        """Raise `InvalidRequestError` if the request sets a field that the pipeline does not accept."""
        if request.diffusion and not self.imaging:
            raise InvalidRequestError(
                "This model makes no images or video. Serve a diffusers pipeline.", "model"
            )
        if self.imaging and not request.diffusion:
            raise InvalidRequestError(ONLY_DRAWS, "model")
        if self.only_transcribes and (request.speech or not request.audio):
            raise InvalidRequestError(ONLY_TRANSCRIBES, "model")
        for name, message in self.refusals.items():
            if getattr(request, name) not in (None, [], {}):
                raise InvalidRequestError(message, _PARAMS.get(name, name))
        if request.speech and request.speech.times == "word" and not self.aligner:
            raise InvalidRequestError(
                "Word times need a forced aligner. Start with --forced-aligner MODEL (in Python, "
                "forced_aligner), or leave word_timestamps out.",
                "word_timestamps",
            )
        if self.accepts is not None:
            refuse_changes(request, Request(sampling=[]), *_ALWAYS, *self.accepts)

    @property
    def numbered(self) -> list[StageSpec]:
        return [stage for stage in self.stages if stage.numbered]

    @property
    def has_recogniser(self) -> bool:
        """Whether stages of its own turn speech into text. A thinker reads that in place of the audio."""
        return self.recognition is not None

    @property
    def only_transcribes(self) -> bool:
        """Whether it is a recogniser served alone."""
        return self.has_recogniser and not self.numbered[0].answers_only

    @property
    def reader(self) -> int:
        """The number of the first stage that a text to read aloud passes."""
        return int(self.numbered[0].answers_only)

    @property
    def edges(self) -> list[tuple[str, str]]:
        """Pairs of names of a stage and the next, which it may stream into. None leads to the aligner."""
        first = self.aligner.stages[0] if self.aligner else None
        pairs = [(one, other) for one, other in pairwise(self.stages) if other is not first]
        # An input stage takes no chunks from a numbered one, which streams past it.
        following = {one.name: other.name for one, other in pairwise(self.numbered)}
        return [(one.name, following.get(one.name, other.name)) for one, other in pairs]

    def number(self, name: str) -> int | None:
        names = [stage.name for stage in self.numbered]
        return names.index(name) if name in names else None

    def members(self, number: int) -> list[str]:
        """A numbered stage, with the encoders that stand before it. The last also has the aligner's."""
        ends = [-1, *(at for at, stage in enumerate(self.stages) if stage.numbered)]
        ends[-1] = len(self.stages) - 1
        return [stage.name for stage in self.stages[ends[number] + 1 : ends[number + 1] + 1]]


class Family(Protocol):
    """What an `omni.pipelines` entry point names. The entry point's own name is the `model_type`
    of the checkpoints it serves, or a model name of its own."""

    def fetch(self, model: str, deployment: Deployment) -> Files:
        """Find or download the files, in the frontend and on each Ray node. By default there are none."""
        return {}

    def fetch_configs(self, model: str, deployment: Deployment) -> Files:
        """`fetch` without the weights, for `omni plan`. Every stage has `load_format="dummy"` here, so only a
        family that cannot draw random weights needs to override this."""
        return self.fetch(model, deployment)

    def pipeline(self, files: Files, deployment: Deployment) -> Pipeline:
        """Describe the stages without loading weights. Runs in the frontend and in every worker."""


_importing: set[str] = set()


def names_family(model: str) -> bool:
    """Whether `model` is the `module:attribute` of a family that has no entry point, as in a script."""
    if not re.fullmatch(r"[\w.]+:\w+", model) or Path(model).is_dir():
        return False
    if model.startswith("__main__:"):
        raise ConfigError("Workers import a family by name. Put the script's name in place of __main__.")
    if model in _importing:  # Otherwise each worker would start an engine too, without end.
        raise ConfigError(f"Importing {model} starts an engine. Do that under `if __name__ == '__main__':`.")
    _importing.add(model)
    try:
        found = pkgutil.resolve_name(model)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"{model!r} is no folder, and no family's module:attribute ({error}). Check the name."
        ) from error
    finally:
        _importing.remove(model)
    if isinstance(found, type) or not hasattr(found, "fetch") or not hasattr(found, "pipeline"):
        raise ConfigError(f"{model!r} is no family. Name an instance of a subclass of Family.")
    return True

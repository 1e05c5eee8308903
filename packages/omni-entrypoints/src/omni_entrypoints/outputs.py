"""The outputs of `generate`, in vLLM-Omni's format."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from omni_core import InvalidRequestError, SamplingParams
from omni_core.outputs import Audio, Finished, Text
from omni_entrypoints.engine.call import OutputEvent, Sample, join
from omni_entrypoints.engine.logprobs import Logprob, Spell, for_python
from omni_entrypoints.engine.speech_times import SpeechTimes

__all__ = ["CompletionOutput", "OmniRequestOutput"]

OUTPUT_KINDS = ("CUMULATIVE", "DELTA", "FINAL_ONLY")


class SampleRate(int):
    """An int that also has `item()`, because scripts read `sr` as a number or as a tensor."""

    def item(self) -> int:
        return int(self)


@dataclass
class CompletionOutput:
    index: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] | None = None
    """The logprobs of the sampled token and the top ones at each step, by id, if they were asked for."""
    finish_reason: str | None = None
    """"stop", "length" (cut off), "abort" or "error"; None while more is to come."""
    stop_reason: int | str | None = None
    multimodal_output: dict[str, Any] = field(default_factory=dict)
    cumulative_logprob: float | None = None
    """The summed logprob of all that was sampled so far: for audio, every codebook and the end token."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(kw_only=True)
class OmniRequestOutput:
    """One stage's text, audio, images or video for one request, or a chunk of it."""

    request_id: str
    stage_id: int
    final_output_type: str
    outputs: list[CompletionOutput]
    """One completion for each of the `n` samples, in the order of `index`."""
    finished: bool = False
    prompt: str | None = None
    prompt_token_ids: list[int] = field(default_factory=list)
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    """With text, if they were asked for: at each of the prompt's tokens but the first, by id."""
    metrics: dict[str, Any] = field(default_factory=dict)
    stage_durations: dict[str, float] = field(default_factory=dict)
    """Each stage's time in seconds, by stage name."""
    weight_version: int | str | None = None
    """The version of the weights that made the newest chunk. None if the request never started."""
    first_weight_version: int | str | None = None
    """The version of the weights that the request started with."""
    images: list[Any] = field(default_factory=list)
    """PIL images, or what `output_type` asks for. A video's frames; of several videos, a list for each."""
    latents: Any = None
    """With `output_type="latent"`, a tensor in place of `images`."""
    trajectory_latents: Any = None
    """With `return_trajectory_latents`, a tensor `[steps, ...]` of the latents after each step."""
    trajectory_timesteps: Any = None
    error: str | None = None
    error_status_code: int | None = None
    error_type: str | None = None
    _request_outputs: Callable[[], list[CompletionOutput]] | None = field(
        default=None, repr=False, compare=False
    )
    """Makes the completions of `request_output`, where they differ from `outputs`."""

    @property
    def multimodal_output(self) -> dict[str, Any]:
        """For audio: `audio` (float32 `[samples]`), `sr`, and `codes` (`[frames, codebooks]` or None).
        If the talker was asked for logprobs, also `logprobs`, `stop_token_id` and `stop_logprob`. The last
        has `word_timestamps`, if those were asked for. For images: `seed`, and a video's `fps`."""
        return self.outputs[0].multimodal_output

    @property
    def num_images(self) -> int:
        return len(self.images)

    @property
    def is_pipeline_output(self) -> bool:
        """In vLLM-Omni's scripts, whether `images` must be read from `request_output`."""
        return False

    @property
    def request_output(self) -> "RequestOutputs":
        """This output as scripts for vLLM-Omni 0.14 to 0.20 read it. See `Collector.for_request_output`."""
        if self._request_outputs is None:
            return RequestOutputs(self)
        return RequestOutputs(replace(self, outputs=self._request_outputs(), _request_outputs=None))

    def to_dict(self) -> dict[str, Any]:
        completions = [dict(vars(completion)) for completion in self.outputs]
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return public | {"outputs": completions, "multimodal_output": self.multimodal_output}


class RequestOutputs(list[OmniRequestOutput], OmniRequestOutput):
    """An output that is also a list of that one output: scripts read `request_output` both ways."""

    def __init__(self, output: OmniRequestOutput) -> None:
        super().__init__([output])
        vars(self).update(vars(output))


def output_kind(sampling: SamplingParams) -> str:
    """The name of `output_kind`, which may be a string or a member of vLLM's enum."""
    given = sampling.output_kind
    kind = "" if given is None else getattr(given, "name", given)
    if not isinstance(kind, str) or (kind := kind.upper() or "CUMULATIVE") not in OUTPUT_KINDS:
        raise InvalidRequestError(f"output_kind must be one of {', '.join(OUTPUT_KINDS)}.", "output_kind")
    return kind


def _without_text(outputs: list[CompletionOutput]) -> list[CompletionOutput]:
    return [replace(one, text="", token_ids=[], logprobs=one.logprobs and []) for one in outputs]


def _with_all_audio(
    outputs: list[CompletionOutput], histories: list[list[dict[str, Any]]], count: int
) -> list[CompletionOutput]:
    """The completions with the chunks of their first `count` outputs, as lists of tensors."""
    completions = []
    for completion, history in zip(outputs, histories, strict=True):
        chunks = {
            key: [piece[key] for piece in history[:count] if piece[key] is not None]
            for key in ("audio", "codes", "logprobs")
            if completion.multimodal_output.get(key) is not None
        }
        token_ids = [id for codes in chunks.get("codes", ()) for id in codes[:, 0].tolist()]
        so_far = completion.multimodal_output | chunks
        completions.append(replace(completion, token_ids=token_ids, multimodal_output=so_far))
    return completions


class _Sample:
    """What one sample has made in one stage."""

    def __init__(self) -> None:
        self.text = ""
        self.token_ids: list[int] = []
        self.logprobs: list[dict[int, Logprob]] = []
        self.audio: list[Audio] = []
        self.delivered: list[dict[str, Any]] = []
        """The `multimodal_output` of each output so far, if the audio is cumulative."""
        self.total = 0.0
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.stop_token: tuple[int, float] | None = None
        self.times: SpeechTimes | None = None


class Collector:
    """Turns one stage's chunks, of all samples, into completions."""

    def __init__(
        self,
        stage_id: int,
        modality: str,
        kind: str,
        rate: int,
        spell: Spell | None,
        n: int,
        text_at_end: bool,
    ) -> None:
        self.stage_id = stage_id
        self.modality = modality
        self.talker: str | None = None
        """The stage whose logprobs go with the audio."""
        self.due = False
        """Whether there is something to `take`."""
        self.weight_version: int | str | None = None
        self.prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._kind = kind
        self._text_at_end = text_at_end
        self._rate = SampleRate(rate)
        self._spell = spell
        self._samples = [_Sample() for _ in range(n)]
        self._running = n

    @property
    def finished(self) -> bool:
        return not self._running

    def add(self, events: OutputEvent, source: Sample) -> None:
        sample, chunk = self._samples[events.sample], events.chunk
        if not isinstance(chunk, Finished):
            self.weight_version = events.weight_version
        if isinstance(chunk, Finished):
            sample.finish_reason, sample.stop_reason = chunk.reason, chunk.stop_reason
            self._running -= 1
            if self.modality == "audio" and self.talker and (stop := source.finished[self.talker].stop_token):
                sample.stop_token = stop
                sample.total += stop[1]
        elif isinstance(chunk, Text):
            sample.text += chunk.text
            sample.token_ids += chunk.token_ids
            if self._spell:
                sample.logprobs += for_python(chunk, self._spell)
                sample.total += sum(step.chosen for step in chunk.logprobs)
        elif isinstance(chunk, Audio):
            sample.audio.append(chunk)
            sample.total += 0 if chunk.logprobs is None else float(chunk.logprobs.sum(dtype=float))
        self.due = self.finished or self._kind != "FINAL_ONLY"

    def add_times(self, sample: int, times: SpeechTimes) -> None:
        self._samples[sample].times = times

    def abort(self) -> None:
        self._running = 0
        for sample in self._samples:
            sample.finish_reason = sample.finish_reason or "abort"

    def take(self) -> list[CompletionOutput]:
        self.due = False
        return [self._complete(*numbered) for numbered in enumerate(self._samples)]

    def for_request_output(
        self, outputs: list[CompletionOutput]
    ) -> Callable[[], list[CompletionOutput]] | None:
        """A function for the completions of `request_output`, or None if they are the `outputs` just taken.

        Some scripts join the outputs of a stream and others keep only the last, and both must get everything
        once. So audio is the list of all chunks so far, which both kinds take as cumulative. With
        `text_at_end`, text is empty until the last output.
        """
        if self._kind != "CUMULATIVE":
            return None
        if self.modality == "text":
            return partial(_without_text, outputs) if self._text_at_end and not self.finished else None
        for sample, completion in zip(self._samples, outputs, strict=True):
            sample.delivered.append(dict(completion.multimodal_output))
        # Made only when read: a copy of the list for every chunk would cost a long text quadratic time.
        histories = [sample.delivered for sample in self._samples]
        return partial(_with_all_audio, outputs, histories, len(histories[0]))

    def _complete(self, index: int, sample: _Sample) -> CompletionOutput:
        completion = CompletionOutput(
            index, sample.text, list(sample.token_ids), None, sample.finish_reason, sample.stop_reason
        )
        if self._spell:
            completion.logprobs, completion.cumulative_logprob = list(sample.logprobs), sample.total
        if self._kind == "DELTA":
            sample.text, sample.token_ids, sample.logprobs = "", [], []
        if self.modality == "audio":
            self._add_audio(completion, sample)
        return completion

    def _add_audio(self, completion: CompletionOutput, sample: _Sample) -> None:
        import torch

        new = join(sample.audio)
        # An empty chunk stays behind, so that an output without audio has codes of the right width.
        codes, logprobs = (None if array is None else array[:0].copy() for array in (new.codes, new.logprobs))
        sample.audio = [Audio(new.samples[:0].copy(), codes, logprobs)]
        completion.token_ids = [] if new.codes is None else new.codes[:, 0].tolist()
        completion.multimodal_output = {
            "audio": torch.from_numpy(new.samples),
            "sr": self._rate,
            "codes": None if new.codes is None else torch.from_numpy(new.codes).long(),
        }
        if sample.times is not None:
            completion.multimodal_output["word_timestamps"] = sample.times.word_timestamps()
        if self.talker:
            stop_id, stop_logprob = sample.stop_token or (None, None)
            completion.cumulative_logprob = sample.total
            completion.multimodal_output |= {
                "logprobs": None if new.logprobs is None else torch.from_numpy(new.logprobs),
                "stop_token_id": stop_id,
                "stop_logprob": stop_logprob,
            }

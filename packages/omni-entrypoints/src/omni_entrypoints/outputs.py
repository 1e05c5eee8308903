"""What `generate` gives back, in vLLM-Omni's shape."""

from dataclasses import dataclass, field
from typing import Any

from omni_core import InvalidRequestError, SamplingParams
from omni_core.outputs import Audio, Finished, Output, Text
from omni_entrypoints.call import join
from omni_entrypoints.logprobs import Logprob, Spell, for_python

__all__ = ["CompletionOutput", "OmniRequestOutput"]

OUTPUT_KINDS = ("CUMULATIVE", "DELTA", "FINAL_ONLY")


class SampleRate(int):
    """Scripts read `sr` as a number or as a tensor."""

    def item(self) -> int:
        return int(self)


class RequestOutputs(list["OmniRequestOutput"]):
    """Scripts read `request_output` as a list of one output or as that output."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self[0], name)


@dataclass
class CompletionOutput:
    index: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] | None = None
    """If asked for: at each step, the sampled token and the likeliest ones, by id."""
    finish_reason: str | None = None
    """"stop", "length" (cut off), "abort" or "error"; None while more is to come."""
    stop_reason: int | str | None = None
    multimodal_output: dict[str, Any] = field(default_factory=dict)
    cumulative_logprob: float | None = None


@dataclass(kw_only=True)
class OmniRequestOutput:
    """One stage's text or audio for one request, or a piece of it."""

    request_id: str
    stage_id: int
    final_output_type: str
    outputs: list[CompletionOutput]
    finished: bool = False
    prompt: str | None = None
    prompt_token_ids: list[int] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    stage_durations: dict[str, float] = field(default_factory=dict)
    """Seconds, by stage name."""
    error: str | None = None
    error_status_code: int | None = None
    error_type: str | None = None

    @property
    def multimodal_output(self) -> dict[str, Any]:
        """For audio: `audio` (float32 `[samples]`), `sr`, and `codes` (`[frames, codebooks]` or None)."""
        return self.outputs[0].multimodal_output

    @property
    def request_output(self) -> RequestOutputs:
        return RequestOutputs([self])

    def to_dict(self) -> dict[str, Any]:
        completions = [dict(vars(completion)) for completion in self.outputs]
        return vars(self) | {"outputs": completions, "multimodal_output": self.multimodal_output}


def output_kind(sampling: SamplingParams) -> str:
    """The name of `output_kind`, which may be a string or a member of vLLM's enum."""
    kind = str(getattr(sampling.output_kind, "name", sampling.output_kind or "CUMULATIVE")).upper()
    if kind not in OUTPUT_KINDS:
        raise InvalidRequestError(f"output_kind must be one of {', '.join(OUTPUT_KINDS)}.", "output_kind")
    return kind


class Collector:
    """Turns one stage's chunks into completions."""

    def __init__(self, stage_id: int, modality: str, kind: str, rate: int, spell: Spell | None) -> None:
        self.stage_id = stage_id
        self.modality = modality
        self._kind = kind
        self._rate = SampleRate(rate)
        self._text = ""
        self._token_ids: list[int] = []
        self._audio: list[Audio] = []
        self._spell = spell if modality == "text" else None
        self._logprobs: list[dict[int, Logprob]] = []
        self._total = 0.0

    def add(self, chunk: Output) -> CompletionOutput | None:
        """The completion that is due after this chunk, if one is."""
        if isinstance(chunk, Finished):
            return self.take(chunk.reason, chunk.stop_reason)
        if isinstance(chunk, Text):
            self._text += chunk.text
            self._token_ids += chunk.token_ids
            if self._spell:
                self._logprobs += for_python(chunk, self._spell)
                self._total += sum(step.chosen for step in chunk.logprobs)
        else:
            self._audio.append(chunk)
        return None if self._kind == "FINAL_ONLY" else self.take()

    def take(self, finish_reason: str | None = None, stop: int | str | None = None) -> CompletionOutput:
        completion = CompletionOutput(0, self._text, list(self._token_ids), None, finish_reason, stop)
        if self._spell:
            completion.logprobs, completion.cumulative_logprob = list(self._logprobs), self._total
        if self._kind == "DELTA":
            self._text, self._token_ids, self._logprobs = "", [], []
        if self.modality == "audio":
            import torch

            new = join(self._audio)
            # An empty chunk stays behind, so that a last piece without sound has codes of the right width.
            self._audio = [Audio(new.samples[:0].copy(), None if new.codes is None else new.codes[:0].copy())]
            completion.multimodal_output = {
                "audio": torch.from_numpy(new.samples),
                "sr": self._rate,
                "codes": None if new.codes is None else torch.from_numpy(new.codes).long(),
            }
        return completion

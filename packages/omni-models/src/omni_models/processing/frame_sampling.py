"""Checks the sampling of a talker and its code predictor, and puts it in the runner's terms."""

import msgspec

from omni_core.errors import InvalidRequestError
from omni_core.runners.autoregressive.handler import PredictorSampling
from omni_core.sampling import SamplingParams

__all__ = ["refuse_text_options", "residual_filter", "talker_sampling"]


def residual_filter(sampling: SamplingParams, default: PredictorSampling) -> PredictorSampling:
    """The code predictor's sampling: `extra_args` over `default`. A greedy talker has a greedy predictor."""
    settings = {f"subtalker_{name}": value for name, value in default._asdict().items()}
    for name, value in (sampling.extra_args or {}).items():
        if name not in settings:
            raise InvalidRequestError(
                f"extra_args holds {name!r:.60}. This model takes only {', '.join(settings)}.", "extra_args"
            )
        settings[name] = value
    temperature, top_k, top_p = settings.values()
    try:
        p = SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p).checked()
    except InvalidRequestError as error:
        raise InvalidRequestError(
            f"In the subtalker_ settings of extra_args: {error}", "extra_args"
        ) from None
    return PredictorSampling(p.temperature if sampling.temperature else 0.0, max(p.top_k, 0), p.top_p)


def talker_sampling(sampling: SamplingParams, vocab: int, frames: int, fewest: int = 0) -> SamplingParams:
    """The talker's sampling for a run of `fewest` to `frames` frames."""
    if not all(0 <= id < vocab for id in sampling.stop_token_ids or ()):
        raise InvalidRequestError(
            f"stop_token_ids must be codec ids, from 0 to {vocab - 1}.", "stop_token_ids"
        )
    if sampling.min_tokens > max(frames, fewest):
        raise InvalidRequestError(
            f"min_tokens is {sampling.min_tokens}, but this request may make only {frames} frames. "
            "Lower it, or raise the limit on frames or the talker's max_model_len.",
            "min_tokens",
        )
    # The end token has no audio, so ignoring it means never sampling it.
    least = frames if sampling.ignore_eos else min(frames, max(sampling.min_tokens, fewest))
    return msgspec.structs.replace(
        sampling, max_tokens=frames, min_tokens=least, ignore_eos=False, extra_args=None
    )


def refuse_text_options(**stages: SamplingParams) -> None:
    """Refuse what only text has use for. The keywords are a talker's stage name, then its vocoder's."""
    (talker, talking), (vocoder, vocoding) = stages.items()
    for stage, sampling in stages.items():
        if sampling.stop_strings:
            raise InvalidRequestError(
                f"Stage '{stage}' writes no text for stop to match. Leave it out of that stage.", "stop"
            )
        for name in sampling.text_options:
            raise InvalidRequestError(
                f"Stage '{stage}' has no use for {name}. Leave it out of that stage.", name
            )
    if talking.logprobs:
        raise InvalidRequestError(
            f"Stage '{talker}' gives logprobs of the sampled codes alone. Set logprobs to 0.", "logprobs"
        )
    if vocoding.logprobs is not None:
        raise InvalidRequestError(
            f"Stage '{vocoder}' draws no tokens, so it has no logprobs. Ask the talker for them.", "logprobs"
        )

"""Whether a greedy request has two answers, both right: two of its logits are equal but for rounding."""

from unittest import mock

import torch
from msgspec.structs import replace

from omni_core.deployment import Deployment, StageOptions
from omni_core.request import Clip, Request, Speech
from testing.harness.stages import Chain
from testing.soak.clients import RATE, clip_of

ROUNDING = 1e-5
"""Of logits near 3. The closest pair of a usual request is a hundred times further apart."""


def has_tie(model, case, fields):
    options = StageOptions(load_format="dummy", device="cpu", max_model_len=256)
    chain, frames = Chain(model, Deployment(defaults=options)), fields["max_new_tokens"]
    speech = Speech(
        text=fields["input"],
        ref_audio=Clip(clip_of(case)[:, 0].astype("float32") / 32768, RATE)
        if "ref_audio" in fields
        else None,
        max_new_tokens=frames,
        **{name: fields.get(name) for name in ("ref_text", "x_vector_only_mode", "speaker_embedding")},
    )
    talker, vocoder = (stage.sampling for stage in chain.pipeline.numbered)
    gaps, largest = [], torch.Tensor.max

    def watched(logits, *arguments, **keywords):
        if arguments == (-1,):
            gaps.append(-logits.topk(2).values.diff().item())
        return largest(logits, *arguments, **keywords)

    with mock.patch.object(torch.Tensor, "max", watched):
        chain.answer(
            Request(sampling=[replace(talker, temperature=0.0, min_tokens=frames), vocoder], speech=speech)
        )
    return min(gaps) < ROUNDING

"""Reads what `write_reference.py` wrote, and compares Omni's results with it."""

from typing import NamedTuple

import msgspec
import numpy as np
import torch

from omni_core.request import Clip, Request, Speech
from testing.reference.reference_cases import ROOT

WRITTEN = ROOT / ".cache" / "reference"
TOLERANCE = 1e-4


class Spoken(NamedTuple):
    codes: np.ndarray
    waveform: np.ndarray

    @classmethod
    def join(cls, chunks):
        return cls(np.concatenate([c.codes for c in chunks]), np.concatenate([c.samples for c in chunks]))


def recorded(name):
    return np.load(WRITTEN / "cases" / f"{name}.npz")


def expected(name):
    return Spoken(recorded(name)["codes"], recorded(name)["waveform"])


def request(case, pipeline, **sampling):
    """Greedy, unless `sampling` says otherwise."""
    fields = {name: value for name, value in vars(case).items() if name != "checkpoint"}
    if case.ref_audio:
        fields["ref_audio"] = Clip((case.ref_audio.pcm() / np.float32(32768)).mean(1), case.ref_audio.rate)
    talker, vocoder = (stage.sampling for stage in pipeline.numbered)
    talker = msgspec.structs.replace(talker, **{"temperature": 0.0, **sampling})
    return Request(sampling=[talker, vocoder], speech=Speech(**fields))


def error(ours, theirs):
    """The largest difference, as a share of the peak."""
    assert ours.shape == theirs.shape, f"{ours.shape} is not {theirs.shape}"
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


def assert_same(ours, theirs):
    np.testing.assert_array_equal(ours.codes, theirs.codes)
    np.testing.assert_array_less(error(ours.waveform, theirs.waveform), TOLERANCE)


def assert_logprobs(ours, codes, first, rest=None):
    """`ours` are those of `codes` under the logits of the first codebook and the rest."""
    books = [torch.as_tensor(first), *(() if rest is None else torch.as_tensor(rest).unbind(1))]
    theirs = [logits.log_softmax(1)[range(len(codes)), codes[:, n]] for n, logits in enumerate(books)]
    np.testing.assert_allclose(ours, torch.stack(theirs, 1), atol=TOLERANCE, rtol=0, strict=True)

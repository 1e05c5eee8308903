"""`silence_ban_frames`, on a talker that would rather be silent."""

import numpy as np
import pytest
import torch

from omni_core import Deployment, SamplingParams
from omni_core.request import Request, Speech
from omni_core.stage import Job, Sent
from omni_models.qwen3_tts import family
from omni_models.qwen3_tts.encoder import quiet_clips
from testing.checkpoints import tiny_tts
from testing.harness import stages

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    ("voice", "setting", "banned"),
    [
        ("embedding", None, 2),
        ("embedding", 3, 3),
        ("embedding", 0, 0),
        ("saved clip without words", None, 2),
        ("in context", None, 0),
        ("in context", 3, 0),
        ("preset", None, 0),
    ],
)
def test_only_a_clone_without_a_transcript_must_open_with_sound(tmp_path, voice, setting, banned):
    def describe(kind):
        folder = str(tiny_tts.write(tmp_path / kind, kind))
        return family.pipeline(family.fetch(folder, Deployment()), Deployment())

    options = {"load_format": "dummy", "dtype": "float32", "device": DEVICE, "max_num_seqs": 2}
    codec = stages.start(describe("base").stages[0], **options).model.codec
    with torch.inference_mode():
        silence = int(codec(torch.zeros(24000, device=DEVICE))[5, 0])
    pipeline = describe("custom_voice" if voice == "preset" else "base")
    if setting is not None:
        options["silence_ban_frames"] = setting
    talker = stages.start(pipeline.numbered[0], enforce_eager=True, **options)
    wish = 1000 * (torch.arange(3072, device=DEVICE) == silence)
    talker.model.codec_head.register_forward_hook(lambda _, __, logits: logits + wish)

    clone = {"speaker_embedding": [0.1] * tiny_tts.WIDTH}
    encoded = clone | {"ref_codes": np.zeros((13, 16), np.int64)}
    fields = {
        "embedding": clone,
        "saved clip without words": encoded | {"x_vector_only_mode": True},
        "in context": encoded | {"ref_text": "Hi."},
        "preset": {},
    }
    speech = Speech(text="Hello.", **fields[voice])
    request = Request(sampling=[SamplingParams(max_tokens=6, min_tokens=6), SamplingParams()], speech=speech)
    leg = pipeline.processor().plan(request, {"talker": 200}).legs[0]
    job = Job(0, leg.input, leg.sampling, has_downstream=True)
    stages.drive(talker, [job])
    frames = [sent.payload for sent in stages.notices(job, Sent) if not sent.payload.silent]
    assert [one.codes[0, 0] == silence for one in frames] == [False] * banned + [True] * (6 - banned)


def test_silence_is_no_louder_than_a_quiet_room():
    levels = 20 * quiet_clips().square().mean(1).sqrt().log10()
    assert levels.tolist() == pytest.approx([-np.inf, *[-80, -70, -60, -50] * 3], abs=0.01)

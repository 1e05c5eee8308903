"""`silence_ban_frames`, on a talker that would rather be silent."""

import numpy as np
import pytest
import torch

import stages
import tiny_tts
from omni_core import Deployment, SamplingParams
from omni_core.request import Request, Speech
from omni_core.stage import Job, Sent
from omni_models.qwen3_tts import family

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("in_context", [False, True])
def test_a_clone_from_an_embedding_opens_with_sound(tmp_path, in_context):
    pipeline = family.pipeline(
        family.fetch(str(tiny_tts.write(tmp_path, "base")), Deployment()), Deployment()
    )
    options = {"load_format": "dummy", "dtype": "float32", "device": DEVICE, "max_num_seqs": 2}
    codec = stages.start(pipeline.stages[0], **options)._model.codec
    with torch.inference_mode():
        silence = int(codec(torch.zeros(24000, device=DEVICE))[5, 0])
    talker = stages.start(pipeline.stages[1], silence_ban_frames=3, enforce_eager=True, **options)
    wish = 1000 * (torch.arange(3072, device=DEVICE) == silence)
    talker.model.codec_head.register_forward_hook(lambda _, __, logits: logits + wish)

    speech = Speech(text="Hello.", speaker_embedding=[0.1] * tiny_tts.WIDTH)
    if in_context:
        speech.ref_codes, speech.ref_text = np.zeros((13, 16), np.int64), "Hi."
    request = Request(sampling=[SamplingParams(max_tokens=6, min_tokens=6), SamplingParams()], speech=speech)
    leg = pipeline.processor().plan(request, {"talker": 200}).legs[0]
    job = Job(0, leg.input, leg.sampling, has_downstream=True)
    stages.drive(talker, [job])
    frames = [sent.payload for sent in stages.notices(job, Sent) if not sent.payload.silent]
    assert [one.codes[0, 0] == silence for one in frames] == [in_context] * 3 + [True] * 3

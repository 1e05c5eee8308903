"""float16 on weights whose activations overflow it, against float32. It is the default on a T4."""

from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from omni_core import SamplingParams
from omni_core.outputs import Audio
from omni_core.runners.vocoder.frames import Frames
from omni_core.stage import Job
from omni_models.qwen2_5_omni import config as configs
from omni_models.qwen2_5_omni.messages import VocoderInput
from omni_models.qwen2_5_omni.token2wav import Token2WavStage
from testing.checkpoints import outliers, tiny_qwen2_5_omni, trained
from testing.harness import stages
from testing.reference import equality

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SPEAKING = ["qwen3_tts", "qwen3_omni", "qwen2_5_omni"]


@pytest.fixture(autouse=True)
def true_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(scope="module", params=SPEAKING)
def checkpoints(request, tmp_path_factory):
    """Two checkpoints in which one gated activation of every MLP is in the millions: the thinker's, the
    talker's, the code predictor's and the vocoder's."""
    folders = trained.write(request.param, tmp_path_factory.mktemp("model"))
    for path in (path for folder in folders for path in folder.rglob("*.safetensors")):
        tensors = load_file(path)
        for name, tensor in tensors.items():
            if name.endswith(("gate_proj.weight", "up_proj.weight")):
                tensor[0] *= 3000
            elif name.endswith("down_proj.weight"):
                tensor[:, 0] /= 3000
            tensor.copy_(tensor.half())  # So that only the arithmetic differs.
        save_file(tensors, path, {"format": "pt"})
    return request.param, *folders


def test_a_whole_model_answers_as_in_float32_through_sleeps_and_updates(checkpoints):
    family, old, new = checkpoints
    chain = trained.chain(old, DEVICE, sleep_mode=True, dtype="float16")
    request = trained.request(family, chain.pipeline)
    before, exact = chain.answer(request), trained.chain(old, DEVICE).answer(request)
    assert before[:2] == exact[:2]
    assert np.linalg.norm(before[2] - exact[2]) < 0.02 * np.linalg.norm(exact[2])
    assert chain.stages["talker"].model.codec_head.weight.dtype == torch.float16

    for level in (1, 2):
        chain.sleep(level)
        chain.wake(["weights", "kv_cache"])
        assert not any(chain.commit().values())
        assert trained.same(chain.answer(request), before)
    fresh = trained.chain(new, DEVICE, dtype="float16").answer(request)
    assert not trained.same(fresh, before)
    for weights, expected in ((trained.stored(new), fresh), (old, before)):
        assert not chain.update(weights)
        assert trained.same(chain.answer(request), expected)


@pytest.fixture(scope="module")
def token2wav(tmp_path_factory):
    config = configs.read(tiny_qwen2_5_omni.write(tmp_path_factory.mktemp("model")), tiny_qwen2_5_omni.VOCAB)
    return partial(Token2WavStage, config)


def decode(stage, *utterances):
    jobs = [Job(n, VocoderInput(voice=0), SamplingParams(seed=n)) for n in range(len(utterances))]
    for job, codes in zip(jobs, utterances, strict=True):
        stages.give(stage, job, [Frames(np.array(codes)[:, None])])
    stages.drive(stage)
    assert not any(job.failed for job in jobs) and stage.usage().requests == 0
    audio = [stages.notices(job, Audio) for job in jobs]
    assert [np.concatenate([chunk.codes[:, 0] for chunk in own]).tolist() for own in audio] == [*utterances]
    return [torch.from_numpy(np.concatenate([chunk.samples for chunk in own])) for own in audio]


@pytest.mark.parametrize("part", ["code2wav_dit_model", "code2wav_bigvgan_model"])
def test_qwen2_5_omnis_vocoder_redoes_in_float32_what_overflows(token2wav, part):
    build = equality.after_loading(
        token2wav, lambda stage, _: outliers.plant_outliers(getattr(stage.model, part), 1e6)
    )
    exact, half = (
        decode(stages.start(build, device=DEVICE, dtype=dtype), [*range(62)], [5, 6, 7])
        for dtype in ("float32", "float16")
    )
    for ours, theirs in zip(half, exact, strict=True):
        assert theirs.std() > 0.02 and equality.whole_error(ours, theirs) < 0.01


def test_only_the_request_that_overflows_leaves_float16(token2wav):
    def plant(stage, _):
        """Code 7 gives the network an input beyond float16, and the network passes that through `dtype`."""
        model = stage.model.code2wav_dit_model
        model.text_embed["codec_embed"].weight[7, 0], network = 1e8, model._network
        model._network = lambda x, *rest: network(x, *rest) + 0 * x.to(rest[-1]).amax(-1, keepdim=True)

    build, dtypes = equality.after_loading(token2wav, plant), {0: set(), 1: set()}
    stage = stages.start(build, device=DEVICE, dtype="float16")
    advance = stage._advance
    stage._advance = lambda piece: (dtypes[piece.request.job.id].add(piece.dtype), advance(piece))
    half = decode(stage, [7] * 12, [3] * 12)
    assert dtypes == {0: {torch.float16, torch.float32}, 1: {torch.float16}}
    exact = decode(stages.start(build, device=DEVICE, dtype="float32"), [7] * 12, [3] * 12)
    assert all(equality.whole_error(ours, theirs) < 0.01 for ours, theirs in zip(half, exact, strict=True))

"""The encoder stage's rows against those of Transformers' towers: packed, padded, and past a step's size."""

import numpy as np
import pytest
import torch
import transformers

from omni_core.deployment import Deployment
from omni_core.sampling import SamplingParams
from omni_core.stage import Job, Sent
from omni_models.qwen_thinker.messages import EncoderInput, Pixels, Spectrogram
from omni_models.qwen_thinker.stages import thinker_specs
from omni_models.qwen_thinker.towers import vision_steps
from testing.checkpoints import published, tiny_qwen2_5_omni, tiny_qwen3_omni
from testing.harness import stages
from testing.reference import equality, towers
from testing.reference.omni_cases import thinker_config
from testing.reference.parity import TOLERANCE, error

FAMILIES = {
    "qwen3": (tiny_qwen3_omni, "Qwen3OmniMoeForConditionalGeneration"),
    "qwen2.5": (tiny_qwen2_5_omni, "Qwen2_5OmniForConditionalGeneration"),
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Rig:
    def __init__(self, family, folder):
        tiny, name = FAMILIES[family]
        self.config = thinker_config(tiny.write(folder))
        reference = getattr(transformers, name).from_pretrained(folder).thinker
        rng, side = np.random.default_rng(0), self.config.thinker.vision_config.row_side
        self.items = [towers.clip(rng, frames) for frames in (3, 57, 100, 101, 200, 202, 403, 1234)]
        if family == "qwen3":  # Only its reference sees the zeros after a clip.
            self.items.append(towers.clip(rng, 41, columns=45))
        for frames, height, width in ((1, 1, 1), (1, 1, 40), (5, 3, 5), (1, 9, 6), (2, 7, 9), (1, 13, 11)):
            self.items.append(towers.pixels(rng, frames, height * side, width * side))
        self.expected = [
            towers.reference_rows(self.config, reference.audio_tower, reference.visual, item)
            for item in self.items
        ]

    def start(self, deployment=None, **options):
        spec = thinker_specs(self.config, deployment or Deployment(), SamplingParams(), None)[0]
        return stages.start(spec, **{"device": DEVICE, "dtype": "float32", **options})


@pytest.fixture(scope="module", params=FAMILIES)
def rig(request, tmp_path_factory):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield Rig(request.param, tmp_path_factory.mktemp("omni"))


@pytest.mark.parametrize("padded", [False, True])
@torch.inference_mode()
def test_rows_alone_and_packed(rig, padded):
    stage = rig.start(Deployment(mm_processor_cache_gb=0))
    if padded and DEVICE == "cpu":
        stage.capture()
    alone = [towers.encode(stage, [item])[0] for item in rig.items]
    steps = stage.usage().steps
    packed = towers.encode(stage, rig.items)
    assert stage.usage().steps - steps < steps - 5
    for expected, *ours in zip(rig.expected, alone, packed, strict=True):
        assert all(rows.shape == expected.shape and error(rows, expected) < TOLERANCE for rows in ours)


@pytest.mark.parametrize("max_pixels", [None, 4096], ids=["reserved", "past the reserve"])
def test_a_large_image_takes_many_steps_between_those_of_others(rig, monkeypatch, max_pixels):
    for name in ("CPU_ROWS", "GPU_ROWS"):
        monkeypatch.setattr(vision_steps, name, 36)
    stage = rig.start(Deployment(mm_processor_kwargs={"max_pixels": max_pixels, "min_pixels": 1}))
    for ours, expected in zip(towers.encode(stage, rig.items), rig.expected, strict=True):
        assert error(ours, expected) < TOLERANCE
    assert stage.usage().steps > 4 * rig.config.thinker.vision_config.depth


def test_a_clip_that_has_grown_costs_its_new_window_and_keeps_its_rows_and_digests(rig):
    stage, whole = rig.start(), towers.clip(np.random.default_rng(1), 450)
    jobs = [
        Job(frames, EncoderInput([Spectrogram(b"", whole.features[:, :frames], frames)]), has_downstream=True)
        for frames in (400, 450)
    ]
    early, late = (stages.notices(stages.work(stage, job), Sent)[0].payload.parts for job in jobs)
    assert (len(early), len(late), stage.usage().cache_hits) == (2, 3, 2)
    for (digest, rows), (same, again) in zip(early, late, strict=False):
        assert digest == same and np.array_equal(rows, again)
    assert len({digest for digest, _ in late}) == 3


def test_float16_holds_activations_beyond_its_range(rig):
    def rows(dtype):
        stage = rig.start(dtype=dtype)
        with torch.inference_mode():
            for layer in (
                stage.model.audio._tower.layers[0].self_attn,
                stage.model.vision._tower.blocks[0].attn,
            ):
                layer.qkv.chunk(3)[2].mul_(3000)
                layer.out.mul_(3000)
        return towers.encode(
            stage, [item for item in rig.items if isinstance(item, Pixels) or item.frames < 200]
        )

    for half, exact in zip(rows("float16"), rows("float32"), strict=True):
        assert error(half, exact) < 0.02


def check_bfloat16(config, items):
    """The stage may be off by twice the error of Transformers' towers in bfloat16, alone and in a batch."""
    spec = thinker_specs(config, Deployment(mm_processor_cache_gb=0), SamplingParams(), None)[0]
    stage = stages.start(spec, device=DEVICE, dtype="bfloat16", load_format="dummy")
    exact, eager = (
        [towers.reference_rows(config, *pair, item) for item in items]
        for pair in (
            towers.reference_towers(config, stage, dtype) for dtype in (torch.float32, torch.bfloat16)
        )
    )
    alone = [towers.encode(stage, [item])[0] for item in items]
    for truth, *others in zip(exact, eager, alone, towers.encode(stage, items), strict=True):
        allowed, *errors = (equality.whole_error(torch.tensor(rows), torch.tensor(truth)) for rows in others)
        print(f"{len(truth)} rows: Transformers {allowed:.4f}, alone {errors[0]:.4f}, packed {errors[1]:.4f}")
        assert max(errors) < 2 * allowed


def test_bfloat16_is_as_near_to_float32_as_in_transformers(rig):
    check_bfloat16(rig.config, rig.items[1::3])


@pytest.mark.skipif(DEVICE == "cpu", reason="the published towers need a GPU")
@pytest.mark.parametrize("name", ["Qwen3-Omni-30B-A3B-Instruct", "Qwen2.5-Omni-3B"])
def test_gpu_graphs_at_the_published_size(name, tmp_path):
    config, rng = thinker_config(published.assemble(name, tmp_path)), np.random.default_rng(0)
    side = config.thinker.vision_config.row_side
    items = [towers.clip(rng, frames) for frames in (57, 523, 3000)]
    for frames, height, width in ((1, 7, 9), (1, 22, 40), (4, 12, 20), (1, 34, 60)):
        items.append(towers.pixels(rng, frames, height * side, width * side))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check_bfloat16(config, items)

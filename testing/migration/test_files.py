"""The deployment files: planned unchanged for GPUs, then run with their stages on the CPU."""

from pathlib import Path

import pytest

from checkpoints import CUSTOM_VOICE, QWEN2_5, QWEN3, SAMPLES
from omni_entrypoints.config import stage_file
from omni_entrypoints.config.options import translate
from releases import DEPLOYMENT_FILES, FAMILY, RELEASES
from runs import refusal

MODELS = {"qwen3_tts": CUSTOM_VOICE, "qwen3_omni": QWEN3, "qwen2_5_omni": QWEN2_5}
PROGRAM = Path(__file__).with_name("answer_with_file.py")
RUNNABLE = [name for name in DEPLOYMENT_FILES if not refusal(name)]
QUICK = ("qwen3_tts_high_concurrency_mrv2_single_gpu.yaml",)


def model_of(name):
    return MODELS[FAMILY.match(Path(name).name)[0]]


def plan(name, checkout):
    return checkout.run("omni", "plan", model_of(name), "--deploy-config", RELEASES / name, "--gpu-gib", 80)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.quick] * name.endswith(QUICK)) for name in RUNNABLE]
)
def test_a_file_runs(name, checkout):
    model = model_of(name)
    assert plan(name, checkout) == 0, checkout.output
    assert checkout.run("python", PROGRAM, model, checkout.copy(name)) == 0, checkout.output
    assert checkout.lengths() == ([] if "thinker" in name else [SAMPLES[model]]), checkout.output
    assert checkout.replies() == (model != CUSTOM_VOICE), checkout.output


@pytest.mark.quick
@pytest.mark.parametrize("platform", stage_file.PLATFORMS)
def test_every_platforms_section_is_read(platform, monkeypatch):
    monkeypatch.setattr(stage_file, "_platform", lambda *_: platform)
    for name in RUNNABLE:
        translate({"deploy_config": RELEASES / name})


@pytest.mark.quick
@pytest.mark.parametrize("name", [name for name in DEPLOYMENT_FILES if refusal(name)])
def test_a_file_is_told_what_is_missing(name, checkout):
    assert plan(name, checkout) != 0
    [error] = (line for line in checkout.output.splitlines() if not line.startswith("WARNING"))
    assert refusal(name) in error

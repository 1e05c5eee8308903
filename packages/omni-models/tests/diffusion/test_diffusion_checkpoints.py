"""What is fetched and read of a pipeline's folder, and what is never run."""

import json
import shutil
import subprocess
import sys

import diffusers
import numpy as np
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects

from omni_core import ConfigError, Deployment, StageOptions
from omni_core.orchestrator.plan.forecast import Forecast
from omni_core.orchestrator.plan.spec import EngineSpec
from omni_models import diffusion
from testing.checkpoints import tiny_whisper
from testing.harness.drawing import Studio, direct, load, pixels
from testing.harness.stages import drive

CASE = {"height": 32, "width": 32, "num_inference_steps": 2}
WITHOUT_THE_EXTRA = """
import sys
sys.modules |= dict.fromkeys(["diffusers", "accelerate", "greenlet"])  # Importing one now fails.
import omni_entrypoints.cli, omni_entrypoints.server.app
omni_entrypoints.Omni(sys.argv[1])
"""


@pytest.fixture
def copy(folders, tmp_path):
    return lambda kind: shutil.copytree(folders(kind), tmp_path / "model")


def change(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def test_without_the_extra_the_error_gives_the_command(folders):
    command = [sys.executable, "-c", WITHOUT_THE_EXTRA, folders("unet")]
    last = subprocess.run(command, capture_output=True, text=True, timeout=200).stderr.splitlines()[-1]
    assert "ConfigError" in last and "pip install" in last and "omni-models[diffusers]" in last


@pytest.mark.parametrize(
    ("file", "entries", "words"),
    [
        ("model_index.json", {"_class_name": ["own", "Own"]}, "no code from a checkpoint"),
        ("model_index.json", {"_class_name": "OwnPipeline"}, "no code from a checkpoint"),
        ("model_index.json", {"unet": ["own", "Own"]}, "no code from a checkpoint"),
        ("model_index.json", {"unet": ["subprocess", "Popen"]}, "no code from a checkpoint"),
        ("model_index.json", {"_class_name": "AudioLDM2Pipeline"}, "makes no images or video"),
        ("model_index.json", {"_class_name": "UNet2DModel"}, "makes no images or video"),
        ("model_index.json", {"_class_name": "KandinskyV22Pipeline"}, "no request can carry"),
        ("text_encoder/config.json", {"attn_implementation": "someone/kernel"}, "kernel on the hub"),
        ("unet/config.json", {"quantization_config": {"quant_method": "bitsandbytes"}}, "is quantized"),
    ],
)
def test_a_checkpoint_that_needs_other_code_is_refused(copy, file, entries, words):
    folder = copy("unet")
    for place in (folder, folder / "unet"):
        (place / "own.py").write_text("raise SystemExit('it ran')")
    change(folder / file, **entries)
    with pytest.raises(ConfigError, match=words):
        EngineSpec.fetch(str(folder), Deployment())


def test_pickled_and_damaged_weights_are_refused(copy):
    folder = copy("unet")
    file = folder / "unet/diffusion_pytorch_model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ConfigError, match="unet cannot be read"):
        Studio(folder)
    file.rename(file.with_suffix(".bin"))
    with pytest.raises(ConfigError, match="no safetensors files for its unet"):
        Studio(folder)


def test_one_copy_of_the_weights_is_downloaded_and_shards_and_variants_load(folders, tmp_path, monkeypatch):
    hub, cache, pipeline = tmp_path / "hub", tmp_path / "cache", load(folders("unet"))
    pipeline.save_pretrained(hub, variant="fp16")
    pipeline.unet.save_pretrained(hub / "unet", max_shard_size="100KB")
    for name in (
        "whole.safetensors",
        "unet/diffusion_pytorch_model.bin",
        "unet/own.py",
        "vae_1_0/config.json",
    ):
        (hub / name).parent.mkdir(exist_ok=True)
        (hub / name).touch()

    def fetch(model, patterns, revision):
        names = [str(path.relative_to(hub)) for path in hub.rglob("*") if path.is_file()]
        for name in filter_repo_objects(names, allow_patterns=patterns):
            (cache / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(hub / name, cache / name)
        return str(cache)

    with monkeypatch.context() as patch:
        patch.setattr(diffusion, "fetch", fetch)
        diffusion.family.fetch("some/model", Deployment().with_options(load_format="dummy"))
        assert not list(cache.rglob("*.safetensors"))
        diffusion.family.fetch("some/model", Deployment())
    left = {
        str(path.relative_to(hub))
        for path in hub.rglob("*.*")
        if not (cache / path.relative_to(hub)).exists()
    }
    assert left == {
        "whole.safetensors",
        "unet/diffusion_pytorch_model.bin",
        "unet/diffusion_pytorch_model.fp16.safetensors",
        "unet/own.py",
        "vae_1_0/config.json",
    }
    assert np.array_equal(Studio(cache).draw(**CASE), direct(pipeline, **CASE))


@pytest.mark.parametrize("kind", ["z_image", "klein", "qwen_image", "wan", "unet"])
def test_random_weights_and_the_estimate_need_only_configs_and_have_the_real_size(copy, folders, kind):
    folder, case = copy(kind), CASE | ({"num_frames": 5} if kind == "wan" else {})
    for file in folder.rglob("*.safetensors"):
        file.unlink()
    real = Studio(folders(kind), dtype="bfloat16").devices["diffusion"].memory.allocated["weights"]
    spec = EngineSpec.fetch(str(folder), Deployment().with_options(dtype="bfloat16"), weights=False)
    assert Forecast.of(spec, 80 << 30).needs["diffusion"].weights == real
    studio = Studio(folder, load_format="dummy")
    assert (first := studio.draw(**case)).std() > 5
    studio.sleep(2), studio.wake(["weights", "kv_cache"]), studio.commit()
    assert np.array_equal(studio.draw(**case), first)


@pytest.mark.parametrize("kind", ["klein", "wan"])
def test_bfloat16_keeps_the_layers_wide_that_the_library_does(folders, kind):
    case = CASE | ({"num_frames": 5} if kind == "wan" else {})
    expected = direct(load(folders(kind), torch_dtype=torch.bfloat16), **case)
    assert np.array_equal(Studio(folders(kind), dtype="bfloat16").draw(**case), expected)


def test_a_scheduler_that_saves_an_infinity_loads(copy):
    pipeline = load(folder := copy("unet"))
    pipeline.scheduler = diffusers.DPMSolverMultistepScheduler(steps_offset=1)
    pipeline.save_pretrained(folder)
    assert "-Infinity" in (folder / "scheduler/scheduler_config.json").read_text()
    assert np.array_equal(Studio(folder).draw(**CASE), direct(pipeline, **CASE))


def test_tiles_are_those_of_the_library(copy):
    change((folder := copy("unet")) / "vae/config.json", sample_size=32)
    pipeline, case = load(folder), CASE | {"width": 80}
    whole = direct(pipeline, **case)
    pipeline.vae.enable_tiling()
    got = Studio(folder, vae_use_tiling=True).draw(**case)
    assert np.array_equal(got, direct(pipeline, **case)) and not np.array_equal(got, whole)


def test_another_model_refuses_the_settings_for_images(tmp_path):
    tiny_whisper.write_configs(tmp_path)
    with pytest.raises(ConfigError, match="vae_use_tiling applies to a diffusion model"):
        EngineSpec.fetch(str(tmp_path), Deployment(defaults=StageOptions(vae_use_tiling=True)), weights=False)


def test_a_pipeline_that_changes_its_networks_runs_each_call_whole(copy):
    change((folder := copy("unet")) / "model_index.json", _class_name="StableDiffusionPAGPipeline")
    studio, scales = Studio(folder), (3.0, 0.0)
    jobs = [studio.job(**CASE, extra_args={"pag_scale": scale}) for scale in scales]
    drive(studio.stage, jobs)
    for job, scale in zip(jobs, scales, strict=True):
        assert np.array_equal(pixels(job), direct(load(folder), **CASE, pag_scale=scale))

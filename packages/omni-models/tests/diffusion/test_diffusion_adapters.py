"""An adapter gives the pixels that the library gives with it, and touches no other request."""

from functools import cache

import numpy as np
import pytest
import safetensors.torch
import torch

from omni_core import InvalidRequestError
from omni_core.adapters import Adapter, AdapterUse
from testing.harness.drawing import Studio, assert_rounds_alike, direct, load, pixels
from testing.harness.stages import drive

peft = pytest.importorskip("peft")
CASE = {"height": 32, "width": 32, "num_inference_steps": 3, "guidance_scale": 1.0}
TO_Q = "transformer.transformer_blocks.0.attn.to_q"


@pytest.fixture(scope="module")
def studios(folders):
    return cache(lambda kind: Studio(folders(kind), enable_lora=True))


def add(studio, folder):
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".md"}
    return studio.stage.adapter_manager.load(Adapter(0, files))


def assert_applies(studio, base, adapted, scale=1.0):
    """Beside a request without it, and after a sleep."""
    studio.sleep(2), studio.wake(["weights", "kv_cache"]), studio.commit()
    jobs = [studio.job(**CASE) for _ in range(2)]
    jobs[0].lora = AdapterUse(0, scale, b"", ("diffusion",))
    drive(studio.stage, jobs)
    assert_rounds_alike(pixels(jobs[0]), adapted)
    assert np.array_equal(pixels(jobs[1]), base) and np.abs(adapted.astype(int) - base).mean() > 1


def config(*targets):
    torch.manual_seed(0)
    patterns = {"alpha_pattern": {"to_v": 2}, "rank_pattern": {"to_k": 2}}
    return peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, init_lora_weights=False, **patterns)


@pytest.mark.parametrize("kind", ["z_image", "klein", "qwen_image"])
def test_as_diffusers_saves_it(studios, folders, tmp_path, kind):
    trained, pipeline = load(folders(kind)), load(folders(kind))
    trained.transformer.add_adapter(settings := config("to_q", "to_k", "to_v", "to_out.0"))
    tensors = peft.get_peft_model_state_dict(trained.transformer)
    trained.save_lora_weights(tmp_path, tensors, transformer_lora_adapter_metadata=settings.to_dict())
    base = direct(pipeline, **CASE)
    pipeline.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors", adapter_name="own")
    pipeline.set_adapters("own", 0.7)
    assert len(add(studios(kind), tmp_path).used) == len(tensors)
    assert_applies(studios(kind), base, direct(pipeline, **CASE), 0.7)


def test_as_peft_saves_it(studios, folders, tmp_path):
    pipeline = load(folders("unet"))
    base = direct(pipeline, **CASE)
    peft.get_peft_model(pipeline.unet, config("to_k", "to_v", "conv1")).save_pretrained(tmp_path)
    add(studios("unet"), tmp_path)
    assert_applies(studios("unet"), base, direct(pipeline, **CASE))


def test_as_kohya_saves_it(studios, folders, tmp_path):
    pipeline, tensors, rng = load(folders("unet")), {}, torch.Generator().manual_seed(0)
    base, attention = direct(pipeline, **CASE), "mid_block.attentions.0"
    for prefix, network, path in [
        ("unet", pipeline.unet, f"{attention}.transformer_blocks.0.attn2.to_v"),
        ("unet", pipeline.unet, f"{attention}.transformer_blocks.0.attn1.to_out.0"),
        ("unet", pipeline.unet, f"{attention}.proj_in"),
        ("te_text_model", pipeline.text_encoder, "encoder.layers.0.self_attn.v_proj"),
        ("te_text_model", pipeline.text_encoder, "encoder.layers.0.self_attn.out_proj"),
        ("te_text_model", pipeline.text_encoder, "encoder.layers.1.mlp.fc1"),
    ]:
        weight, name = network.get_submodule(path).weight.data, f"lora_{prefix}_{path.replace('.', '_')}"
        down = torch.randn(4, *weight.shape[1:], generator=rng) / 2
        up = torch.randn(len(weight), 4, *weight.shape[2:], generator=rng) / 2
        weight += (up.flatten(1) @ down.flatten(1)).view_as(weight) * 3 / 4
        tensors |= {
            f"{name}.lora_down.weight": down,
            f"{name}.lora_up.weight": up,
            f"{name}.alpha": torch.tensor(3.0),
        }
    safetensors.torch.save_file(tensors, tmp_path / "style.safetensors")
    add(studios("unet"), tmp_path)
    assert_applies(studios("unet"), base, direct(pipeline, **CASE))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{TO_Q}.lora_B.weight": torch.ones(31, 2)}, "do not fit"),
        ({f"{TO_Q}.lora_B.weight": torch.full((32, 2), torch.nan)}, "not finite"),
        ({f"{TO_Q}.dora_scale": torch.ones(32)}, "DoRA"),
        ({"transformer.nowhere.lora_A.weight": torch.ones(2, 32)}, "no LoRA factor of a layer"),
        ({f"{TO_Q[:-1]}k.lora_A.weight": torch.ones(2, 32)}, "lacks a factor"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(studios, tmp_path, changes, words):
    tensors = {f"{TO_Q}.lora_A.weight": torch.ones(2, 32), f"{TO_Q}.lora_B.weight": torch.ones(32, 2)}
    safetensors.torch.save_file(tensors | changes, tmp_path / "own.safetensors")
    with pytest.raises(InvalidRequestError, match=words):
        add(studios("klein"), tmp_path)

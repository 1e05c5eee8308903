"""Adapters over quantized weights, on single experts, and in the padded steps that graphs capture."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save, save_file

from omni_core import Deployment, SamplingParams
from omni_core.adapters import Adapter, AdapterUse
from omni_core.outputs import Text
from omni_core.stage import Job
from omni_models.qwen3_omni import family
from omni_models.qwen_thinker.messages import ThinkerInput
from testing.checkpoints import adapters, trained, wide
from testing.harness import stages

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def thinker(folder, **options):
    pipeline = family.pipeline({"model": str(folder), "tokenizer": str(folder)}, Deployment())
    [spec] = (stage for stage in pipeline.stages if stage.name == "thinker")
    return stages.start(spec, **trained.LIMITS | {"max_num_seqs": 4} | options)


def answers(stage, keys):
    """The ids and logprobs of a batch with these adapters."""
    sampling = SamplingParams(temperature=0.0, max_tokens=5, ignore_eos=True, logprobs=0)
    jobs = [Job(number, ThinkerInput(ids=list(range(19))), sampling) for number in range(len(keys))]
    for job, key in zip(jobs, keys, strict=True):
        if key is not None:
            job.lora, job.cache_salt = AdapterUse(key, 1.0, b"", ("thinker",)), b"%d" % key
    stages.drive(stage, jobs)
    texts = [stages.notices(job, Text) for job in jobs]
    return [
        [(id, p.chosen) for one in own for id, p in zip(one.token_ids, one.logprobs, strict=True)]
        for own in texts
    ]


def assert_same(ours, theirs):
    assert len(ours) == 5
    assert [id for id, _ in ours] == [id for id, _ in theirs]
    assert [value for _, value in ours] == pytest.approx([value for _, value in theirs], abs=5e-4)


def by_expert(tensors, experts):
    """As Transformers 4 had them: a pair for each layer of each expert."""
    found = {}
    for name, a in tensors.items():
        if ".experts." not in name:
            found[name] = a
        elif name.endswith("lora_A.weight"):
            path, b = name.partition(".experts.")[0], tensors[name.replace("lora_A", "lora_B")]
            layers = ["down_proj"] if a.shape[1] != wide.WIDTH else ["gate_proj", "up_proj"]
            for expert, own in enumerate(a.chunk(experts)):
                for layer, lines in zip(layers, b[:, expert::experts].chunk(len(layers)), strict=True):
                    found[f"{path}.experts.{expert}.{layer}.lora_A.weight"] = own.clone()
                    found[f"{path}.experts.{expert}.{layer}.lora_B.weight"] = lines.contiguous()
    return found


@torch.inference_mode()
def test_over_quantized_experts_it_is_the_merge_into_the_rounded_weights(tmp_path):
    folder = wide.write("qwen3_omni", tmp_path / "base")
    stage = thinker(folder, device=DEVICE, quantization="int4", enable_lora=True, max_loras=2)
    if DEVICE == "cpu":
        stage.step.capture()
    rounded, [(_, part)] = shutil.copytree(folder, tmp_path / "rounded"), stage._device.memory.models
    packed = {name: view.decode().cpu() for name, view in part.views.items() if hasattr(view, "decode")}
    for path in rounded.glob("*.safetensors"):
        tensors = load_file(folder / path.name)
        save_file(
            tensors | {name: packed[name] for name in packed.keys() & tensors.keys()}, path, {"format": "pt"}
        )

    with torch.inference_mode(False):
        model = adapters.trainable("qwen3_omni", rounded)
        layers, stacks = (
            adapters.linear_layers(model.thinker, ""),
            ["experts.gate_up_proj", "experts.down_proj"],
        )
        adapters.write(model.thinker, tmp_path / "lora", target_modules=layers, target_parameters=stacks)
        adapters.merge(model.thinker, tmp_path / "lora")
        model.save_pretrained(merged := shutil.copytree(rounded, tmp_path / "merged"))
    files = {path.name: path.read_bytes() for path in (tmp_path / "lora").glob("adapter_*")}
    single = by_expert(
        load_file(tmp_path / "lora" / "adapter_model.safetensors"), len(stage.model.model.layers[0].mlp.down)
    )
    for key, own in enumerate([files, files | {"adapter_model.safetensors": save(single)}]):
        # PEFT has saved the rounded head too, which is not the checkpoint's.
        unused = stage.adapter_manager.load(Adapter(key, own)).unused
        assert unused == ["base_model.model.lm_head.base_layer.weight"]

    stacked, base, separate = answers(stage, [0, None, 1])
    [expected], [plain] = (answers(thinker(one), [None]) for one in (merged, rounded))
    assert_same(stacked, expected)
    assert_same(separate, expected)
    assert_same(base, plain)
    assert [id for id, _ in plain] != [id for id, _ in expected]

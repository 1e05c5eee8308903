"""Items for the Omni models' encoder stage, and their rows by that stage and by Transformers' towers."""

import importlib

import numpy as np
import torch
import transformers

from omni_core.stage import Job, Sent
from omni_core.weights import stored_tensors
from omni_models.qwen_thinker.messages import EncoderInput, Pixels, Spectrogram
from testing.harness import stages


def clip(rng, frames, columns=0):
    features = np.pad(rng.standard_normal((128, frames), np.float32), ((0, 0), (0, max(columns - frames, 0))))
    return Spectrogram(b"", features, frames)


def pixels(rng, frames, height, width):
    return Pixels(rng.bytes(16), rng.integers(0, 256, (frames, height, width, 3), np.uint8))


def encode(stage, items):
    """Each item's float32 rows, from requests that run side by side. Every other one is for the device."""
    jobs = [
        Job(n, EncoderInput([item]), has_downstream=True, sends_on_device=n % 2 == 0)
        for n, item in enumerate(items)
    ]
    stages.drive(stage, jobs)
    assert not any(job.failed for job in jobs), [stages.notices(job, Exception) for job in jobs]
    return [
        torch.cat([torch.as_tensor(rows).cpu().float() for _, rows in sent.payload.parts]).numpy()
        for job in jobs
        for sent in stages.notices(job, Sent)
    ]


def reference_towers(config, stage, dtype):
    """Transformers' audio and vision towers, with the weights of an encoder stage."""
    settings = transformers.AutoConfig.from_pretrained(config.folder).thinker_config
    module = importlib.import_module(type(settings).__module__.replace(".configuration_", ".modeling_"))
    towers = []
    for own, network in (
        (settings.audio_config, stage.model.audio),
        (settings.vision_config, stage.model.vision),
    ):
        own._attn_implementation = "sdpa"
        with stage._device.torch:
            tower = getattr(module, type(own).__name__.removesuffix("Config"))(own).eval()
        tower.load_state_dict(stored_tensors(network._tower))
        for parameter in tower.parameters():  # Not the buffers, as `from_pretrained` has it.
            parameter.data = parameter.data.to(dtype)
        towers.append(tower)
    return towers


@torch.inference_mode()
def reference_rows(config, audio_tower, vision_tower, item):
    if isinstance(item, Spectrogram):
        features = torch.tensor(item.features, device=audio_tower.device)
        lengths = torch.tensor([item.frames], device=audio_tower.device)
        # As beside a longer clip, which makes the chunks wider.
        wider = {"padded_feature": features[None], "chunk_lengths": lengths}
        wider = wider if features.shape[1] > item.frames else {}
        return audio_tower(features, feature_lens=lengths, **wider).last_hidden_state.float().cpu().numpy()
    vision, settings = config.thinker.vision_config, config.preprocessor
    depth, merge, side = vision.temporal_patch_size, vision.spatial_merge_size, vision.patch_size
    frames = np.pad(item.frames, [(0, -len(item.frames) % depth), *3 * [(0, 0)]], "edge")
    values = (torch.tensor(frames) / 255 - torch.tensor(settings.image_mean)) / torch.tensor(
        settings.image_std
    )
    grid = len(frames) // depth, frames.shape[1] // side, frames.shape[2] // side
    values = values.view(grid[0], depth, grid[1] // merge, merge, side, grid[2] // merge, merge, side, 3)
    patches = values.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).flatten(5).flatten(0, 4).to(vision_tower.device)
    output = vision_tower(patches, grid_thw=torch.tensor([grid], device=patches.device))
    return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], 1).float().cpu().numpy()

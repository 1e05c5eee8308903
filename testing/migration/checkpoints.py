"""Small checkpoints under the published names, in a hub cache.

The examples allow thousands of tokens, and random weights would use them all. So a few weights are set such
that every thinker answers `REPLY` and every talker stops after `FRAMES` frames, whatever the prompt.
"""

import json

import diffusers
import torch
import transformers
from safetensors.torch import load_file, save_file

from omni_core.weights import stored_tensors
from omni_core.weights.dummy import random_values
from omni_models.qwen3_tts import config as tts_config
from omni_models.qwen3_tts.mimi import Mimi
from omni_models.qwen3_tts.speaker import SpeakerEncoder
from omni_models.qwen3_tts.talker import Talker
from omni_models.qwen3_tts.vocoder import Vocoder
from testing.checkpoints import tiny_diffusion, tiny_qwen2_5_omni, tiny_qwen3_omni, tiny_tts

CUSTOM_VOICE, VOICE_DESIGN, BASE = (
    f"Qwen/Qwen3-TTS-12Hz-1.7B-{task}" for task in ("CustomVoice", "VoiceDesign", "Base")
)
QWEN3, QWEN2_5 = "Qwen/Qwen3-Omni-30B-A3B-Instruct", "Qwen/Qwen2.5-Omni-7B"
QWEN_IMAGE, QWEN_EDIT, QWEN_EDIT_PLUS = (f"Qwen/Qwen-Image{kind}" for kind in ("", "-Edit", "-Edit-2511"))
Z_IMAGE = "Tongyi-MAI/Z-Image-Turbo"
WAN = "Wan-AI/Wan2.2-T2V-A14B-Diffusers"
REPLY = "Why not?"
"""No character comes twice, so each determines the next."""
FRAMES = 30
CODES = list(range(100, 100 + FRAMES))
SAMPLES = dict.fromkeys((CUSTOM_VOICE, VOICE_DESIGN, BASE), FRAMES * 1920)
"""In one answer. Qwen3-Omni's vocoder trims 555 samples, as its reference does."""
SAMPLES |= {QWEN3: FRAMES * 1920 - 555, QWEN2_5: FRAMES * 480}
QWEN3_VOCABULARY = 151_936
"""As published: the examples name their stop token by its id."""


def write_all(cache):
    def snapshot(name):
        repository, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
        (folder := repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
        return folder

    for name, kind in ((CUSTOM_VOICE, "custom_voice"), (VOICE_DESIGN, "voice_design"), (BASE, "base")):
        _write_tts(snapshot(name), kind)
    make_qwen3_recite(tiny_qwen3_omni.write(snapshot(QWEN3)))
    _write_qwen2_5(snapshot(QWEN2_5))
    tiny_diffusion.write(snapshot(Z_IMAGE), "z_image")
    for name, kind in ((QWEN_IMAGE, ""), (QWEN_EDIT, "Edit"), (QWEN_EDIT_PLUS, "EditPlus")):
        _qwen_image(kind).save_pretrained(snapshot(name))
    _wan().save_pretrained(snapshot(WAN))


class Qwen2VLProcessor(transformers.Qwen2VLProcessor):
    """Without its part for video, which needs torchvision. It is saved as Transformers' own class."""

    __module__ = "transformers"

    def __init__(self, image_processor, tokenizer, **settings):
        super().__init__(image_processor, tokenizer, **settings)


def _qwen_image(kind):
    """With one layer of one head, since the examples ask for 50 steps on a million pixels."""
    torch.manual_seed(0)
    parts = tiny_diffusion.qwen_image().components
    sizes = {"num_layers": 1, "num_attention_heads": 1}
    parts["transformer"] = parts["transformer"].from_config(parts["transformer"].config, **sizes)
    if kind:
        marks = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
        (tokenizer := parts["tokenizer"]).add_tokens(marks, special_tokens=True)
        parts["text_encoder"].resize_token_embeddings(len(tokenizer), mean_resizing=False)
        names = ("vision_start", "vision_end", "image", "video")
        ids = tokenizer.convert_tokens_to_ids(marks)
        parts["text_encoder"].config.update(
            {f"{name}_token_id": id for name, id in zip(names, ids, strict=True)}
        )
        parts["processor"] = Qwen2VLProcessor(
            transformers.Qwen2VLImageProcessorPil(max_pixels=112 * 112), tokenizer
        )
    return getattr(diffusers, f"QwenImage{kind}Pipeline")(**parts)


def _wan():
    """With two denoisers, as 2.2 has. Large patches make the examples' 40 steps short."""
    torch.manual_seed(0)
    parts = tiny_diffusion.wan().components
    first, sizes = parts["transformer"], {"num_layers": 1, "num_attention_heads": 1, "patch_size": (1, 4, 4)}
    parts |= {name: first.from_config(first.config, **sizes) for name in ("transformer", "transformer_2")}
    return diffusers.WanPipeline(**parts, boundary_ratio=0.875)


def _write_tts(folder, kind):
    config = tts_config.read(tiny_tts.write(folder, kind))
    codec = config.codec
    model = _random(
        {"talker": Talker(config), "speaker_encoder": SpeakerEncoder(config.model.speaker_encoder_config)}
    )
    _recite(
        model["talker.model.codec_embedding.weight"], model["talker.codec_head.weight"], [*CODES, 2150], 1e4
    )
    save_file(model, folder / "model.safetensors")
    parts = {"encoder": Mimi(codec), "decoder": Vocoder(codec.decoder_config, codec.output_sample_rate)}
    save_file(_random(parts), folder / "speech_tokenizer/model.safetensors")


def make_qwen3_recite(folder):
    tensors = _take_tensors(folder)
    for name in ("thinker.model.embed_tokens.weight", "thinker.lm_head.weight"):
        tensors[name] = torch.nn.functional.pad(
            tensors[name], (0, 0, 0, QWEN3_VOCABULARY - len(tensors[name]))
        )
    config = json.loads((folder / "config.json").read_text())
    config["thinker_config"]["text_config"]["vocab_size"] = QWEN3_VOCABULARY
    (folder / "config.json").write_text(json.dumps(config))
    _answer(tensors, tiny_qwen3_omni.EOS)
    _recite(
        tensors["talker.model.codec_embedding.weight"],
        tensors["talker.codec_head.weight"],
        [*CODES, 2150],
        1e4,
    )
    save_file(tensors, folder / "model.safetensors")


def _write_qwen2_5(folder):
    tensors = _take_tensors(tiny_qwen2_5_omni.write(folder))
    _answer(tensors, tiny_qwen2_5_omni.IDS["eos_token"])
    torch.nn.init.eye_(tensors["talker.thinker_to_talker_proj.weight"])
    _recite(
        tensors["talker.model.embed_tokens.weight"], tensors["talker.codec_head.weight"], [*CODES, 8294], 1e4
    )
    save_file(tensors, folder / "model.safetensors")


def _answer(tensors, end):
    """The small tokenizers give each byte its own value as id."""
    _recite(
        tensors["thinker.model.embed_tokens.weight"],
        tensors["thinker.lm_head.weight"],
        [*REPLY.encode(), end],
        1e2,
    )


def _recite(embedding, head, ids, scale):
    """Make each of `ids` predict the next, and any other token the first. The embeddings are `scale` long,
    so that they outweigh all that the layers and the stage before add."""
    embedding[:, 0] = scale
    for position, id in enumerate(ids[:-1], 1):
        embedding[id] = 0
        embedding[id, position] = scale
    for position, id in enumerate(ids):
        head[id] = 0
        head[id, position] = 50


def _random(modules):
    views = {
        f"{key}.{name}": view
        for key, module in modules.items()
        for name, view in stored_tensors(module).items()
    }
    return {name: random_values(name, view) for name, view in views.items()}


def _take_tensors(folder):
    """Read a checkpoint's tensors, and remove their files."""
    tensors = {
        name: t.clone() for file in folder.glob("*.safetensors") for name, t in load_file(file).items()
    }
    for file in folder.glob("*.safetensors*"):
        file.unlink()
    return tensors

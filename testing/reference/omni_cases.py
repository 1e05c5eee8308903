"""Prompts with media for both omni families, as Omni's requests and as Transformers' inputs.

`reference_inputs(folder, case)` can go straight into Transformers' `generate`.
"""

import contextlib
import functools
import importlib.util
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import msgspec
import numpy as np
import torch

from omni_core.request import Clip, Message, Part, Request, RgbImage, Video
from omni_models import qwen2_5_omni, qwen3_omni
from omni_models.qwen_thinker import config as configs

RATE = 16000
SMALL = {"min_pixels": 64 * 64, "max_pixels": 96 * 128}
"""By default a frame of a video is enlarged to 128 rows."""


def clip(seconds, seed):
    random = np.random.default_rng(seed)
    time = np.arange(round(seconds * RATE)) / RATE
    tone = np.sin(2 * np.pi * random.uniform(200, 900) * time * (1 + time))
    return Clip((0.3 * tone + 0.05 * random.standard_normal(len(time))).astype(np.float32), RATE)


def picture(height, width, seed):
    return RgbImage(video(1, height, width, seed).frames[0])


def video(frames, height, width, seed, sound=None, fps=2.0):
    """Coloured squares under noise, so that patches still differ after resizing."""
    random = np.random.default_rng(seed)
    squares = random.integers(200, size=(frames, height // 16 + 1, width // 16 + 1, 3))
    pixels = squares.repeat(16, 1).repeat(16, 2)[:, :height, :width]
    return Video((pixels + random.integers(56, size=pixels.shape)).astype(np.uint8), fps, sound)


@dataclass
class Case:
    turns: list
    """Pairs of a role and a list of texts, clips, pictures and videos."""
    options: dict = field(default_factory=dict)
    """`mm_processor_kwargs`."""

    def media(self, kind):
        return [item for _, content in self.turns for item in content if isinstance(item, kind)]

    @property
    def messages(self):
        kinds = {Clip: "audio", RgbImage: "image", Video: "video"}
        return [
            Message(role, [Part("text", i) if isinstance(i, str) else Part(kinds[type(i)]) for i in content])
            for role, content in self.turns
        ]

    @property
    def use_audio_in_video(self):
        return self.options.get("use_audio_in_video", False)

    @property
    def clips(self):
        """With the sound of videos, in the prompt's order, as Transformers and vLLM take them."""
        items = self.media((Clip, Video) if self.use_audio_in_video else Clip)
        return [item.sound if isinstance(item, Video) else item for item in items]


def ask(*content, **options):
    return Case([("system", ["Be kind."]), ("user", list(content))], options)


CASES = {
    "text": ask("What is a lighthouse for?"),
    "audio": ask(clip(2.347, 1), "Who is that?"),
    "image": ask(picture(90, 150, 2), "What is this?"),
    "video": ask(video(5, 70, 100, 3, fps=3.0), "What happens?", **SMALL),
    "video_with_sound": ask(
        video(10, 60, 90, 4, clip(4.6, 5)), "And here?", use_audio_in_video=True, **SMALL
    ),
    "mixed": ask(
        clip(0.613, 6),
        "and",
        video(6, 64, 64, 7, clip(2.2, 8)),
        picture(200, 120, 9),
        "then",
        video(4, 120, 160, 10, clip(2.505, 11)),
        "Compare them.",
        use_audio_in_video=True,
        **SMALL,
    ),
    "two_turns": Case(
        [
            ("system", ["Be kind."]),
            ("user", [picture(64, 96, 12), "What is this?"]),
            ("assistant", ["Some squares."]),
            ("user", ["Does it sound like", clip(1.2, 13), "?"]),
        ]
    ),
}
OTHER_IMAGE = ask(picture(90, 150, 14), "What is this?")
"""The same ids and positions as `CASES["image"]`."""


def thinker_config(folder):
    """The thinker's config of a checkpoint of either family."""
    kind = json.loads(Path(folder, "config.json").read_text())["model_type"]
    return configs.read(folder, folder, (qwen3_omni if kind.startswith("qwen3") else qwen2_5_omni).VARIANT)


def request(case, sampling, **fields):
    """`sampling` is a list with one entry for each numbered stage."""
    media = {"audio": case.media(Clip), "images": case.media(RgbImage), "videos": case.media(Video)}
    given = {"messages": case.messages, "mm_processor_kwargs": case.options, **media}
    return Request(sampling=sampling, **given | fields)


def reference_inputs(folder, case, tools=None):
    """What Transformers' processor makes of a case, with `use_audio_in_video`."""
    processor = reference_processor(Path(folder))
    turns = [{"role": m.role, "content": msgspec.to_builtins(m.content)} for m in case.messages]
    text = processor.apply_chat_template(turns, tools=tools, add_generation_prompt=True, tokenize=False)
    videos = case.media(Video)
    sizes = {name: case.options[name] for name in ("min_pixels", "max_pixels") if name in case.options}
    (fps,) = {case.options.get("fps", video.fps) for video in videos} or {2.0}  # It takes one for all.
    with _torchvision():
        inputs = processor(
            text=text,
            audio=[clip.samples for clip in case.clips] or None,
            images=[picture.pixels for picture in case.media(RgbImage)] or None,
            videos=[video.frames for video in videos] or None,
            return_tensors="pt",
            use_audio_in_video=case.use_audio_in_video,
            fps=fps,
            cap_pixels_per_frame=False,
            input_data_format="channels_last",
            **sizes,
        )
    return {**inputs, "use_audio_in_video": case.use_audio_in_video}


@functools.cache
def reference_processor(folder):
    import transformers
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    name = json.loads((folder / "preprocessor_config.json").read_text())["processor_class"]
    kind = getattr(transformers, name)
    with _torchvision():
        videos = importlib.import_module("transformers.models.qwen2_vl.video_processing_qwen2_vl")
    # The check looks the video processor's base class up by a name that needs torchvision.
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(
            Qwen2VLImageProcessorPil.from_pretrained(folder),
            videos.Qwen2VLVideoProcessor.from_pretrained(folder),
            transformers.WhisperFeatureExtractor.from_pretrained(folder),
            transformers.Qwen2Tokenizer.from_pretrained(folder),
            json.loads((folder / "chat_template.json").read_text())["chat_template"],
        )


@contextlib.contextmanager
def _torchvision():
    """Where torchvision is missing, gives Transformers' video processor the three functions that it calls."""
    from transformers import image_processing_backends, video_processing_utils

    if importlib.util.find_spec("torchvision"):
        yield
        return

    def resize(frames, size, interpolation, antialias):
        flat = torch.nn.functional.interpolate(
            frames.flatten(0, -4), size, mode=interpolation, antialias=antialias
        )
        return flat.unflatten(0, frames.shape[:-3])

    functional = SimpleNamespace(
        resize=resize,
        normalize=lambda frames, mean, std: (frames - mean[:, None, None]) / std[:, None, None],
        grayscale_to_rgb=lambda frames: frames,
        InterpolationMode=SimpleNamespace(LANCZOS="lanczos"),
    )
    package = SimpleNamespace(transforms=SimpleNamespace(v2=SimpleNamespace(functional=functional)))
    modules = {"torchvision": package, "torchvision.transforms.v2.functional": functional}
    sys.modules.update(modules)
    try:
        with (
            mock.patch.object(video_processing_utils, "tvF", functional, create=True),
            mock.patch.multiple(
                image_processing_backends,
                tvF=functional,
                pil_torch_interpolation_mapping={3: "bicubic"},
                create=True,
            ),
        ):
            yield
    finally:
        for name in modules:
            del sys.modules[name]

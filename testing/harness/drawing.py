"""Requests to a diffusion stage in this process, and the direct calls that they must equal."""

import diffusers
import numpy as np
import PIL.Image
import torch

from omni_core import Deployment, SamplingParams, StageOptions
from omni_core.outputs import Frames, Image
from omni_core.request import Diffusion, Request, RgbImage
from omni_core.stage import Job
from testing.harness.stages import Chain, drive, notices


def picture(seed=0, height=32, width=48):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def request(prompt="a red fox", images=(), **fields):
    diffusion = Diffusion(prompt=prompt, **{"seed": 1} | fields)
    return Request(sampling=[SamplingParams()], diffusion=diffusion, images=[*map(RgbImage, images)])


class Studio(Chain):
    def __init__(self, folder, **options):
        deployment = Deployment(defaults=StageOptions(**{"device": "cpu"} | options), enable_sleep_mode=True)
        with torch.inference_mode():
            super().__init__(folder, deployment)
        [self.stage], self._ids = self.stages.values(), iter(range(10**9))

    def job(self, *given, **fields):
        return Job(next(self._ids), self.processor.plan(request(*given, **fields), {}).legs[0].input)

    def draw(self, *given, **fields):
        drive(self.stage, [job := self.job(*given, **fields)])
        return pixels(job)


def pixels(job):
    for error in notices(job, Exception):
        raise error
    return np.stack([one.pixels for one in notices(job, Image | Frames)])


def load(folder, kind=None, **settings):
    pipeline = getattr(diffusers, kind or "DiffusionPipeline").from_pretrained(folder, **settings)
    pipeline.set_progress_bar_config(disable=True)
    # Tensors that are mapped from a file lie at odd addresses, where a CPU's products sum in another order.
    for part in pipeline.components.values():
        for tensor in part.parameters() if isinstance(part, torch.nn.Module) else ():
            tensor.data = tensor.data.clone()
    return pipeline


def direct(pipeline, prompt="a red fox", images=(), seed=1, **arguments):
    """The pixels of the library's own PIL images."""
    if images := [*map(PIL.Image.fromarray, images)]:
        arguments["image"] = images if len(images) > 1 else images[0]
    generator = torch.Generator().manual_seed(seed)
    return np.array(pipeline(prompt=prompt, generator=generator, output_type="pil", **arguments)[0])


def assert_rounds_alike(got, expected):
    """For sums in another order, as in a batch: a value that lies at a half may round the other way."""
    errors = np.abs(got.astype(int) - expected)
    assert got.shape == expected.shape and errors.max() <= 1 and errors.mean() < 0.01

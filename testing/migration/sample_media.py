"""Local files in place of the samples that `vllm.assets` downloads."""

import os
from pathlib import Path

from PIL import Image

from omni_entrypoints import load_audio, video_to_ndarrays

FOLDER, URL = Path(os.environ["SAMPLE_MEDIA_FOLDER"]), os.environ["SAMPLE_MEDIA_URL"]


class AudioAsset:
    def __init__(self, name):
        self.url = f"{URL}/sample.ogg"
        self.audio_and_sample_rate = load_audio(FOLDER / "sample.ogg", sr=None)


class ImageAsset:
    def __init__(self, name):
        self.pil_image = Image.open(FOLDER / "sample.jpg")


class VideoAsset:
    def __init__(self, name, num_frames=-1):
        self.np_ndarrays = video_to_ndarrays(FOLDER / "sample.mp4", num_frames)

    def get_audio(self, sampling_rate=None):
        """The samples without their rate, as vLLM gives them."""
        return load_audio(FOLDER / "sample.mp4", sr=sampling_rate)[0]

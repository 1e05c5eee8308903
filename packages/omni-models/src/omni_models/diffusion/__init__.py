"""Any pipeline of the diffusers library that makes images or video."""

from importlib.util import find_spec
from pathlib import Path

from omni_core.deployment import IMAGE_KEYS, Deployment
from omni_core.errors import ConfigError
from omni_core.hub import fetch
from omni_core.pipeline import Family, Files, Pipeline, StageSpec, deferred
from omni_models.diffusion.index import INDEX, VARIANTS, Index, patterns, weight_files
from omni_models.diffusion.messages import Drawing
from omni_models.diffusion.signature import Signature
from omni_models.processing.validate import refuse_media_options

__all__ = ["family"]

STAGE = "diffusion"
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
"""Configs and tokenizers."""


class Diffusers(Family):
    def fetch(self, model: str, deployment: Deployment) -> Files:
        """Only the parts that the index names, and one copy of their weights."""
        if not all(map(find_spec, ("diffusers", "accelerate", "greenlet"))):
            raise ConfigError(
                f"{model!r} is a diffusers pipeline, which needs an extra. In Omni's source folder, run: pip "
                'install ./packages/omni-connectors ./packages/omni-core "./packages/omni-models[diffusers]"'
            )
        refuse_media_options(deployment)
        if deployment.tokenizer:
            raise ConfigError(
                "A diffusers pipeline has its own tokenizers. Leave tokenizer out.", "tokenizer"
            )
        index = Index.read(fetch(model, [INDEX], deployment.revision))
        wanted = [INDEX, *(f"{part}/{file}" for part in index.parts for file in SMALL_FILES)]
        files = {"model": fetch(model, wanted, deployment.revision)}
        # These refuse a model before its weights are downloaded.
        Index.read(files["model"]).check_configs()
        self.pipeline(files, deployment)
        lacking = [] if deployment.options(STAGE, 0).load_format == "dummy" else index.networks
        for variant in VARIANTS:
            if lacking:
                wanted += [f"{part}/{file}" for part in lacking for file in patterns(variant)]
                files["model"] = fetch(model, wanted, deployment.revision)
                lacking = [part for part in lacking if not weight_files(Path(files["model"], part))]
        if lacking:
            raise ConfigError(
                f"{model!r} has no safetensors files for its {lacking[0]}, and Omni reads no pickled "
                "weights. Save it again with save_pretrained(), or use load_format='dummy' for random ones."
            )
        return files

    def pipeline(self, files: Files, deployment: Deployment) -> Pipeline:
        signature = Signature(Index.read(files["model"]), deployment.options(STAGE, 0))
        stage = StageSpec(
            name=STAGE,
            build=deferred("omni_models.diffusion.model:build", signature),
            input=Drawing,
            output="video" if signature.makes_video else "image",
            options=IMAGE_KEYS,
        )
        return Pipeline(
            stages=(stage,),
            processor=deferred("omni_models.diffusion.processor:DiffusionProcessor", signature, stage),
            imaging=signature.imaging,
            accepts={"diffusion", "images", "videos"},
        )


family = Diffusers()

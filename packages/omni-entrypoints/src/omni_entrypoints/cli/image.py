"""`omni image`."""

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from omni_core import ConfigError
from omni_entrypoints.cli import flags, signals
from omni_entrypoints.cli.logs import log_to_stderr
from omni_entrypoints.cli.speak.drafts import check_output, replacing

if TYPE_CHECKING:
    from omni_core.request import Request
    from omni_entrypoints.engine.engine import Engine

DEFAULT_MODEL = "black-forest-labs/FLUX.2-klein-4B"
FORMATS = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp", ".mp4": "mp4"}
OUTPUT_HELP = "A .png, .jpg, .webp or .mp4 file. Several are numbered: out-1.png, out-2.png."
MAX_COUNT = 10
QUALITY = 95


@flags.with_engine_flags
def image(
    prompt: Annotated[str, Argument(help="What to make, or what to change.")],
    *,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help=OUTPUT_HELP)],
    model: Annotated[str, Option(help=flags.MODEL_HELP)] = DEFAULT_MODEL,
    image: Annotated[
        list[str] | None, Option("--image", "-i", metavar="FILE", help="One to edit or animate. Repeatable.")
    ] = None,
    mask: Annotated[
        str | None, Option(metavar="FILE", help="Transparent, or else white, where to repaint.")
    ] = None,
    size: Annotated[str | None, Option(metavar="WIDTHxHEIGHT", help="The model's own by default.")] = None,
    count: Annotated[int, Option("--count", "-n", min=1, max=MAX_COUNT, help="How many to make.")] = 1,
    steps: Annotated[int | None, Option(help="Denoising steps.")] = None,
    guidance_scale: Annotated[float | None, Option(help="How closely to follow the prompt.")] = None,
    true_cfg_scale: Annotated[float | None, Option(help="The same, against --negative-prompt.")] = None,
    negative_prompt: Annotated[str | None, Option(help="What to avoid.")] = None,
    strength: Annotated[float | None, Option(help="How much of --image to change, from 0 to 1.")] = None,
    seed: Annotated[int | None, Option(help="Drawn and printed by default.")] = None,
    frames: Annotated[int | None, Option(help="A video's length.")] = None,
    seconds: Annotated[float | None, Option(help="A video's length, in place of --frames.")] = None,
    fps: Annotated[float | None, Option(help="A video's frames a second.")] = None,
    keywords: dict[str, Any],
) -> None:
    """Make or edit images, or make a video."""
    import asyncio

    from omni_core.orchestrator.plan.spec import EngineSpec
    from omni_core.request import Lora
    from omni_entrypoints.config.options import translate
    from omni_entrypoints.config.resolve import fit
    from omni_entrypoints.engine import progress
    from omni_entrypoints.engine.engine import Engine
    from omni_entrypoints.images.mask import Mask
    from omni_entrypoints.images.request import joined, read_size, require_imaging, to_request
    from omni_entrypoints.inputs.media.loader import Item, Loader

    log_to_stderr(logging.WARNING)
    if not (format := FORMATS.get(output.suffix.lower())):
        raise ConfigError(
            f"Cannot tell the format of {str(output)!r:.200}: end its name in {', '.join(FORMATS)}."
        )
    numbered = [output.with_stem(f"{output.stem}-{number + 1}") for number in range(count)]
    for path in (paths := numbered if count > 1 else [output]):
        check_output(path, [*(image or ()), mask])
    given = {
        "prompt": prompt,
        "negative_prompt": negative_prompt,
        "num_outputs_per_prompt": count,
        "num_inference_steps": steps,
        "guidance_scale": guidance_scale,
        "true_cfg_scale": true_cfg_scale,
        "strength": strength,
        "seed": seed,
        "num_frames": frames,
        "seconds": seconds,
        "fps": fps,
    }
    values, (deployment, options) = joined(given, read_size(size)), translate(keywords)
    # The request is checked against the model's configs, before its weights are fetched.
    with progress.downloads():
        pipeline = EngineSpec.fetch(model, deployment, partial(fit, model, options), weights=False).pipeline
    require_imaging(pipeline, "video" if format == "mp4" else "image")
    items = [Item("image", file, f"--image {file!r:.200}") for file in image or ()]
    repainted = None if mask is None else Mask(mask, "--mask", by_alpha=True)
    request = asyncio.run(to_request(pipeline, Loader(deployment), values, items, repainted))
    pipeline.processor().plan(request, {})
    if len(options.lora_modules) > 1:
        raise ConfigError("An image takes one adapter. Give only one, as --lora-path.")
    request.lora = next((Lora(module.name) for module in options.lora_modules), None)
    engine = Engine(model, deployment, options)
    try:
        files, drawn = asyncio.run(_make(engine, request, format))
        for path, data in zip(paths, files, strict=True):
            with replacing(path) as draft:
                draft.write(data)
            print(f"{path} (seed {drawn})", flush=True)
    finally:
        with signals.deferred():
            engine.close()


async def _make(engine: "Engine", request: "Request", format: Any) -> tuple[list[bytes], int | None]:
    """The files, and their seed."""
    from omni_entrypoints.engine import progress
    from omni_entrypoints.images.files import image_file, video_file
    from omni_entrypoints.images.result import finish

    with progress.shares("Generating", 1, True) as show, engine.call() as call:
        await call.start(request, python_api=True)
        result = await finish(call, lambda done: show(0, done.step / done.steps))
    files = [await image_file(one, format, QUALITY) for one in result.images]
    return files + [await video_file(one) for one in result.videos], result.seed

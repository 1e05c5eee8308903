"""What a model takes and makes. Only its processor knows, so that plans a small request of each kind."""

from typing import Any

import numpy as np

from omni_core import InvalidRequestError
from omni_core.request import Clip, Message, Part, Request, RgbImage, Speech, Video
from omni_entrypoints.engine.engine import Engine


def abilities(engine: Engine) -> dict[str, Any]:
    def accepts(**fields: Any) -> bool:
        try:
            engine.orchestrator.plan(Request(sampling=engine.default_sampling_params_list, **fields))
        except InvalidRequestError:
            return False
        return True

    def answers(*parts: Part, modalities: tuple[str, ...] = ("text",), **media: Any) -> bool:
        message = Message("user", [*parts, Part("text", "Hello.")])
        return accepts(messages=[message], modalities=list(modalities), **media)

    def reads(**fields: Any) -> bool:
        return accepts(speech=Speech(text="Hello.", **fields))

    tone = Clip(np.sin(np.arange(32000, dtype=np.float32) / 10) / 2, 16000)
    frames = np.zeros((2, 32, 32, 3), np.uint8)
    takes = {
        "text": answers(),
        "audio": answers(Part("audio"), audio=[tone]),
        "image": answers(Part("image"), images=[RgbImage(frames[0])]),
        "video": answers(Part("video"), videos=[Video(frames)]),
    }
    makes = {"text": takes["text"], "audio": answers(modalities=("text", "audio"))}
    instructed, clones = reads(instructions="Calmly."), reads(ref_audio=tone, x_vector_only_mode=True)
    return {
        "takes": [kind for kind in takes if takes[kind]],
        "makes": [kind for kind in makes if makes[kind]],
        "reads_aloud": instructed or clones or reads(),
        "instructions": instructed,
        "clones": clones,
        "sample_rate": engine.pipeline.sample_rate,
    } | ({"system_prompt": prompt} if (prompt := engine.pipeline.system_prompt) else {})

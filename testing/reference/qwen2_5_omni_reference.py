"""What Transformers makes of a prompt or of codes with Qwen2.5-Omni, greedily and from Omni's noise."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from omni_models.qwen2_5_omni.utterance import noise
from testing.reference import omni_cases

SEED = 42
CODEBOOK = 8194
PAST_THE_TABLE = [id for id in range(CODEBOOK, 8448) if id not in (8292, 8294)]


class Answer(NamedTuple):
    tokens: list
    codes: np.ndarray
    waveform: np.ndarray
    logits: np.ndarray | None = None


class Reference:
    def __init__(self, folder):
        from transformers import Qwen2_5OmniForConditionalGeneration

        self.folder, self.model = folder, Qwen2_5OmniForConditionalGeneration.from_pretrained(folder)

    @torch.inference_mode()
    def answer(self, case, tokens, codes, voice="Chelsie"):
        inputs, logits, spoken = omni_cases.reference_inputs(self.folder, case), [], []
        # It would hand pixels to the talker too, which refuses them.
        inputs = {"thinker_" * name.startswith("pixel") + name: value for name, value in inputs.items()}

        def mask(_, scores):
            """The reference would sample these too, and then fail in the DiT."""
            return scores.index_fill(1, torch.tensor(PAST_THE_TABLE), float("-inf"))

        with (
            self.model.talker.codec_head.register_forward_hook(lambda _, __, out: logits.append(out[0, -1])),
            self.model.token2wav.register_forward_pre_hook(lambda _, given: spoken.append(given[0][0])),
            _our_noise(),
        ):
            ids, waveform = self.model.generate(
                **inputs,
                speaker=voice,
                thinker_max_new_tokens=tokens + 1,  # It never speaks the last one.
                thinker_repetition_penalty=1.1,
                talker_max_new_tokens=codes,
                talker_do_sample=False,
                talker_logits_processor=[mask],
            )
        reply = ids[0, inputs["input_ids"].shape[1] :].tolist()[:tokens]
        return Answer(reply, spoken[0].numpy(), waveform.numpy(), torch.stack(logits).numpy())

    @torch.inference_mode()
    def decode(self, codes, voice="Chelsie"):
        own = self.model.speaker_map[voice]
        with _our_noise():
            return self.model.token2wav(torch.from_numpy(codes)[None], own["cond"], own["ref_mel"]).numpy()


@contextmanager
def _our_noise():
    def randn(shape, **_):
        blocks = [noise(SEED, block, (24, 80)) for block in range(shape[1] // 24 + 1)]
        return torch.from_numpy(np.concatenate(blocks)[None, : shape[1]])

    with mock.patch("torch.randn", randn):
        yield

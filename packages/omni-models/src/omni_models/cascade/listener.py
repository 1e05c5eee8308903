"""Whisper, one window at a time."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperModel

from omni_core.errors import InvalidRequestError
from omni_core.hub import read_config
from omni_core.outputs import Text
from omni_core.runners.oneshot import Items, OneShotModel
from omni_core.stage import Job, StageContext
from omni_core.weights import Checkpoint, load_model
from omni_models.cascade.messages import LISTENER_RATE
from omni_models.text.messages import Words
from omni_models.text.vocabulary import Vocabulary

NO_SPEECH = 0.6
"""A window is passed over when Whisper gives its no-speech token more than this probability."""


class Tokens(msgspec.Struct):
    """From generation_config.json. An English-only model has no languages and no tasks."""

    decoder_start_token_id: int
    eos_token_id: int
    no_timestamps_token_id: int
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    lang_to_id: dict[str, int] = {}
    task_to_id: dict[str, int] = {}


class Window(NamedTuple):
    samples: np.ndarray
    language: str | None


class Windows(Items):
    def begin(self) -> Iterable[Window]:
        return [Window(samples, self.job.input.language) for samples in self.job.input.windows]


class Listener(OneShotModel):
    """Decodes greedily by itself: `generate` would run the encoder again to find the language, and once more
    to judge whether there is speech."""

    def __init__(self, folder: str, context: StageContext) -> None:
        config = WhisperConfig.from_pretrained(folder)
        checkpoint = Checkpoint(
            folder, "model.", tied={"proj_out.weight": "model.decoder.embed_tokens.weight"}
        )
        self._model = load_model(lambda: WhisperModel(config), checkpoint, context)
        self._features = WhisperFeatureExtractor.from_pretrained(folder)
        self._tokens = read_config(Path(folder, "generation_config.json"), Tokens)
        self._vocabulary = Vocabulary(Path(folder))

    def items(self, job: Job) -> Items:
        return Windows(job)

    def largest_item(self) -> Window:
        return Window(np.zeros(0, np.float32), None)  # Every window is padded to the same length.

    def run(self, item: Window) -> str:
        tokens, model = self._tokens, self._model
        # An English-only model lists no languages.
        known = tokens.lang_to_id or ["<|en|>"]
        if item.language is not None and f"<|{item.language}|>" not in known:
            codes = ", ".join(sorted(token.strip("<|>") for token in known))
            raise InvalidRequestError(
                f"The listener has no language {item.language!r:.40}. Choose one of: {codes}.", "language"
            )
        features = self._features(item.samples, sampling_rate=LISTENER_RATE, return_tensors="pt")
        sound = model.encoder(features.input_features.to(model.device, model.dtype)).last_hidden_state
        cache = None

        def step(ids: list[int]) -> torch.Tensor:
            """Logits `[vocab]` for the token after `ids`."""
            nonlocal cache
            inputs = torch.tensor([ids], device=model.device)
            out = model.decoder(inputs, encoder_hidden_states=sound, past_key_values=cache, use_cache=True)
            cache = out.past_key_values
            return (model.decoder.embed_tokens.weight @ out.last_hidden_state[0, -1]).float()

        logits = step([tokens.decoder_start_token_id])
        if not len(item.samples) or logits.softmax(0)[tokens.no_timestamps_token_id - 1] > NO_SPEECH:
            return ""
        new = [tokens.no_timestamps_token_id]
        if languages := list(tokens.lang_to_id.values()):
            detected = languages[int(logits[languages].argmax())]
            language = tokens.lang_to_id[f"<|{item.language}|>"] if item.language else detected
            new = [language, tokens.task_to_id["transcribe"], *new]
        heard: list[int] = []
        for _ in range(model.config.max_target_positions - len(new)):
            logits = step(new)
            logits[tokens.suppress_tokens + ([] if heard else tokens.begin_suppress_tokens)] = -torch.inf
            # Only control tokens and timestamps come after the end token.
            new = [int(logits[: tokens.eos_token_id + 1].argmax())]
            if new == [tokens.eos_token_id]:
                return self._vocabulary.decode(heard).strip()
            heard += new
        raise InvalidRequestError(
            "The listener could not make out the speech in the audio. Send a clearer recording.", "audio"
        )

    def deliver(self, job: Job, result: str) -> None:
        if any(character.isalnum() for character in result):
            job.send(Words(result))
            job.output(Text(f" {result}"))

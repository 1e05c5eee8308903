"""The listener: a recogniser's stages, nested in one. It hears all pieces of a request's clips at once."""

from omni_core.cache import ByteCache
from omni_core.deployment import Deployment
from omni_core.outputs import Text
from omni_core.pipeline import Pipeline
from omni_core.runners.nested import NestedRunner, Script
from omni_core.stage import Job, StageContext
from omni_models.cascade.messages import ListenerInput
from omni_models.cascade.nesting import inner_stages, typed
from omni_models.text.messages import TextChunk

THINKER_LIMITS = ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes")
"""Settings that mean the thinker when they are given for all stages."""
KEPT_BYTES = 8 << 20
"""Room for the words of 8,192 pieces. A chat sends its earlier turns' clips with every request."""


class Listener(NestedRunner):
    def __init__(self, recogniser: Pipeline, deployment: Deployment, context: StageContext) -> None:
        options, defaults = context.options, deployment.defaults
        shared = [key for key in THINKER_LIMITS if getattr(options, key) == getattr(defaults, key)]
        super().__init__(context, inner_stages(recogniser, context, shared), self._listen)
        self._recogniser = recogniser
        self._words = ByteCache(min(KEPT_BYTES, int(deployment.mm_processor_cache_gb * 2**30)))

    def reset_cache(self) -> None:
        super().reset_cache()
        self._words = ByteCache(self._words.limit)  # Requests under way fill the old one.

    def _listen(self, job: Job) -> Script[None]:
        heard: ListenerInput = job.input
        cache, keys = self._words, [(job.cache_salt, digest) for digest in heard.digests]
        texts = [*map(cache.get, keys)] or [None] * len(heard.pieces)
        new = [at for at, text in enumerate(texts) if text is None]
        outcomes = yield [typed(self._recogniser, heard.pieces[at]) for at in new]
        for at, (chunks, _) in zip(new, outcomes, strict=True):
            for chunk in chunks:
                job.output(chunk)
            texts[at] = "".join(chunk.text for chunk in chunks if isinstance(chunk, Text)).strip()
            if keys:
                cache.put(keys[at], texts[at])
        for clip, text in zip(heard.clips, texts, strict=True):
            if text and any(character.isalnum() for character in text):
                job.send(TextChunk(text, clip))
        ends = [outcome.finished for outcome in outcomes]
        job.finish(
            "length" if any(end.reason == "length" for end in ends) else "stop",
            tokens_in=sum(end.tokens_in for end in ends),
            tokens_out=sum(end.tokens_out for end in ends),
        )


def build(recogniser: Pipeline, deployment: Deployment, context: StageContext) -> Listener:
    return Listener(recogniser, deployment, context)

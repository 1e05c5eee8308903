"""What grammars and the other sampling options cost, to their own requests and to the others in the batch."""

import gc
import itertools
import json
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.direct import Stages, notices
from benchmarks.harness import Rows
from benchmarks.setting import TTS, Run
from benchmarks.voice_agent import SMALL_THINKER, THINKER
from omni_core.outputs import Text
from omni_core.sampling import StructuredOutputsParams
from omni_core.stage import Job
from omni_models.processing.vocabulary import read_byte_pairs

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "born": {"type": "string", "format": "date"},
        "role": {"enum": ["admin", "user", "guest"]},
    },
    "required": ["name", "age", "born", "role"],
    "additionalProperties": False,
}
JSON = {
    "structured_outputs": StructuredOutputsParams(
        json={"type": "array", "items": PERSON, "minItems": 99}
    ).checked()
}
BIASED = {"logit_bias": dict.fromkeys(range(300), 1.0), "allowed_token_ids": list(range(50_000))}
BAD_WORDS = {"bad_words": [f"word {n}" for n in range(100)]}
PROMPT_TOKENS, SCORED_TOKENS = 16, 1000


def costs(run: Run) -> Rows:
    with torch.inference_mode():
        load, busy = Load(run), run.sizes.busy
        load.rates([{}] * busy)
        yield "first_grammar", load.first_grammar()
        batches = {
            "plain-1": [{}],
            "json-1": [JSON],
            "plain": [{}] * busy,
            "one-json": [JSON, *[{}] * (busy - 1)],
            "half-json": [JSON, {}] * (busy // 2),
            "json": [JSON] * busy,
            "biased": [BIASED] * busy,
            "bad-words": [BAD_WORDS] * busy,
        }
        for name, batch in batches.items():
            yield name, load.rates(batch)
        load.prefill_ms(5)
        yield "prefill_ms", {"plain": load.prefill_ms(None), "prompt_logprobs": load.prefill_ms(5)}


class Load:
    """A thinker of Qwen3 4B's size, stepped as a worker steps it."""

    def __init__(self, run: Run, **sizes: int) -> None:
        self._tokens, self._numbers = run.sizes.text_tokens, itertools.count()
        folder = _write_thinker(run, sizes)
        self._stages = Stages(
            str(folder), run.device, run.sizes.busy, SCORED_TOKENS + 24, load_format="dummy"
        )
        self.stage, _ = self._stages.start("thinker")
        gc.freeze()  # As in a worker.

    def rates(self, batch: list[dict[str, Any]]) -> dict[str, float]:
        """Each kind of request's mean time between two tokens, and the steps that the batch took."""
        jobs, steps = [self.job(options) for options in batch], self.stage.usage().steps
        times = self.serve(jobs)
        figures: dict[str, float] = {"steps": self.stage.usage().steps - steps}
        for kind, has_options in (("plain", False), ("constrained", True)):
            own = [
                times[job] for job, options in zip(jobs, batch, strict=True) if bool(options) == has_options
            ]
            if own:
                gaps = [(each[-1] - each[0]) / (len(each) - 1) for each in own]
                figures[f"{kind}_token_ms"] = round(1000 * sum(gaps) / len(gaps), 3)
        return figures

    def first_grammar(self) -> dict[str, float]:
        """The first token of the request that starts the grammar process, and another's longest gap."""
        plain, first = self.job({"max_tokens": 15 * self._tokens}), self.job(JSON)
        began = time.monotonic()
        times = self.serve([plain, first], until=first)
        gap = max((b - a for a, b in itertools.pairwise(times[plain])), default=0)
        return {"seconds": round(times[first][0] - began, 2), "longest_gap_ms": round(1000 * gap, 1)}

    def prefill_ms(self, top: int | None) -> float:
        job, began = self.job({"prompt_logprobs": top, "max_tokens": 1}, SCORED_TOKENS), time.monotonic()
        return round(1000 * (self.serve([job])[job][0] - began), 1)

    def job(self, options: dict[str, Any], prompt_tokens: int = PROMPT_TOKENS) -> Job:
        number = next(self._numbers)
        sampling = {"temperature": 1.0, "seed": number, "max_tokens": self._tokens, "ignore_eos": True}
        prompt = [number % 256, number // 256, *[5] * (prompt_tokens - 2)]
        [leg] = self._stages.plan(sampling | options, prompt_token_ids=prompt)
        assert leg.sampling
        return Job(number, leg.input, leg.sampling)

    def serve(self, jobs: list[Job], until: Job | None = None) -> dict[Job, list[float]]:
        """When each job's tokens came. With `until`, it stops at that job's first."""
        stage, outbox, times = self.stage, list[Any](), {job: list[float]() for job in jobs}
        for job in jobs:
            job.outbox = outbox
            stage.add(job)
        seen = 0
        while (is_busy := stage.collect()) or stage.deadline() is not None or seen < len(outbox):
            for job, notice in outbox[seen:]:
                if isinstance(notice, Text) and notice.token_ids:
                    times[job].append(time.monotonic())
            seen = len(outbox)
            for job in jobs if until and times[until] else ():
                stage.abort(job.id)
            if stage.deadline() is not None:
                stage.launch()
            elif is_busy:
                time.sleep(0.00005)
        notices(jobs[0], Text)
        return times


def _write_thinker(run: Run, sizes: dict[str, int]) -> Path:
    tokenizer, folder = read_byte_pairs(Path(run.folder(TTS))), run.scratch / "constrained"
    tokenizer.add_special_tokens(["<|im_end|>"])
    small = SMALL_THINKER | {"vocab_size": max(tokenizer.get_vocab_size(), 50_000)} if run.quick else {}
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = THINKER | small | sizes | {"eos_token_id": tokenizer.token_to_id("<|im_end|>")}
    (folder / "config.json").write_text(json.dumps(config))
    return folder

"""The autoregressive runner against Transformers' batched `generate`, on the CPU.

Both run in this process, in turns, with the same prompts, token counts, dtype and threads.
"""

import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.direct import Stages, add, finish, notices
from benchmarks.harness import Rows
from benchmarks.setting import SMOLLM2, Run
from omni_core.outputs import Text
from omni_entrypoints.bench.texts import text

BATCH, CONTEXT = 16, 256
Generate = Callable[[list[list[int]], int], list[list[int]]]


def _ours() -> Generate:
    stages = Stages(SMOLLM2, "cpu", BATCH, CONTEXT, dtype="float32")
    thinker, _ = stages.start("thinker")

    def generate(prompts: list[list[int]], tokens: int) -> list[list[int]]:
        greedy = {"temperature": 0.0, "max_tokens": tokens, "min_tokens": tokens}
        jobs = add(thinker, [stages.plan(greedy, prompt_token_ids=ids)[0] for ids in prompts])
        finish(thinker)
        return [[token for piece in notices(job, Text) for token in piece.token_ids] for job in jobs]

    return generate


def _transformers(tokenizer: AutoTokenizer) -> Generate:
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)

    def generate(prompts: list[list[int]], tokens: int) -> list[list[int]]:
        batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        written = model.generate(**batch, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
        return written[:, batch["input_ids"].shape[1] :].tolist()

    return generate


@torch.inference_mode()
def against_transformers(run: Run) -> Rows:
    tokenizer, tokens = AutoTokenizer.from_pretrained(SMOLLM2), run.sizes.text_tokens
    systems = {"omni": _ours(), "transformers": _transformers(tokenizer)}
    wall: dict[str, list[float]] = {name: [] for name in systems}
    cpu: dict[str, list[float]] = {name: [] for name in systems}
    for generate in systems.values():
        generate([[1, 2]] * BATCH, 2)
    equal, rounds = 0, run.sizes.rounds // 2
    for number in range(rounds):
        # All of one length, so that Transformers computes no padding.
        prompts = [tokenizer.encode(text(number, n))[: tokens // 2] for n in range(BATCH)]
        answers = []
        for name, generate in systems.items():
            began = time.perf_counter(), time.process_time()
            answers.append(generate(prompts, tokens))
            wall[name].append(time.perf_counter() - began[0])
            cpu[name].append(time.process_time() - began[1])
            if [len(answer) for answer in answers[-1]] != [tokens] * BATCH:
                raise RuntimeError(f"{name} did not write {tokens} tokens for each prompt")
        equal += sum(ours == theirs for ours, theirs in zip(*answers, strict=True))
    yield "setting", {"prompt_tokens": len(prompts[0]), "tokens": tokens, "threads": torch.get_num_threads()}
    yield "equal_answers", f"{equal} of {rounds * BATCH}"
    yield "tokens_a_second", {name: [BATCH * tokens / one for one in times] for name, times in wall.items()}
    for name, times in (("ratio", wall), ("ratio_by_cpu_time", cpu)):
        yield name, statistics.median(theirs / ours for ours, theirs in zip(*times.values(), strict=True))

"""The thinker against Transformers, in fp32."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from omni_core import ConfigError, Deployment, SamplingParams, StageOptions
from omni_core.outputs import Finished, Text
from omni_core.stage import Job
from omni_models.text import family
from omni_models.text.messages import ThinkerInput
from testing.checkpoints import tiny_text
from testing.harness import stages

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW = 20
STORY = (
    "The lighthouse keeper climbed the stairs every evening at six, trimmed the wick, and wrote the weather"
    " in a green book. In forty years he had seen three wrecks, a whale that stayed a week, and one winter "
    "when the harbour froze so hard that the baker drove his cart across it. His daughter, who had left for"
    " the city at nineteen, sent him a letter each month with news of trams, theatres and the price of "
    "coal. He answered every one, though he seldom had more to report than the wind."
)


def start(model, tokenizer=None, **options):
    deployment = Deployment(tokenizer=tokenizer, defaults=StageOptions(**options))
    (spec,) = family.pipeline(family.fetch(str(model), deployment), deployment).stages
    return stages.start(spec, **{"max_model_len": 256, **options})


def run(stage, prompts, **sampling):
    params = SamplingParams(**{"temperature": 0, "max_tokens": NEW, **sampling})
    jobs = [Job(number, ThinkerInput(ids=prompt), params) for number, prompt in enumerate(prompts)]
    stages.drive(stage, jobs)
    assert [stages.notices(job, Exception) for job in jobs] == [[]] * len(jobs)
    assert stage.usage().requests == stage.usage().blocks == 0
    return jobs


def tokens(jobs):
    return [[token for chunk in stages.notices(job, Text) for token in chunk.token_ids] for job in jobs]


def text(job):
    return "".join(chunk.text for chunk in stages.notices(job, Text))


def greedy(model, prompt, new=NEW, **settings):
    ids = torch.tensor([prompt])
    out = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=new, **settings
    )
    return out[0, len(prompt) :].tolist()


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


@pytest.fixture(scope="module")
def prompts(tokenizer):
    """Lengths on both sides of a cache block's edge. No two begin alike; the last is answered in full."""
    story = tokenizer.encode(STORY)
    lengths = [1, 2, 5, 9, 15, 16, 17, 23, 31, 32, 33, 40, 48, 64, 85]
    question = [{"role": "user", "content": "What is the capital of France?"}]
    chat = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
    return [story[start : start + length] for start, length in enumerate(lengths)] + [chat]


@pytest.fixture(scope="module")
def expected(reference, tokenizer, prompts):
    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    rows = reference.generate(**batch, do_sample=False, max_new_tokens=NEW)[:, batch.input_ids.shape[1] :]
    end = tokenizer.eos_token_id
    return [row[: row.index(end) + 1] if end in row else row for row in rows.tolist()]


@pytest.fixture(scope="module")
def started():
    return start(SMOL, max_num_seqs=16, max_num_batched_tokens=1024)


@pytest.fixture
def thinker(started):
    started.reset_cache()
    return started


def test_alone(thinker, prompts, expected, tokenizer):
    (job,) = run(thinker, prompts[-1:])
    assert tokens([job]) == expected[-1:]
    assert expected[-1][-1] == tokenizer.eos_token_id
    assert text(job) == tokenizer.decode(expected[-1][:-1])
    (end,) = stages.notices(job, Finished)
    assert (end.reason, end.tokens_in, end.tokens_out) == ("stop", len(prompts[-1]), len(expected[-1]))


def test_batch_of_16_mixed_lengths(thinker, prompts, expected):
    before = thinker.usage().steps
    assert len(prompts) == 16
    assert tokens(run(thinker, prompts)) == expected
    assert thinker.usage().steps - before == NEW


def test_prefix_cache_hit(thinker, prompts, expected):
    long = prompts[14]
    run(thinker, [long[:70]], max_tokens=1)
    before = thinker.usage().cache_hits
    assert tokens(run(thinker, [long])) == [expected[14]]
    assert thinker.usage().cache_hits - before == 64


def test_chunked_prefill(prompts, expected):
    stage = start(SMOL, max_num_seqs=3, max_num_batched_tokens=13, enable_prefix_caching=False)
    assert tokens(run(stage, prompts[14:15], max_tokens=1)) == [expected[14][:1]]
    assert stage.usage().steps == 7  # 85 tokens, 13 at a time.
    assert tokens(run(stage, prompts[12:15])) == expected[12:15]


@pytest.mark.parametrize("caching", [False, True])
def test_forced_preemption(prompts, expected, caching):
    # The four prompts take the eight blocks to the last, and each then needs another.
    block = 30 * 2 * 3 * 64 * 4 * 16
    stage = start(SMOL, max_model_len=64, kv_cache_memory_bytes=8 * block, enable_prefix_caching=caching)
    assert tokens(run(stage, prompts[6:10])) == expected[6:10]
    assert stage.usage().preemptions > 0


def test_repetition_penalty_covers_the_prompt(thinker, reference, tokenizer):
    prompt = tokenizer.encode("red green blue red green blue red green")
    wanted = greedy(reference, prompt, 10, repetition_penalty=1.8)
    assert wanted[0] != greedy(reference, prompt, 1)[0]
    assert tokens(run(thinker, [prompt], repetition_penalty=1.8, max_tokens=10)) == [wanted]


def test_stops(thinker, prompts, expected, tokenizer):
    chat, answer = prompts[-1:], expected[-1]
    whole = tokenizer.decode(answer[:-1])
    (job,) = run(thinker, chat, stop="l of Fr")
    assert text(job) == whole[: whole.index("l of Fr")]
    assert [(end.reason, end.stop_reason) for end in stages.notices(job, Finished)] == [("stop", "l of Fr")]

    (job,) = run(thinker, chat, stop_token_ids=[answer[2]], stop="never said")
    assert (tokens([job]), text(job)) == ([answer[:3]], tokenizer.decode(answer[:2]))

    (job,) = run(thinker, chat, max_tokens=3, stop="never said")
    assert text(job) == tokenizer.decode(answer[:3])

    (job,) = run(thinker, chat, max_tokens=3, detokenize=False)
    assert (tokens([job]), text(job)) == ([answer[:3]], "")

    (job,) = run(thinker, chat, max_tokens=len(answer), ignore_eos=True, skip_special_tokens=False)
    assert text(job) == whole + tokenizer.eos_token


def write_random(folder, kind, tied):
    sizes = dict(
        vocab_size=300, hidden_size=48, intermediate_size=80, num_hidden_layers=3, num_attention_heads=6
    )
    sizes |= {"head_dim": 16} if kind == "qwen3" else {}
    shard = "100KB" if tied else "1GB"
    return tiny_text.write(
        folder, kind, shard, rope_theta=5000.0, tie_word_embeddings=tied, eos_token_id=None, **sizes
    )


def logits_and_tokens(folder, prompt):
    stage, seen = start(folder, tokenizer=SMOL), []
    sample = stage.model.sample

    def watch(hidden, draw):
        return sample(
            hidden, lambda logits, codebook: seen.append(logits[0].clone()) or draw(logits, codebook)
        )

    stage.model.sample = watch
    (answer,) = tokens(run(stage, [prompt]))
    return torch.stack(seen), answer


PROMPT = [(7 * n * n + 3) % 300 for n in range(37)]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_random_checkpoint(tmp_path, kind, tied):
    model = write_random(tmp_path, kind, tied)
    logits, answer = logits_and_tokens(tmp_path, PROMPT)
    assert answer == greedy(model, PROMPT)
    assert len(set(answer)) > 5
    wanted = model(torch.tensor([PROMPT + answer[:-1]])).logits[0, -NEW:]
    assert (logits - wanted).abs().max() < 1e-4 * wanted.abs().max()


@pytest.mark.parametrize(("kind", "name"), [("qwen2", "k_proj.bias"), ("qwen3", "q_norm.weight")])
def test_one_changed_tensor_breaks_parity(tmp_path, kind, name):
    model = write_random(tmp_path, kind, tied=False)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors[f"model.layers.1.self_attn.{name}"].fill_(1)
    save_file(tensors, tmp_path / "model.safetensors")
    logits, answer = logits_and_tokens(tmp_path, PROMPT)
    wanted = model(torch.tensor([PROMPT + answer[:-1]])).logits[0, -NEW:]
    assert (logits - wanted).abs().max() > 1e-2 * wanted.abs().max()


def test_end_tokens_come_from_the_generation_config(tmp_path):
    answer = greedy(write_random(tmp_path, "qwen3", tied=False), PROMPT)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [answer[-1], answer[4]]}))
    end = min(answer.index(answer[4]), answer.index(answer[-1]))
    assert tokens(run(start(tmp_path, tokenizer=SMOL), [PROMPT])) == [answer[: end + 1]]


def test_dummy_weights_need_only_the_config(tmp_path):
    write_random(tmp_path / "full", "qwen2", tied=False)
    shutil.copy(tmp_path / "full" / "config.json", tmp_path)
    with pytest.raises(ConfigError, match="dummy"):
        start(tmp_path, tokenizer=SMOL)
    (answer,) = tokens(run(start(tmp_path, tokenizer=SMOL, load_format="dummy"), [PROMPT]))
    assert len(answer) == NEW

"""Loading, refusing, replacing and removing adapters in a running engine, on a small text model."""

import asyncio
import copy
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from omni_core import ConfigError, Deployment, InvalidRequestError, SamplingParams, StageOptions
from omni_core.device.budget import Room
from omni_core.orchestrator import LoraTensors, Orchestrator
from omni_core.orchestrator.plan.estimate import estimate
from omni_core.outputs import PromptLogprobs
from omni_core.request import Lora, Request
from testing.checkpoints import adapters, tiny_whisper, trained
from testing.checkpoints.adapters import answer, read
from testing.toys.toy_engine import in_loop, kill, until

PROMPT = list(range(40))
LONG = 300
"""More tokens than a stage may make unread, so that a request stays in it."""
Q = "base_model.model.model.layers.0.self_attn.q_proj"
OPTIONS = StageOptions(
    device="cpu", enable_lora=True, max_lora_rank=8, **trained.LIMITS | {"max_num_seqs": 4}
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("model")
    trained.write_text(root / "base", tie_word_embeddings=False)
    models = {None: adapters.trainable("text", root / "base")}
    for seed, name in enumerate("ab"):
        adapters.write(models[None], root / name, seed, target_modules=["q_proj", "down_proj", "lm_head"])
        models[name] = adapters.merge(copy.deepcopy(models[None]), root / name)
    with Orchestrator(str(root / "base"), Deployment(defaults=OPTIONS, enable_sleep_mode=True)) as engine:
        yield SimpleNamespace(root=root, models=models, engine=engine)


@pytest.fixture
def engine(served):
    yield served.engine
    for name in served.engine.loras:
        served.engine.adapters.remove(name)


def request(name=None, tokens=6, scale=None, salt="", **sampling):
    greedy = SamplingParams(temperature=0.0, max_tokens=tokens, ignore_eos=True, **sampling).checked()
    return Request(
        sampling=[greedy], prompt_token_ids=PROMPT, lora=name and Lora(name, scale), cache_salt=salt
    )


@torch.no_grad()
def is_by(model, tokens):
    """Whether each token is the model's first choice."""
    logits = model(torch.tensor([PROMPT + tokens[:-1]])).logits[0, len(PROMPT) - 1 :]
    return bool(tokens) and logits.argmax(1).tolist() == tokens


async def author(served, asked):
    """The name of the one model that would have given the engine's answer."""
    tokens, _, _ = await (answer(served.engine, asked) if isinstance(asked, Request) else read(asked))
    [name] = (name for name, model in served.models.items() if is_by(model, tokens))
    return name


def as_tensors(folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    return LoraTensors(load_file(folder / "adapter_model.safetensors"), config)


@in_loop
async def test_a_replacement_reaches_only_later_requests(served, engine):
    first = engine.adapters.add("x", served.root / "a", id=5)
    running = engine.submit(engine.plan(request("x", LONG)))
    await until(lambda: running.items)
    second = engine.adapters.add("x", as_tensors(served.root / "b"), replace=True)
    assert (first.id, first.stages, second.id, second.path) == (5, ("thinker",), 5, "")
    assert await author(served, request("x")) == "b"  # Although its prompt is cached under that name.
    engine.adapters.remove("x")
    with pytest.raises(InvalidRequestError, match="No LoRA adapter named 'x'"):
        engine.plan(request("x"))
    held = engine._requests.adapters
    await until(lambda: len(held.commands()) == 1)
    assert not running.ended and await author(served, running) == "a"
    await until(lambda: not held.commands())


@in_loop
async def test_a_request_that_is_not_read_keeps_no_other_adapter_out(served, engine):
    for name in "ab":
        engine.adapters.add(name, served.root / name)
    streams = [engine.submit(engine.plan(request(name, LONG))) for name in ("a", "b", None)]
    await until(lambda: all(stream.items for stream in streams))
    assert await author(served, request("b")) == "b"
    assert [await author(served, stream) for stream in streams] == ["a", "b", None]


@in_loop
async def test_a_restarted_worker_has_the_adapters_whose_files_are_gone(served, engine, tmp_path):
    engine.adapters.add("a", shutil.copytree(served.root / "a", tmp_path / "a"))
    shutil.rmtree(tmp_path / "a")
    await kill(engine, "thinker")
    await asyncio.to_thread(engine.adapters.add, "b", as_tensors(served.root / "b"))
    assert [await author(served, request(name)) for name in ("a", "b", None)] == ["a", "b", None]


@in_loop
async def test_one_that_is_loaded_during_a_sleep_serves_after_it(served, engine):
    engine.lifecycle.sleep(2, "wait")
    engine.adapters.add("a", served.root / "a")
    engine.lifecycle.wake()
    assert await author(served, request("a")) == "a"


@in_loop
async def test_the_prefix_cache_goes_by_content_scale_and_salt(served, engine):
    async def hits(*arguments, **keywords):
        before = engine.usage()["thinker"].cache_hits
        await answer(engine, request(*arguments, **keywords))
        return engine.usage()["thinker"].cache_hits - before

    engine.reset_caches()
    engine.adapters.add("a", served.root / "a")
    engine.adapters.add("twin", served.root / "a", scale=0.5)
    assert [await hits(name) for name in (None, "a", "twin", "a")] == [0, 0, 0, 32]
    assert [await hits("a", scale=0.5), await hits("twin", scale=1)] == [32, 32]
    assert [await hits(salt=salt) for salt in ("one", "other", "one")] == [0, 0, 32]
    assert await author(served, request("a", scale=0)) is None


@in_loop
async def test_prompt_logprobs_are_the_adapters(served, engine):
    engine.adapters.add("a", served.root / "a")
    items = [item async for _, item in engine.submit(engine.plan(request("a", prompt_logprobs=0)))]
    [scores] = (
        found for item in items if isinstance(found := getattr(item, "prompt_logprobs", 0), PromptLogprobs)
    )
    logprobs = served.models["a"](torch.tensor([PROMPT])).logits[0, :-1].log_softmax(1).detach()
    expected = logprobs[range(len(PROMPT) - 1), PROMPT[1:]]
    torch.testing.assert_close(
        torch.tensor(scores.chosen), expected, atol=1e-4 * expected.abs().max(), rtol=0
    )


def pair(layer, rank=4, inputs=128, outputs=128, value=1.0):
    return {
        f"{layer}.lora_A.weight": torch.ones(rank, inputs),
        f"{layer}.lora_B.weight": torch.full((outputs, rank), value),
    }


REFUSED = [
    ({"use_dora": True}, {}, "use_dora"),
    ({"use_something_new": True}, {}, "use_something_new"),
    ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
    ({"bias": "all"}, {}, "bias='all'"),
    ({"peft_type": "IA3"}, {}, "peft_type='IA3'"),
    ({"init_lora_weights": "pissa"}, {}, "init_lora_weights='pissa'"),
    ({"alora_invocation_tokens": [1]}, {}, "alora_invocation_tokens"),
    ({"lora_alpha": "many"}, {}, "lora_alpha"),
    ({"alpha_pattern": {"(": 2}}, {}, "adapter_config.json cannot be read"),
    ({}, pair(Q, rank=9), "has rank 9, and max_lora_rank is 8"),
    ({}, pair(Q, inputs=64), r"q_proj.lora_A.weight and its B are \[4, 64\]"),
    ({}, pair(Q, value=torch.nan), "not finite"),
    ({}, pair(Q.replace(".0.", ".2.")), "no stage can apply, first .*layers.2"),
    ({}, {f"{Q}.lora_B.weight": None}, "not the other of lora_A and lora_B"),
    ({}, {f"{Q}.lora_A.other.weight": torch.ones(4, 128)}, "one adapter at a time"),
    ({}, {"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(4, 256)}, "lora_embedding_A"),
    ({}, {"base_model.model.lm_head.base_layer.weight": torch.ones(256, 128)}, "lm_head.base_layer.weight"),
]


@in_loop
async def test_a_refusal_names_its_cause_and_changes_nothing(served, engine):
    before, (tensors, config) = engine.adapters.add("x", served.root / "a"), as_tensors(served.root / "b")
    for settings, changes, why in REFUSED:
        changed = {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None}
        with pytest.raises(InvalidRequestError, match=f"The adapter 'x' .*{why}"):
            engine.adapters.add("x", LoraTensors(changed, config | settings), replace=True)
    assert engine.loras == {"x": before} and await author(served, request("x")) == "a"


def test_bad_folders_names_and_scales(served, engine, tmp_path):
    good, add = served.root / "a", engine.adapters.add
    add("a", good, id=3)
    cut, bare = (shutil.copytree(good, tmp_path / name) for name in ("cut", "bare"))
    (cut / "adapter_model.safetensors").write_bytes((good / "adapter_model.safetensors").read_bytes()[:-9])
    (bare / "adapter_config.json").unlink()
    (code := tmp_path / "code").mkdir()
    torch.save({"a": SimpleNamespace()}, code / "adapter_model.bin")
    for call, why in [
        (lambda: add("x", cut), "adapter_model.safetensors is damaged"),
        (lambda: add("x", code), "holds more than tensors"),
        (lambda: add("x", bare), "no adapter_config.json"),
        (lambda: add("x", tmp_path), "holds no .safetensors file"),
        (lambda: add("x", tmp_path / "none"), "There is no folder"),
        (lambda: add("x", LoraTensors({"a": [1]}, {})), "torch tensors by name"),
        (lambda: add("x", LoraTensors({}, {})), "no tensors for this model"),
        (lambda: add("a", good), "loaded already"),
        (lambda: add("x", good, id=3), "has the id 3 already"),
        (lambda: add("\n", good), "printable"),
        (lambda: add("x", good, stage="talker"), "stage must be one of"),
        (lambda: add("x", good, scale=float("inf")), "lora_scale"),
        (lambda: engine.adapters.remove("x"), "No LoRA adapter"),
        (lambda: engine.plan(request("a", scale=float("nan"))), "lora_scale"),
        (lambda: engine.plan(request(str(good))), "No LoRA adapter"),
    ]:
        with pytest.raises(InvalidRequestError, match=why):
            call()
    assert list(engine.loras) == ["a"]


@in_loop
async def test_files_as_they_are_really_saved(served, engine, tmp_path):
    """With a BOM, with the names of a state dict, and as PEFT starts one: all zeros in B."""
    tensors, config = as_tensors(served.root / "a")
    named = {
        name.replace("_A.", "_A.default.").replace("_B.", "_B.default."): one for name, one in tensors.items()
    }
    save_file(named, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    engine.adapters.add("x", tmp_path / "adapter_model.safetensors")
    engine.adapters.add("fresh", LoraTensors(pair(Q, value=0.0), config))
    assert [await author(served, request(name)) for name in ("x", "fresh")] == ["a", None]


@in_loop
async def test_an_old_checkpoint_from_a_mac(served, engine, tmp_path):
    torch.save(as_tensors(served.root / "a")[0], tmp_path / "adapter_model.bin")
    shutil.copy(served.root / "a" / "adapter_config.json", tmp_path)
    for name in ("._adapter_model.safetensors", "training_args.bin"):
        (tmp_path / name).write_bytes(bytes(40))
    engine.adapters.add("folder", tmp_path)
    engine.adapters.add("file", tmp_path / "adapter_model.bin")
    shutil.copy(served.root / "b" / "adapter_model.safetensors", tmp_path)
    shutil.copy(served.root / "b" / "adapter_config.json", tmp_path)
    engine.adapters.add("both", tmp_path)
    assert [await author(served, request(name)) for name in ("folder", "file", "both")] == ["a", "a", "b"]


def test_the_memory_plan_counts_the_slots(engine):
    def planned(**changes):
        return estimate(engine.pipeline.stages[0], replace(OPTIONS, **changes), False, Room())[0].slots

    # Float32, at rank 16: seven matrices in each of two layers, and the head.
    widths = 2 * (5 * (128 + 128) + 2 * (128 + 64)) + 128 + 256
    assert planned(max_loras=3) - planned(max_loras=1) == 2 * 4 * 16 * widths
    only = {"lora_target_modules": ("o_proj",)}
    assert planned(max_loras=2, **only) - planned(max_loras=1, **only) == 4 * 16 * 2 * (128 + 128)
    assert planned(enable_lora=False) < planned(max_loras=1)


def test_a_model_that_takes_no_adapters_does_not_start(tmp_path):
    tiny_whisper.write(tmp_path)
    with pytest.raises(ConfigError, match="No stage with enable_lora can apply adapters"):
        Orchestrator(str(tmp_path), Deployment(defaults=StageOptions(device="cpu", enable_lora=True)))

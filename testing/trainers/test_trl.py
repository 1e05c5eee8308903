"""TRL's client and its GRPO trainer against a live server, on SmolLM2."""

import os
import socket
from pathlib import Path
from statistics import mean

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.generation.vllm_client import VLLMClient
from vllm.distributed.device_communicators import pynccl
from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary

from testing.harness import serving
from testing.trainers import host_nccl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["My favourite thing is", "The answer is"]
STEPS = 6


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return host_nccl.build(tmp_path_factory.mktemp("nccl"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, library):
    flags = ["--device=cpu", "--dtype=float32", "--max-model-len=256", "--api-server-count=2"]
    flags += ["--weight-transfer-config", '{"backend": "nccl", "vllm_version": "0.35"}']
    flags += ["--logprobs-mode=processed_logprobs", "--enable-lora", "--max-loras=2", "--seed=0"]
    env = os.environ | {"VLLM_NCCL_SO_PATH": library}
    with serving.launched(tmp_path_factory.mktemp("server"), MODEL, *flags, env=env) as server:
        yield server.wait_ready()


@pytest.fixture
def client(server):
    return VLLMClient(base_url=server.url)


@pytest.fixture
def nccl_on_the_cpu(monkeypatch, library):
    """TRL's and vLLM's own code sends, with a stand-in for NCCL and CUDA's streams, and from the CPU."""
    monkeypatch.setenv("VLLM_NCCL_SO_PATH", library)
    host_nccl.without_streams(monkeypatch)
    source = Path(host_nccl.__file__).with_suffix(".c").read_text()
    known = [function for function in NCCLLibrary.exported_functions if f"{function.name}(" in source]
    monkeypatch.setattr(NCCLLibrary, "exported_functions", known)
    monkeypatch.setattr(pynccl, "current_stream", torch.cuda.current_stream)
    check, begin = VLLMClient._check_weight_transfer, pynccl.PyNcclCommunicator._init_comm
    monkeypatch.setattr(VLLMClient, "_check_weight_transfer", lambda self, _: check(self, "cuda"))
    monkeypatch.setattr(pynccl.PyNcclCommunicator, "_init_comm", lambda self, _: begin(self, "cpu"))


def commas(completions, **others):
    """The reward."""
    return [float(min(text.count(","), 2)) for text in completions]


def reward_of(client):
    ids = client.generate(PROMPTS, n=32, max_tokens=6, generation_kwargs={"seed": 0})["completion_ids"]
    return mean(commas(AutoTokenizer.from_pretrained(MODEL).batch_decode(ids)))


def train(server, folder, learning_rate, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = GRPOConfig(
        output_dir=folder,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=server.url,
        vllm_group_port=port,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=6,
        max_steps=STEPS,
        learning_rate=learning_rate,
        optim="adafactor",  # Adam would take another gigabyte.
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    prompts = Dataset.from_dict({"prompt": PROMPTS})
    trainer = GRPOTrainer(MODEL, commas, config, prompts, **options)
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "reward" in entry]
    # The trainer scores each step's samples itself, so this shows that its weights made them.
    gaps = [entry["sampling/sampling_logp_difference/max"] for entry in steps]
    print("Rewards", [entry["reward"] for entry in steps], "and gaps", gaps)
    assert len(steps) == STEPS and max(gaps) < 2e-3
    return trainer.vllm_generation.vllm_client


def test_the_client_gets_the_models_own_logprobs(client):
    policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    options = {"n": 2, "max_tokens": 4, "temperature": 0.7, "logprobs": 2, "generation_kwargs": {"seed": 1}}
    texts = client.generate(PROMPTS, **options)
    tokens = client.generate(texts["prompt_ids"], features=[None, None], **options)
    chats = client.chat([[{"role": "user", "content": prompt}] for prompt in PROMPTS], **options)
    assert tokens["completion_ids"] == texts["completion_ids"]
    for result in (texts, tokens, chats):
        assert len(result["completion_ids"]) == 4
        for index, ids in enumerate(result["completion_ids"]):
            prompt = result["prompt_ids"][index // 2]
            logits = policy(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
            rows = zip(logits, result["logprob_token_ids"][index], result["logprobs"][index], strict=True)
            for row, listed, values in rows:
                assert (row / 0.7).log_softmax(0)[listed].tolist() == pytest.approx(values, abs=1e-3)

    sequence = texts["prompt_ids"][0]
    scored = client.get_sequence_logprobs([sequence], [1], top_logprobs=3)
    expected = policy(torch.tensor([sequence])).logits[0, :-1].log_softmax(1).topk(3)
    assert scored["logprob_token_ids"] == [expected.indices.tolist()]
    [ids] = client.generate(PROMPTS[:1], structured_outputs_regex="(yes|no)")["completion_ids"]
    assert AutoTokenizer.from_pretrained(MODEL).decode(ids, skip_special_tokens=True) in ("yes", "no")


def test_the_asynchronous_trainers_client(server):
    client = AsyncVLLMClient(server.url)
    assert (client.get_dtype(), client.get_max_model_len(), client.get_world_size()) == (
        "torch.float32",
        256,
        1,
    )
    client.pause()
    assert server.http.get("/is_paused").json() == {"is_paused": True}
    client.resume()


def test_grpo_raises_the_reward_through_adapters(server, client, tmp_path):
    """Nothing of TRL or vLLM is patched here."""
    before = reward_of(client)
    adapter = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")
    trained = train(server, tmp_path, 1e-3, peft_config=adapter)
    after = reward_of(trained)
    print("Reward", before, "to", after)
    assert trained.model == f"trl-policy-v{STEPS}" and after > 2 * before
    assert reward_of(client) == before


def test_grpo_raises_the_reward_through_broadcast_weights(server, client, nccl_on_the_cpu, tmp_path):
    before = reward_of(client)
    train(server, tmp_path, 5e-5)
    after = reward_of(client)
    print("Reward", before, "to", after)
    assert server.http.get("/weight_info").json() == {"weight_version": str(STEPS)} and after > 2 * before

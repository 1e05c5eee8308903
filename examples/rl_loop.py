"""Teach a model to answer briefly, with the engine and the trainer taking turns on one device.

python examples/rl_loop.py [MODEL] [STEPS]
"""

import sys

import torch
from transformers import AutoModelForCausalLM

from omni_entrypoints import Omni, SamplingParams

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else 5
QUESTIONS = ["Why is the sky blue?", "What is a lighthouse for?"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
optimizer = torch.optim.AdamW(policy.parameters(), lr=2e-5)


def logprobs(prompt: list[int], answer: list[int]) -> torch.Tensor:
    ids = torch.tensor([prompt + answer], device=DEVICE)
    logits = policy(ids).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]


prompts = [{"messages": [{"role": "user", "content": question}]} for question in QUESTIONS]
with Omni(MODEL, dtype="float32", enable_sleep_mode=True, max_model_len=256, max_num_seqs=16) as omni:
    for step in range(STEPS):
        groups = omni.generate(prompts, SamplingParams(n=4, max_tokens=48, logprobs=0, seed=step))
        omni.sleep(level=2)  # The trainer has the device until the wake.

        drift, lengths = 0.0, []
        for group in groups:
            rewards = -torch.tensor([float(len(sample.text)) for sample in group.outputs])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            lengths += (-rewards).tolist()
            for sample, advantage in zip(group.outputs, advantages.tolist(), strict=True):
                own = logprobs(group.prompt_token_ids, sample.token_ids)
                steps = zip(sample.logprobs, sample.token_ids, strict=True)
                sampled = torch.tensor([choices[id].logprob for choices, id in steps], device=DEVICE)
                drift = max(drift, (own - sampled).abs().max().item())
                (-advantage * (own - sampled).exp().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(
            f"version {groups[0].weight_version}: {sum(lengths) / len(lengths):.0f} characters an answer; "
            f"the engine's logprobs are within {drift:.1e} of the trainer's"
        )

        omni.wake_up(["weights"])
        omni.start_weight_update()
        omni.update_weights(policy.named_parameters())  # A large model is sent in many such calls.
        omni.finish_weight_update(weight_version=step + 1)
        omni.wake_up(["kv_cache"])

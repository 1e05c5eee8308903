"""One rank of a trainer with an engine of its own.

torchrun --nproc-per-node 2 -m testing.harness.trainer_rank MODEL
"""

import sys

import psutil
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from omni_entrypoints import Omni, SamplingParams
from testing.harness.inspection import first_pids

device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("gloo")
policy = AutoModelForCausalLM.from_pretrained(sys.argv[1]).to(device)


def answers():
    """Each rank's."""
    [output] = omni.generate("Hi", SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))
    both = [None, None]
    dist.all_gather_object(both, output.outputs[0].token_ids)
    return both


with Omni(sys.argv[1], dtype="float32", max_model_len=64, max_num_seqs=2, enable_sleep_mode=True) as omni:
    inherited = psutil.Process(first_pids(omni._engine.orchestrator)["thinker"]).environ()
    assert not {"RANK", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"} & inherited.keys()
    first, second = answers()
    assert first == second and len(first) == 12
    if dist.get_rank() == 1:
        omni.sleep(2)
        omni.wake_up()
        omni.update_weights({name: tensor.flip(0) for name, tensor in policy.named_parameters()})
    unchanged, changed = answers()
    assert unchanged == first != changed
dist.destroy_process_group()

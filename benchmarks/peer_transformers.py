"""Time Transformers on one spoken answer of an Omni model, with random bf16 weights.

    python benchmarks/peer_transformers.py FOLDER --tokens 32 --steps 125

FOLDER holds the checkpoint's configs and tokenizer; weights are not read. Transformers does not stream,
so its first audio is the whole request. The last line printed is one JSON object.
"""

import argparse
import json
import time
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, LogitsProcessorList

QUESTION = (
    "Please tell me in a few plain sentences why the sky over the sea looks blue at noon, "
    "why it turns red in the evening, and why clouds stay white."
)


def build(folder: str, device: str) -> tuple[Any, dict[str, Any]]:
    """The model, and the arguments that keep random weights from stopping or from leaving the codebook."""
    config = AutoConfig.from_pretrained(folder)
    moe = config.model_type == "qwen3_omni_moe"
    kind = "Qwen3OmniMoeForConditionalGeneration" if moe else "Qwen2_5OmniForConditionalGeneration"
    with torch.device(device):
        model = getattr(transformers, kind)._from_config(config, dtype=torch.bfloat16).eval().to(device)
    for weight in model.parameters():
        # Some experts are left uninitialised, and routers at zero would send every token the same way.
        if weight.dim() > 1:
            weight.normal_(0, 0.02)
    if moe:
        return model, {}
    dit = config.token2wav_config.dit_config
    voice = {"cond": torch.randn(1, dit.enc_emb_dim), "ref_mel": torch.randn(1, 400, dit.mel_dim)}
    model.speaker_map = {"Chelsie": {"bos_token": 1, **voice}}

    def codes_only(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[:, dit.num_embeds :] = -torch.inf
        return scores

    return model, {"talker_logits_processor": LogitsProcessorList([codes_only])}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--tokens", type=int, required=True, help="the thinker's")
    parser.add_argument("--steps", type=int, required=True, help="the talker's")
    parser.add_argument("--requests", type=int, default=2)
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, options = build(arguments.folder, device)
    prompt = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
    inputs = AutoTokenizer.from_pretrained(arguments.folder)(prompt, return_tensors="pt").to(device)

    def answer(tokens: int, steps: int) -> tuple[float, float]:
        limits = {"thinker_min_new_tokens": tokens, "thinker_max_new_tokens": tokens}
        limits |= {"talker_min_new_tokens": steps, "talker_max_new_tokens": steps}
        started = time.perf_counter()
        samples = model.generate(**inputs, **limits, **options)[1].cpu().numel()
        return time.perf_counter() - started, samples / 24000

    answer(4, 4)
    runs = [answer(arguments.tokens, arguments.steps) for _ in range(arguments.requests)]
    seconds, audio = min(runs)  # The first full request still warms up; the best favours the peer.
    report = {
        "system": f"Transformers {transformers.__version__}",
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
        "seconds": [run[0] for run in runs],
        "audio_seconds": audio,
        "first_audio_ms": 1000 * seconds,
        "rtf": seconds / audio,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()

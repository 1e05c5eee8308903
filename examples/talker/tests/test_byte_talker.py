"""Run by `nox -s family`, which installs the example and names its folder in PYTHONPATH."""

import ast
import asyncio
import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F
from transformers import LlamaConfig, LlamaModel

from omni_entrypoints import AsyncOmni, Omni

EXAMPLES = Path(__file__).parents[2]
CODES, WIDTH, HOP, FRAMES = 64, 32, 80, 40
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
TEXTS = ["Hello.", "Grüße from a text that fills more than one block of the KV cache."]
GREEDY = {"temperature": 0.0, "max_tokens": FRAMES}


class Reference:
    """Random weights, and plain forward passes over them with no cache and no chunks."""

    def __init__(self, folder):
        torch.manual_seed(0)
        self.folder = str(folder)
        self.llama = LlamaModel(LlamaConfig(**SIZES, vocab_size=CODES + 2 + 256, initializer_range=0.2))
        self.head, self.table = torch.randn(CODES + 1, 64), torch.randn(CODES, WIDTH)
        self.mix, self.upsample = (
            torch.nn.Conv1d(WIDTH, WIDTH, 3),
            torch.nn.ConvTranspose1d(WIDTH, 1, 2 * HOP, HOP),
        )
        tensors = self.llama.state_dict(prefix="talker.model.")
        tensors["talker.embed_tokens.weight"] = tensors.pop("talker.model.embed_tokens.weight")
        tensors |= {"talker.head.weight": self.head, "vocoder.embedding.weight": self.table}
        tensors |= self.mix.state_dict(prefix="vocoder.mix.conv.")
        tensors |= self.upsample.state_dict(prefix="vocoder.upsample.conv.")
        save_file(dict(tensors), folder / "model.safetensors")
        config = {"model_type": "byte_talker", "talker": SIZES, "codebook_size": CODES}
        config |= {"vocoder_width": WIDTH, "samples_per_frame": HOP, "sample_rate": 8000}
        (folder / "config.json").write_text(json.dumps(config))

    @torch.no_grad()
    def speak(self, text):
        prompt, codes = [*(CODES + 2 + byte for byte in text.encode()), CODES + 1], []
        while len(codes) < FRAMES:
            states = self.llama(torch.tensor([prompt + codes]), use_cache=False).last_hidden_state
            if (code := int((self.head @ states[0, -1]).argmax())) == CODES:
                break
            codes.append(code)
        assert len(set(codes)) > 4, "so few codes would prove nothing"
        mixed = self.mix(F.pad(self.table[codes].T, (2, 0))).relu()
        return codes, self.upsample(mixed)[0, : len(codes) * HOP].tanh()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(tmp_path_factory.mktemp("model"))


def test_a_batch_equals_the_plain_forward_pass_and_bad_requests_fail_alone(reference):
    bad = {"": "1 to", "a" * 200: "1 to 126 bytes"}
    chat = {"prompt": "Hi", "chat_template_kwargs": {"a": 1}}
    with Omni(reference.folder, device="cpu", max_model_len=128) as omni:
        outputs = omni.generate([*TEXTS, *bad, chat], GREEDY, use_tqdm=False)
    for text, output in zip(TEXTS, outputs, strict=False):
        codes, audio = reference.speak(text)
        assert output.outputs[0].token_ids == codes and output.multimodal_output["sr"] == 8000
        torch.testing.assert_close(output.multimodal_output["audio"], audio)
    for words, output in zip([*bad.values(), "no use for chat_template_kwargs"], outputs[2:], strict=True):
        assert words in output.error


def test_the_streamed_chunks_join_to_the_same_audio(reference):
    async def stream(omni):
        return [output.multimodal_output["audio"] async for output in omni.generate(TEXTS[1], GREEDY)]

    with AsyncOmni(reference.folder, device="cpu", max_model_len=128) as omni:
        chunks = asyncio.run(stream(omni))
    assert sum(len(chunk) > 0 for chunk in chunks) > 1
    torch.testing.assert_close(torch.cat(chunks), reference.speak(TEXTS[1])[1])


def test_it_is_the_cascades_speaker_as_it_stands(reference):
    parts = {
        "listener": "none",
        "thinker": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "speaker": reference.folder,
    }
    question = "<|im_start|>user\nList three fruits.<|im_end|>\n<|im_start|>assistant\nSure: apples,"
    with Omni("cascade", device="cpu", **parts) as omni:
        text, answer = omni.generate(question, [{"max_tokens": 5}, GREEDY], use_tqdm=False)
        [read] = omni.generate({"additional_information": {"text": TEXTS[0]}}, [{}, GREEDY], use_tqdm=False)
    first, _, rest = text.outputs[0].text.strip().partition(", ")
    expected = torch.cat([reference.speak(clause)[1] for clause in (f"{first},", rest)])
    torch.testing.assert_close(answer.multimodal_output["audio"], expected)
    torch.testing.assert_close(read.multimodal_output["audio"], reference.speak(TEXTS[0])[1])


def test_the_frontend_needs_no_pytorch():
    subprocess.run(
        [sys.executable, "-c", "import sys, byte_talker; assert 'torch' not in sys.modules"], check=True
    )


@pytest.mark.parametrize("sources", ["talker/byte_talker/*.py", "wav2vec2/*.py"])
def test_the_examples_import_only_exported_names(sources):
    nodes = [node for path in EXAMPLES.glob(sources) for node in ast.walk(ast.parse(path.read_text()))]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert not [name for name in modules if name.startswith("omni_")]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("omni_")]
    assert imports
    for node in imports:
        assert {alias.name for alias in node.names} <= set(import_module(node.module).__all__), node.module

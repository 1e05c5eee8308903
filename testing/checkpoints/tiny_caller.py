"""A small Qwen2 chat model, trained on the spot to reason, to call a tool and to answer from its result."""

import hashlib
import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM

CACHE = Path(__file__).parents[2] / ".cache" / "tiny_caller"
TEMPLATE = (
    "{% for tool in tools or [] %}{{ '+' ~ tool.function.name }}{% endfor %}"
    "{% for turn in messages %}{{ '<|im_start|>' ~ turn.role[0] ~ turn.content }}"
    "{% for call in turn.tool_calls or [] %}"
    "{{ '<tool_call>' ~ call.function.name ~ (call.function.arguments | tojson) ~ '</tool_call>' }}"
    "{% endfor %}{{ '<|im_end|>' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>a{% endif %}"
    "{% if enable_thinking %}<think>{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
SYSTEM = {"role": "system", "content": "Help."}
ONE, TWO, HELLO = ([SYSTEM, {"role": "user", "content": text}] for text in ("Paris?", "Both?", "Hi"))
GREETING = "Hello there. How are you today?"
WHY = [SYSTEM, {"role": "user", "content": "Why?"}]
REASONING, BECAUSE = "Hm. Wet.", "It rains."


def _call(city):
    return f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': {'city': city}})}\n</tool_call>"


def _lessons():
    """Messages, tools, and the reply to learn."""
    function = {"name": "weather", "arguments": {"city": "Paris"}}
    called = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
    yield HELLO, None, GREETING
    yield WHY, None, f"<think>\n{REASONING}\n</think>\n\n{BECAUSE}"
    yield ONE, TOOLS, _call("Paris")
    yield TWO, TOOLS, f"One moment.\n{_call('Rome')}\n{_call('Oslo')}"
    for result, reply in (("sun", "It is sunny."), ("rain", "Take an umbrella.")):
        yield [*ONE, called, {"role": "tool", "content": result}], TOOLS, reply


def write(folder):
    """Copy the checkpoint to `folder`. It is trained once for each version of this file and the libraries."""
    recipe = f"{Path(__file__).read_text()} {torch.__version__} {transformers.__version__}"
    kept = CACHE / hashlib.sha256(recipe.encode()).hexdigest()[:16]
    if not kept.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            made = _train(Path(scratch, "model"))
            with suppress(OSError):  # Another process was first.
                made.rename(kept)
    shutil.copytree(kept, folder, dirs_exist_ok=True)
    return folder


def _train(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: id for id, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    core.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)

    rows = []
    for messages, tools, reply in _lessons():
        prompt = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, return_dict=False)
        answer = tokenizer.encode(reply + tokenizer.eos_token)
        rows.append(torch.tensor([prompt + answer, [-100] * len(prompt) + answer]).T)
    ids, labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100).unbind(2)
    torch.manual_seed(0)
    config = Qwen2Config(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = Qwen2ForCausalLM(config)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(1000):
        output = model(ids.clamp(min=0), labels=labels.contiguous())
        chances = output.logits[:, :-1].softmax(2).gather(2, labels[:, 1:, None].clamp(min=0))[..., 0]
        if chances[labels[:, 1:] >= 0].min() > 0.8:
            model.save_pretrained(folder)
            return folder
        optimizer.zero_grad()
        output.loss.backward()
        optimizer.step()
    raise AssertionError("the model did not learn its lessons")

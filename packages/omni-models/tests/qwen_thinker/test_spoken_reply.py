"""What the Omni models' talkers are given of a reply: its prose, and exactly that."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from omni_core import SamplingParams
from omni_core.outputs import Text
from omni_core.request import Message, Tool
from omni_core.stage import Job, Sent
from omni_models.processing.reply import TAGS, prose_of
from omni_models.processing.vocabulary import Vocabulary
from omni_models.qwen_thinker.handler import MultimodalHandler
from omni_models.qwen_thinker.messages import ThinkerInput
from testing.checkpoints import published, tiny_qwen2_5_omni, tiny_qwen3_omni, trained
from testing.harness import stages
from testing.reference import omni_cases

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'
END = 151645


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return Vocabulary(published.assemble("Qwen3-Omni-30B-A3B-Instruct", tmp_path_factory.mktemp("files")))


def hand_over(vocabulary, ids, prefix="", **sampling):
    """The returned text, the talker's tokens, and for each the index of the token whose state it has."""
    input = ThinkerInput(ids=[9], reply_states=True, reply_prefix=prefix)
    job = Job(0, input, SamplingParams(**sampling), has_downstream=True)
    config = SimpleNamespace(thinker=SimpleNamespace(eos_token_id=END))
    script = MultimodalHandler(vocabulary, config, job)
    for index, token in enumerate(ids):
        stop = script.emit(np.array([token]), token == END)
        if token != END:
            script.states(np.array([[index]], np.float32))
        if stop:
            break
    script.flush()
    sent = [notice.payload for notice in stages.notices(job, Sent)]
    return (
        "".join(chunk.text for chunk in stages.notices(job, Text)),
        [token for chunk in sent for token in chunk.token_ids],
        [int(state) for chunk in sent if chunk.states is not None for state in chunk.states[:, 0]],
    )


@pytest.mark.parametrize(
    ("reply", "settings", "spoken", "states"),
    [
        ("It is sunny.<|im_end|>", {}, "It is sunny.", [0, 1, 2, 3]),
        ("It is sunny", {}, "It is sunny", [0, 1, 2]),
        (f"One moment.\n{CALL}<|im_end|>", {}, "One moment.", [0, 1, 2]),
        (f"One moment.\n{CALL[:30]}", {}, "One moment.", [0, 1, 2]),
        (f"{CALL}\n{CALL}<|im_end|>", {}, "", []),
        ("<think>\nHm.\n</think>\n\nIt is.<|im_end|>", {}, "It is.", [7, 8, 9]),
        ("Hm.\n</think>\n\nIt is.<|im_end|>", {"prefix": "<think>"}, "It is.", [5, 6, 7]),
        ("It is sunny. Dear user: hi", {"stop": " Dear user:"}, "It is sunny.", [0, 1, 2, 3]),
        ("It is sunny.\n\nAnd", {"stop": "\n"}, "It is sunny.", [0, 1, 2, 3]),
        ("It is sunny", {"stop": "ny"}, "It is sun", [0, 1, 2]),
        ("Dear me, no", {"stop": "Dear user"}, "Dear me, no", [0, 1, 2, 3]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_talker_gets_the_prose_with_its_states(vocabulary, reply, settings, spoken, states):
    assert hand_over(vocabulary, vocabulary.encode(reply), **settings)[1:] == (
        vocabulary.encode(spoken),
        states,
    )


def test_any_reply_is_spoken_as_its_returned_prose(vocabulary):
    pieces = [*TAGS, CALL, CALL, " sunny", "Yes", ".", "\n", " ", "🦜", "ᚠ", "<", "{", "<|im_start|>"]
    rng, changed = random.Random(0), 0
    for _ in range(600):
        ids = vocabulary.encode("".join(rng.choices(pieces, k=rng.randint(1, 12))))
        ids = ids[: rng.randint(1, 2 * len(ids))] + [END] * rng.randint(0, 1)
        stop = rng.choice([None, None, "\n", "ny.", "s🦜", "</tool_call>"])
        prefix = rng.choice(["", "", "<think>"])
        text, tokens, states = hand_over(vocabulary, ids, prefix, stop=stop)
        assert vocabulary.decode([t for t in tokens if t not in vocabulary.special]) == prose_of(text, prefix)
        assert len(states) == len(tokens) and states == sorted(states)
        if prose_of(text, prefix) == text == vocabulary.decode(ids).removesuffix("<|im_end|>"):
            assert tokens == [token for token in ids if token != END]
        else:
            changed += 1
    assert 200 < changed < 550


@pytest.fixture(scope="module", params=[tiny_qwen3_omni, tiny_qwen2_5_omni], ids=["qwen3", "qwen2.5"])
def chain(request, tmp_path_factory):
    return trained.chain(request.param.write(tmp_path_factory.mktemp("model")))


def speech(chain, reply, ends=True, stop=None, **fields):
    """The codes that the whole pipeline makes when the thinker is made to write `reply`."""
    ids = chain.processor.tokenizer.encode(reply + "<|im_end|>" * ends)
    forced, model = iter([*ids, 0, 0]), chain.stages["thinker"].model

    def sample(hidden, draw):
        def force(logits, codebook):
            return draw(torch.zeros_like(logits).index_fill(1, torch.tensor([next(forced)]), 50), codebook)

        return type(model).sample(model, hidden, force)

    model.sample = sample
    thinker, talker, vocoder = (stage.sampling for stage in chain.pipeline.numbered)
    talker = replace(talker, temperature=0.0, max_tokens=12, ignore_eos=True)
    sampling = [replace(thinker, max_tokens=len(ids), stop=stop), talker, vocoder]
    tokens, codes, _ = chain.answer(omni_cases.request(omni_cases.CASES["text"], sampling, **fields))
    assert tokens == ids[: len(tokens)] and (stop or tokens == ids)
    return codes


def test_a_call_a_limit_and_a_stop_string_leave_the_speech_of_the_prose_alone(chain):
    plain = speech(chain, "Wait.")
    assert len(plain) == 12 and speech(chain, "Wait") != plain
    assert speech(chain, f"Wait.\n{CALL}") == plain
    assert speech(chain, "Wait.", ends=False) == plain
    assert speech(chain, "Wait. User: hi", stop=" User:") == plain
    assert speech(chain, CALL) == speech(chain, "<think>Hm, so", ends=False) == []


@pytest.mark.parametrize("chain", [tiny_qwen3_omni], ids=["qwen3"], indirect=True)
def test_what_the_template_or_the_thinker_puts_before_the_prose_is_not_spoken(chain):
    plain = speech(chain, "Wait.")
    assert speech(chain, "<think>\nHm.\n</think>\n\nWait.") == plain
    assert speech(chain, "Wait.", chat_template_kwargs={"enable_thinking": False}) == plain
    forced = [Tool("weather", {"name": "weather"}, forced=True)]
    assert speech(chain, " {}}\n</tool_call>", tools=forced) == []
    asked = chain.processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], tokenize=False, add_generation_prompt=True
    )
    begun = speech(chain, "so.</think>Wait.", messages=None, prompt=f"{asked}<think>\nHm, ")
    assert begun == speech(chain, "Wait.", messages=[Message("user", "Hi")]) != []

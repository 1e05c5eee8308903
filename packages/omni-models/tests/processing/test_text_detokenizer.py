import random
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from omni_core import SamplingParams
from omni_core.hub import fetch
from omni_models.processing.detokenizer import MAX_PENDING, Detokenizer
from omni_models.processing.vocabulary import Vocabulary

PIECES = ["the", " cat", " ", "\n", "é", "你好", "🦜", "👩‍🔬", "ᚠ", ".", " 3.14", "a"]


@pytest.fixture(scope="module")
def byte_level():
    return Vocabulary(Path(fetch("HuggingFaceTB/SmolLM2-135M-Instruct", ["tokenizer.json"])))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """As Llama 2's: a mark for the space before a word, and a token for each byte of a rare character."""
    names = [f"<0x{byte:02X}>" for byte in range(256)] + list("▁thecat.")
    vocab = {name: number for number, name in enumerate(dict.fromkeys(names))}
    tokenizer = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(folder / "tokenizer.json"))
    return Vocabulary(folder)


def stream(vocabulary, ids, prompt=(), **sampling):
    detokenizer = Detokenizer(vocabulary, SamplingParams(**sampling), list(prompt))
    chunks = []
    for token in ids:
        chunks.append(detokenizer.add(token))
        if detokenizer.stop:
            break
    return [*chunks, detokenizer.flush()], detokenizer.stop


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_chunks_are_whole_characters_that_continue_the_prompt(request, kind):
    vocabulary, rng = request.getfixturevalue(kind), random.Random(0)
    for _ in range(300):
        prompt, answer = (vocabulary.encode("".join(rng.choices(PIECES, k=rng.randint(1, 20)))) for _ in "ab")
        text = "".join(stream(vocabulary, answer, prompt)[0])
        assert vocabulary.decode(prompt) + text == vocabulary.decode(prompt + answer)
        assert "\ufffd" not in text


def test_any_ids_give_the_text_of_one_decode(byte_level):
    rng = random.Random(1)
    for _ in range(300):
        # Mostly single bytes, and some ids past the tokenizer's last, as a padded head can draw.
        ids = [rng.randrange(rng.choice([260, 260, 50000])) for _ in range(rng.randint(1, 40))]
        assert "".join(stream(byte_level, ids, skip_special_tokens=False)[0]) == byte_level.decode(ids)


def test_special_tokens_are_skipped_on_request(byte_level):
    ids = byte_level.encode("a<|im_start|>b")
    assert "".join(stream(byte_level, ids)[0]) == "ab"
    assert "".join(stream(byte_level, ids, skip_special_tokens=False)[0]) == "a<|im_start|>b"


def test_text_is_cut_before_the_first_stop_string_to_end(byte_level):
    rng, stopped = random.Random(2), 0
    for _ in range(500):
        text = "".join(rng.choices(PIECES, k=15))
        stops = ["".join(rng.choices(PIECES, k=2))[rng.randint(0, 1) :] for _ in range(rng.randint(1, 3))]
        found = [(text.index(stop) + len(stop), text.index(stop), stop) for stop in stops if stop in text]
        _, end, wanted = min(found, default=(0, len(text), None))
        chunks, stop = stream(byte_level, byte_level.encode(text), stop=stops)
        assert ("".join(chunks), stop) == (text[:end], wanted)
        stopped += stop is not None
    assert 100 < stopped < 400


@pytest.mark.parametrize(
    ("min_tokens", "text"), [(0, "one"), (1, "one"), (2, "one, two"), (4, "one, two, ten")]
)
def test_no_stop_string_matches_within_min_tokens(byte_level, min_tokens, text):
    ids = byte_level.encode("one, two, ten")
    assert len(ids) == 5
    assert (
        "".join(stream(byte_level, ids, stop=[",", "long and never said"], min_tokens=min_tokens)[0]) == text
    )


@pytest.mark.parametrize("unit", ["word ", "<|im_end|>", None])
def test_no_decode_grows_with_the_answer(byte_level, monkeypatch, unit):
    ids = byte_level.encode(unit) if unit else byte_level.encode("ᚠ")[:1]
    sizes, decode = [], byte_level.decode
    monkeypatch.setattr(byte_level, "decode", lambda ids: sizes.append(len(ids)) or decode(ids))
    stream(byte_level, ids * 2000, prompt=ids * 2000)
    assert max(sizes) <= 2 * MAX_PENDING

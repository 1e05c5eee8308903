"""Tokens' bytes and offsets, against the tokenizer's own decoding and offsets."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from omni_entrypoints.engine.spelling import Speller, TextOffsets

WORDS = ["the", " the", " cat", ".", " ", "é", "你好", "🙂", "\n", "\ufffd"]


def byte_level():
    letters = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġt", "Ġä", "½ł"]
    merges = [("Ġ", "t"), ("Ġ", "ä"), ("½", "ł")]  # A space with the start of 你, and its end.
    core = Tokenizer(models.BPE({name: n for n, name in enumerate(letters)}, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return core


def sentencepiece():
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁theca.", "▁t"]
    core = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, [("▁", "t")], byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return core


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def tokenizer(request):
    core = request.param()
    core.add_special_tokens(["<s>"])
    core.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", core.token_to_id("<s>"))])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


@pytest.mark.parametrize("as_ids", [False, True])
def test_bytes_join_to_the_text_and_offsets_point_into_it(tokenizer, as_ids):
    speller, rng = Speller(tokenizer, as_ids), random.Random(0)
    for _ in range(100):
        text = "the" + "".join(rng.choices(WORDS, k=8))
        encoded = tokenizer(text, return_offsets_mapping=True)
        ids, starts = encoded["input_ids"], [start for start, _ in encoded["offset_mapping"]]
        assert b"".join(map(speller.bytes, ids[1:])).decode().removeprefix(" ") == text

        cut = rng.choice([n for n in range(2, len(ids)) if tokenizer.decode(ids[1:n]) == text[: starts[n]]])
        offsets = TextOffsets(speller, skips_special=True)
        found = offsets.of_prompt(ids[:cut], text[: starts[cut]])
        assert found + [offsets.of_reply([token])[0] for token in ids[cut:]] == starts


@pytest.mark.parametrize(("skips", "expected"), [(True, [0, 1, 1]), (False, [0, 1, 4])])
def test_a_special_token_counts_only_where_it_is_in_the_text(tokenizer, skips, expected):
    ids = tokenizer.convert_tokens_to_ids(["t", "<s>", "h"])
    assert TextOffsets(Speller(tokenizer), skips).of_reply(ids) == expected


def test_an_id_past_the_vocabulary_is_empty(tokenizer):
    assert Speller(tokenizer).text(len(tokenizer) + 5) == ""

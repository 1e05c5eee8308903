"""`omni verify`, on two short sentences and the smallest Whisper."""

import copy
import json
import re
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from omni_core import ConfigError
from omni_core.outputs import Audio
from omni_entrypoints import Omni
from omni_entrypoints.cli.commands import app
from omni_entrypoints.cli.verify import checks, numbers, trial
from omni_entrypoints.cli.verify.checks import Take
from omni_entrypoints.engine.call import Call
from testing.checkpoints import tiny_qwen2_5_omni, tiny_qwen3_omni, tiny_tts
from testing.harness.serving import SMALL_FLAGS

WHISPER = "openai/whisper-tiny"


@pytest.fixture(scope="module", autouse=True)
def briefly():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(numbers, "Speller", cache(numbers.Speller))
        patch.setattr(trial, "SENTENCES", trial.SENTENCES[:2])
        patch.setattr(sys.modules["omni_entrypoints.cli.verify"], "log_to_stderr", lambda level: None)
        yield


@pytest.fixture
def babbling(monkeypatch):
    """Random weights speak up to the limit."""
    monkeypatch.setattr(trial, "SECONDS_PER_TOKEN", 0.06)


def verify(*arguments):
    """The exit code, the four verdicts and the output."""
    result = CliRunner().invoke(
        app, ["verify", *map(str, arguments), "--whisper", WHISPER], catch_exceptions=False
    )
    return result.exit_code, " ".join(re.findall(r"\| (PASS|FAIL|SKIP) \|", result.stdout)), result.stdout


@pytest.fixture(scope="module")
def cascade():
    """The command's results, and the evidence behind them."""
    seen, judge = [], checks.judge
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checks, "judge", lambda evidence: seen.append(evidence) or judge(evidence))
        return *verify(), *seen


def test_the_cascade_passes(cascade):
    code, verdicts, shown, evidence = cascade
    assert (code, verdicts) == (0, "PASS PASS PASS PASS")
    assert shown.startswith("### omni verify cascade: PASS")
    assert len(evidence.single) == 4 and len(evidence.whole) == 2
    assert "| Stage thinker | on cpu in float32" in shown and re.search(r"omni-core \d.*torch \d", shown)


def test_a_wrong_reading_of_a_number_fails(cascade):
    evidence, speller = copy.deepcopy(cascade[-1]), numbers.Speller(cascade[-1].wav2vec2)
    verdicts = {
        "three fifty in nineteen eighty-four": "PASS",
        "dollar three point five zero in nineteen eighty-four": "FAIL",
        "three point five dollars in nineteen eighty-four": "FAIL",
        "three dollars and fifty cents in nineteen hundred eighty-four": "FAIL",
    }
    left_out = {"listener": {"model": "none"}, "thinker": {"model": "none"}}
    with Omni("cascade", stage_overrides=left_out) as omni:
        for reading, verdict in verdicts.items():
            prompt = {"additional_information": {"text": f"The ticket cost {reading}."}}
            sound = omni.generate(prompt, use_tqdm=False)[0].multimodal_output["audio"].numpy()
            evidence.numbers.heard = speller.hear(sound, evidence.rate)
            assert checks.judge(evidence)[-1].verdict == verdict, evidence.numbers.heard


def test_random_weights_fail_only_by_ear_and_nothing_private_is_shown(tmp_path, babbling):
    model = tiny_tts.write(tmp_path / "tiny")
    private = ["--env", '{"KEY": "hush"}', "--tokenizer", model, "--custom-voice-dir", tmp_path / "hush"]
    code, verdicts, shown = verify(model, "--voice", "ryan", *private, *SMALL_FLAGS)
    assert (code, verdicts) == (1, "FAIL PASS PASS FAIL"), shown
    assert "2 of 2 cut off" in shown and "chunks against 2," in shown and "voice ryan" in shown
    assert shown.startswith("### omni verify .../tiny: FAIL") and "load_format 'dummy'" in shown
    assert not any(word in shown for word in ("hush", tmp_path.name, f"{Path.home()}/"))


@pytest.mark.parametrize(
    ("kind", "spoils", "verdicts", "task"),
    [
        # Only a first chunk's size does not depend on the stages' pace.
        ("voice_design", lambda engine, sizes: sizes == [1], "FAIL FAIL PASS FAIL", "A calm adult voice"),
        (
            "base",
            lambda engine, sizes: sum(engine.request_counts()) > 1,
            "FAIL PASS FAIL FAIL",
            "cloned from Piper",
        ),
    ],
    ids=["a chunk of a stream", "a request in company"],
)
def test_spoiled_sound_fails_its_own_check(kind, spoils, verdicts, task, tmp_path, monkeypatch, babbling):
    chunks = Call.__aiter__

    async def spoiled(call):
        sizes = []
        async for stage, chunk in chunks(call):
            if isinstance(chunk, Audio) and chunk.codes is not None:
                sizes.append(len(chunk.codes))
                if spoils(call._orchestrator, sizes):
                    chunk = replace(chunk, samples=chunk.samples * 0.99)
            yield stage, chunk

    monkeypatch.setattr(Call, "__aiter__", spoiled)
    _, found, shown = verify(tiny_tts.write(tmp_path, kind), *SMALL_FLAGS)
    assert found == verdicts and task in shown, shown


@pytest.mark.parametrize(
    ("save", "method"),
    [
        (tiny_qwen2_5_omni.describe, "against the exact one"),
        (lambda folder: tiny_qwen3_omni.write(folder, weights=False), "from a second start"),
    ],
    ids=["qwen2.5", "qwen3"],
)
def test_a_model_that_answers_is_scored_against_its_own_text(save, method, tmp_path, babbling):
    no_media = json.dumps({"image": 0, "video": 0})
    _, verdicts, shown = verify(save(tmp_path), "--limit-mm-per-prompt", no_media, *SMALL_FLAGS)
    assert verdicts == "FAIL PASS PASS SKIP" and method in shown, shown
    assert "scored by its own text" in shown and trial.SENTENCES[0] not in shown


def test_a_model_that_cannot_speak_is_told_so(tmp_path):
    model = tiny_qwen3_omni.write(tmp_path, talker=False, weights=False)
    with pytest.raises(ConfigError, match="cannot speak"):
        verify(model, "--limit-mm-per-prompt", '{"image": 0, "video": 0}', *SMALL_FLAGS)


def rounded(samples):
    return samples * (1 + 0.02 * np.random.default_rng(0).standard_normal(len(samples)))


def with_a_gap(samples):
    return np.where(abs(np.arange(len(samples)) / len(samples) - 0.4) < 0.2, 0, samples)


@pytest.mark.parametrize(
    ("change", "in_float32", "in_bfloat16"),
    [
        (lambda take: {"samples": rounded(take.samples)}, "FAIL", "PASS"),
        (lambda take: {"samples": with_a_gap(take.samples)}, "FAIL", "FAIL"),
        (lambda take: {"samples": take.samples[:-1]}, "FAIL", "FAIL"),
        (lambda take: {"samples": take.samples * np.nan}, "FAIL", "FAIL"),
        (lambda take: {"error": "The worker died."}, "FAIL", "FAIL"),
        (lambda take: {"codes": np.ones((1, 1)), "heard": take.text}, "FAIL", "PASS"),
        (lambda take: {"codes": np.ones((1, 1)), "heard": "Something else."}, "FAIL", "FAIL"),
        (lambda take: {"codes": np.ones((1, 1)), "heard": take.text, "cut_off": True}, "FAIL", "FAIL"),
    ],
    ids=["rounding", "gap", "length", "nan", "error", "other codes", "other words", "no end"],
)
def test_a_comparison_allows_only_what_the_dtype_explains(cascade, change, in_float32, in_bfloat16):
    for dtype, verdict in (("float32", in_float32), ("bfloat16", in_bfloat16)):
        for row in (1, 2):
            evidence = copy.deepcopy(cascade[-1])
            evidence.stages["thinker"] = replace(evidence.stages["thinker"], dtype=dtype)
            take = evidence.whole[-1][1] if row == 1 else evidence.batched[-1]
            vars(take).update(change(take))
            wanted = [verdict if at == row else "PASS" for at in range(4)]
            assert [result.verdict for result in checks.judge(evidence)] == wanted


def test_what_cannot_be_compared_does_not_pass(cascade):
    evidence = copy.deepcopy(cascade[-1])
    evidence.stages["thinker"] = replace(evidence.stages["thinker"], dtype="bfloat16")
    evidence.whole, evidence.single[0].heard = [], ""
    for take in evidence.batched:
        take.text += " And more."
    assert [result.verdict for result in checks.judge(evidence)] == ["FAIL", "SKIP", "SKIP", "PASS"]


@pytest.mark.parametrize(
    ("heard", "errors"),
    [("I've got 21 hats", 0), ("i have got twenty one cats!", 1), ("Well, I have 21 hats.", 2), ("", 5)],
)
def test_word_errors_count_words_and_not_spelling(heard, errors):
    assert checks.word_errors(Take("I have got twenty-one hats.", heard=heard)) == (errors, 5)

"""A checkpoint's generation_config.json sets the default sampling and length."""

import json

import pytest
from msgspec.structs import replace

from omni_core import ConfigError, Deployment, SamplingParams, StageOptions
from omni_core.request import Request, Speech
from omni_models import qwen2_5_omni, qwen3_omni, qwen3_tts
from omni_models.processing.generation_config import read_generation_config
from testing.checkpoints import tiny_qwen2_5_omni, tiny_qwen3_omni, tiny_tts
from testing.harness import stages

DUMMY = Deployment(defaults=StageOptions(load_format="dummy"))
THINKING = {
    "max_new_tokens": 32768,
    "repetition_penalty": 1.0,
    "temperature": 0.6,
    "top_k": 20,
    "top_p": 0.95,
}
"""The settings of Qwen3-Omni-30B-A3B-Thinking."""
GREEDY = SamplingParams(temperature=0.0, max_tokens=2048)


def describe(package, folder, settings=None):
    if settings is not None:
        (folder / "generation_config.json").write_text(json.dumps(settings))
    return package.family.pipeline(package.family.fetch(str(folder), DUMMY), DUMMY)


def context(thinker):
    return stages.start(thinker, load_format="dummy", max_num_seqs=1).model.shape.default_max_model_len


def test_a_thinking_checkpoint_samples_and_has_room_for_its_answer(tmp_path):
    folder = tiny_qwen3_omni.write(tmp_path, talker=False, weights=False)
    [thinker] = describe(qwen3_omni, folder, THINKING).numbered
    assert thinker.sampling == SamplingParams(temperature=0.6, top_k=20, top_p=0.95, max_tokens=32768)
    assert context(thinker) == 8192 + 32768


def test_instruct_stays_greedy_and_its_talker_samples(tmp_path):
    thinker, talker, _ = describe(qwen3_omni, tiny_qwen3_omni.write(tmp_path, weights=False)).numbered
    assert (thinker.sampling, context(thinker)) == (GREEDY, 32768)
    published = SamplingParams(temperature=0.9, top_k=50, repetition_penalty=1.05, max_tokens=4096, seed=42)
    assert talker.sampling == published


@pytest.mark.parametrize("package", [qwen3_omni, qwen2_5_omni])
def test_each_stage_takes_the_settings_that_name_it(package, tmp_path):
    if package is qwen3_omni:
        tiny_qwen3_omni.write(tmp_path, weights=False)
    else:
        tiny_qwen2_5_omni.describe(tmp_path)
    thinker, talker, _ = (stage.sampling for stage in describe(package, tmp_path).numbered)
    assert talker.max_tokens == 4096
    settings = {"temperature": 0.7, "max_new_tokens": 9, "thinker_max_new_tokens": 99, "talker_top_k": 7}
    assert [stage.sampling for stage in describe(package, tmp_path, settings).numbered[:2]] == [
        replace(thinker, temperature=0.7, max_tokens=99),
        replace(talker, top_k=7),
    ]


def test_qwen3_tts_makes_no_more_frames_than_its_file_allows_unless_asked(tmp_path):
    pipeline = describe(qwen3_tts, tiny_tts.write(tmp_path), {"max_new_tokens": 70})
    processor, sampling = pipeline.processor(), [stage.sampling for stage in pipeline.numbered]

    def limit(**fields):
        plan = processor.plan(Request(sampling=sampling, speech=Speech(**fields)), {"talker": 999})
        return plan.legs[0].sampling.max_tokens

    assert [limit(text="A"), limit(text="Good day."), limit(text="A", max_new_tokens=80)] == [62, 70, 80]


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        ({"_from_model_config": True}, {}),
        ({"temperature": None, "top_p": None, "top_k": None, "repetition_penalty": None}, {}),
        ({"do_sample": True}, {"temperature": 1.0}),
        ({"top_p": 0.9}, {"temperature": 1.0, "top_p": 0.9}),
        ({"do_sample": False, "temperature": 0.6}, {}),
        ({"repetition_penalty": 1.2, "max_new_tokens": 5}, {"repetition_penalty": 1.2, "max_tokens": 5}),
    ],
)
def test_what_the_file_leaves_out_keeps_its_default(tmp_path, settings, changes):
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    assert read_generation_config(tmp_path).over(GREEDY) == replace(GREEDY, **changes)


@pytest.mark.parametrize("settings", [{"top_p": 2}, {"top_p": "high"}])
def test_a_bad_setting_is_named_at_the_start(tmp_path, settings):
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    with pytest.raises(ConfigError, match=r"generation_config\.json.*top_p"):
        read_generation_config(tmp_path).over(GREEDY)

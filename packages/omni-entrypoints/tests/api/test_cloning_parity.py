"""Voices cloned from files through `Omni`, against the reference implementation reading the same files."""

import base64

import pytest

from omni_entrypoints import Omni
from testing.reference.parity import WRITTEN, Spoken, assert_same, expected
from testing.reference.reference_cases import CASES, RECORDINGS

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def omni():
    no_ban = {"talker": {"silence_ban_frames": 0}}  # The reference has no ban on silence.
    with Omni(WRITTEN / "base", dtype="float32", stage_overrides=no_ban) as omni:
        yield omni


def data_url(path):
    return "data:audio/wav;base64," + base64.b64encode(path.read_bytes()).decode()


def assert_references(omni, cases, source=str):
    prompts = [
        {
            "temperature": 0,
            "additional_information": {
                "text": case.text,
                "ref_audio": source(WRITTEN / "cases" / f"{name}.wav"),
                "ref_text": case.ref_text,
                "x_vector_only_mode": case.x_vector_only_mode,
                "max_new_tokens": case.max_new_tokens,
            },
        }
        for name, case in cases.items()
    ]
    for index, (name, output) in enumerate(zip(cases, omni.generate(prompts), strict=True)):
        assert (output.request_id.partition("_")[0], output.error) == (str(index), None)
        sound = output.multimodal_output
        assert_same(Spoken(sound["codes"].numpy(), sound["audio"].numpy()), expected(name))


def test_four_clones_in_one_offline_batch(omni):
    names = ["x_vector", "long_clip", "text_shorter_than_clip", "text_as_long_as_clip"]
    assert_references(omni, {name: CASES[name] for name in names})


@pytest.mark.parametrize("source", [str, data_url], ids=["path", "data_url"])
def test_mono_and_stereo_clips_at_any_rate(omni, source):
    assert_references(omni, RECORDINGS, source)

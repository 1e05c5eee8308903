"""All pieces of a long text, and all sentences of a socket, are in one voice."""

import json

import pytest
from websockets.sync.client import connect

from omni_entrypoints import Omni
from omni_entrypoints.engine import segments
from omni_models.qwen3_tts import cloning
from testing.checkpoints import tiny_tts
from testing.harness.serving import SMALL, attached, tones

TEXT = "The first sentence. A second one follows. And here is the third."
PIECES = ["The first sentence.", "A second one follows.", "And here is the third."]


@pytest.fixture(autouse=True)
def side_by_side(monkeypatch):
    monkeypatch.setattr(
        "omni_core.orchestrator.requests.admission.Admission.has_spare_room", lambda self: True
    )


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(segments, "SHORT_BYTES", 30)
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 25)


def planned_speech(omni, monkeypatch):
    """Grows with each piece that is planned."""
    orchestrator, seen = omni._engine.orchestrator, []
    plan = orchestrator.plan

    def noting(request, **options):
        seen.append(request.speech)
        return plan(request, **options)

    monkeypatch.setattr(orchestrator, "plan", noting)
    return seen


def read(omni, text, **information):
    prompt = {"additional_information": {"text": text, "max_new_tokens": 3, **information}, "min_tokens": 3}
    return omni.generate(prompt, use_tqdm=False)[0].multimodal_output["codes"].tolist()


def test_a_designed_voice_goes_on_from_the_first_piece(tmp_path, monkeypatch):
    with Omni(tiny_tts.write(tmp_path, "voice_design"), **SMALL, async_chunk=False) as omni:
        planned = planned_speech(omni, monkeypatch)
        codes = read(omni, TEXT, instruct="Deep.")
        assert len(codes) == 9 and planned[0].ref_codes is None
        later = [(one.text, one.ref_text, one.ref_codes.tolist()) for one in planned[-2:]]
        assert later == [(piece, PIECES[0], codes[:3]) for piece in PIECES[1:]]

        codes = read(
            omni, f"# Hi\n{TEXT}", instruct="Deep."
        )  # A heading alone is too short to keep a voice by.
        assert (planned[-1].ref_text, planned[-1].ref_codes.tolist()) == (f"# Hi {PIECES[0]}", codes[:6])

        with (
            attached(omni, "tiny") as http,
            connect(f"ws://127.0.0.1:{http.base_url.port}/v1/audio/speech/stream", proxy=None) as socket,
        ):
            config = {"type": "session.config", "instructions": "Deep.", "max_new_tokens": 3}
            text, done = {"type": "input.text", "text": TEXT}, {"type": "input.done"}
            first = config | {"split_granularity": "sentence"}
            other = [config, text | {"text": "Anew."}, done, {"type": "session.close"}]
            planned.clear()
            for message in (first, text, done, text | {"text": "More."}, done, *other):
                socket.send(json.dumps(message))
            assert sum(isinstance(message, bytes) for message in socket) == 5
        spoken = [one for one in planned if one.text != "Hello."]
        assert [one.ref_text for one in spoken] == [None, *[PIECES[0]] * 3, None]
        assert len({one.ref_codes.tobytes() for one in spoken[1:4]}) == 1


def test_a_clip_is_resampled_and_encoded_once(tmp_path, monkeypatch):
    resampled, resample = [], cloning.soxr.resample
    monkeypatch.setattr(cloning.soxr, "resample", lambda *a, **k: resampled.append(1) or resample(*a, **k))
    voice = {"ref_audio": (tones(1.2, 16000), 16000), "ref_text": "La."}
    with Omni(tiny_tts.write(tmp_path, "base"), **SMALL) as omni:
        assert len(read(omni, TEXT, **voice)) == 9
        assert (len(resampled), omni._engine.orchestrator.usage()["encoder"].cache_hits) == (1, 2 * 2)
        assert len(read(omni, [TEXT], voice_clone_prompt=[{"ref_spk_embedding": [0.1] * 48}])) == 9

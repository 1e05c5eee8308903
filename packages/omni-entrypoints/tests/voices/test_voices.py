"""Saved voices and aliases through real engines, two of which share a folder."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import pytest
import torch

from omni_core import Deployment, InvalidRequestError, SamplingParams
from omni_core.request import Request, Speech
from omni_entrypoints import Omni
from omni_entrypoints.voices import Voices, saved
from omni_entrypoints.voices.record import describe
from omni_entrypoints.voices.store import Store
from omni_models.processing.voices import ALIASES
from omni_models.qwen3_tts import family
from testing.checkpoints import tiny_tts
from testing.harness.inspection import submitted_count
from testing.harness.serving import SMALL, attached, data_url, frames, refusal, tones, until, wav_bytes
from testing.media.clips import recording

VOICES = "/v1/audio/voices"
CLIP, OTHER = wav_bytes(tones(1.2, 44100, 2), 44100), recording("live webm", 1.5, 48000)
WORDS = "La la."
EMBEDDING = np.linspace(-1, 1, tiny_tts.WIDTH).tolist()
OPENAI = ["alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage"]
OPENAI += ["shimmer", "verse"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("voices") / "saved")


@pytest.fixture(scope="module")
def start(tmp_path_factory, store):
    model = tiny_tts.write(tmp_path_factory.mktemp("base"), "base")
    return lambda: Omni(model, custom_voice_dir=str(store.folder), **SMALL)


@pytest.fixture(scope="module")
def omni(start):
    with start() as omni:
        yield omni


@pytest.fixture(scope="module")
def http(omni):
    with attached(omni, "tts") as client:
        yield client


@pytest.fixture(autouse=True)
def empty(store):
    for path in store.folder.glob("**/*.*"):
        path.unlink()


def upload(http, name, clip=CLIP, **fields):
    files = {"audio_sample": ("clip.bin", clip)} if clip else None
    return http.post(VOICES, data={"name": name, "consent": "yes", **fields}, files=files)


def speak(http, **fields):
    return http.post("/v1/audio/speech", json=frames(3, **fields))


def said(http, **fields):
    response = speak(http, **fields)
    assert response.status_code == 200, response.text
    return np.frombuffer(response.content, "<i2").astype(int)


def same(one, other):
    """The prefix cache may change the last bit."""
    return one.shape == other.shape and np.abs(one - other).max() <= 2


def by_clip(http, clip=CLIP, **fields):
    return said(http, ref_audio=data_url(clip), **(fields or {"ref_text": WORDS}))


def encoder_work(omni):
    usage = omni._engine.orchestrator.usage()["encoder"]
    return usage.steps + usage.cache_hits


def test_without_overwrite_one_of_two_uploads_of_a_name_is_saved(http, store):
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda clip: upload(http, "anna", clip, overwrite="false"), (CLIP, OTHER)))
    statuses = [reply.status_code for reply in replies]
    assert sorted(statuses) == [200, 409] and store.read("anna")[1] == (CLIP, OTHER)[statuses.index(200)]


def test_the_routes_have_the_contracts_shapes(http, omni):
    assert http.get(VOICES).json() == {"voices": ["default"], "uploaded_voices": []}
    reply = upload(http, "Zoë", ref_text=WORDS, speaker_description="warm").json()
    card = {"consent": "yes", "created_at": pytest.approx(reply["voice"]["created_at"], abs=300)}
    zoe = card | {"name": "Zoë", "file_size": len(CLIP), "mime_type": "audio/wav"}
    zoe |= {"embedding_source": "audio", "embedding_dim": None, "ref_text": WORDS}
    zoe["speaker_description"] = "warm"
    assert reply == {"success": True, "voice": zoe}
    text = json.dumps(EMBEDDING)
    upload(http, "vector", None, speaker_embedding=text, ref_text="").raise_for_status()
    vector = card | {"name": "vector", "file_size": len(text), "mime_type": "application/json"}
    vector |= {"embedding_source": "direct", "embedding_dim": tiny_tts.WIDTH}
    names = ["Zoë", "default", "vector"]
    assert http.get(VOICES).json() == {"voices": names, "uploaded_voices": [zoe, vector]}
    objects = [{"id": name, "name": name} for name in names]
    assert http.get(f"/openai{VOICES}").json()["voices"] == objects
    with attached(omni, "tts", voices_format="objects") as other:
        assert other.get(VOICES).json()["voices"] == objects
    for prefix in ("", "/openai"):
        assert http.get(f"{prefix}/v1/audio/models").json() == {"models": [{"id": "tts", "name": "tts"}]}
    assert http.delete(f"/openai{VOICES}/ZOË").json().keys() == {"success", "message"}
    gone = http.delete(f"{VOICES}/Zoë")
    assert gone.status_code == gone.json()["error"]["code"] == 404


def test_a_saved_voice_sounds_as_its_clip_does(http):
    upload(http, "anna", ref_text=WORDS)
    upload(http, "bare", OTHER)
    upload(http, "vector", None, speaker_embedding=json.dumps(EMBEDDING))
    pairs = [
        (said(http, voice="ANNA"), by_clip(http)),
        (said(http, voice={"id": "anna"}, x_vector_only_mode=True), by_clip(http, x_vector_only_mode=True)),
        (said(http, speaker="bare", task_type="Base"), by_clip(http, OTHER, x_vector_only_mode=True)),
        (said(http, voice="bare", ref_text=WORDS), by_clip(http, OTHER)),
        (said(http, voice="vector"), said(http, speaker_embedding=EMBEDDING)),
    ]
    assert [[same(ours, theirs) for _, theirs in pairs] for ours, _ in pairs] == np.eye(5).tolist()
    assert "a voice of its own" in refusal(speak(http, voice="anna", ref_audio=data_url(CLIP)))
    assert same(said(http, voice="Vivian", speaker_embedding=EMBEDDING), pairs[-1][1])


def test_python_prompts_name_saved_voices_too(http, omni):
    upload(http, "anna", ref_text=WORDS)
    prompts = [
        {"additional_information": {"text": ["Hi."], "ref_audio": CLIP, "ref_text": WORDS}},
        {"additional_information": {"text": ["Hi."], "speaker": ["Anna"]}},
        {"prompt": "Hi.", "additional_information": {"speaker": "anna"}},
    ]
    outputs = omni.generate(prompts, SamplingParams(temperature=0, max_tokens=3), use_tqdm=False)
    first, *others = (output.multimodal_output["codes"].tolist() for output in outputs)
    assert others == [first, first]


def test_a_warm_request_costs_one_stat(http, omni, monkeypatch):
    upload(http, "anna", ref_text=WORDS)
    work, first = encoder_work(omni), said(http, voice="anna")
    stats, stamp = [], Store.stamp
    monkeypatch.setattr(Store, "stamp", lambda *arguments: stats.append(1) or stamp(*arguments))
    for owner, name in [(Store, "read"), (Store, "encoding"), (saved, "decode_sample")]:
        monkeypatch.delattr(owner, name)
    assert same(said(http, voice="anna"), first)
    assert stats == [1] and encoder_work(omni) == work


def test_names_are_text_on_every_route(http):
    for name in ["../../a/b", "<script>alert(1)</script>", "100% 声?#", "x" * 256]:
        assert upload(http, name).json()["voice"]["name"] == name
        assert name in http.get(VOICES).json()["voices"] and len(said(http, voice=name.upper()))
        assert name[:70] in refusal(speak(http, voice="nobody"))
        assert http.delete(f"{VOICES}/{quote(name, safe='')}").json()["success"]
    assert len(refusal(speak(http, voice="x" * 10**6))) < 400


def test_a_bad_upload_loses_nothing(http, store):
    upload(http, "anna")
    before = store.read("anna")
    loud = bytearray(wav_bytes(np.tile(np.float32([1e4, -1e4]), 8000).view(np.int16).reshape(-1, 1), 8000))
    loud[20:22], loud[32:36] = b"\3\0", b"\4\0\x20\0"  # Says that the samples are floats.
    for fields, param, says in [
        ({"clip": None}, "audio_sample", "must be given"),
        ({"speaker_embedding": "[1]"}, "audio_sample", "not both"),
        ({"consent": ""}, "consent", "missing"),
        ({"consent": ["a", "b"]}, "consent", "twice"),
        ({"ref_txt": "a"}, "ref_txt", "'ref_text'"),
        ({"clip": b"no sound" * 99}, "audio_sample", "not readable"),
        ({"clip": wav_bytes(tones(200, 8000), 8000)}, "audio_sample", "limit of 30 s"),
        ({"clip": bytes(loud)}, "audio_sample", "between -1 and 1"),
        ({"clip": None, "speaker_embedding": "[1, 2]"}, "speaker_embedding", "takes 48"),
    ]:
        response = upload(http, "anna", **fields)
        assert says in refusal(response) and response.json()["error"]["param"] == param
    assert "multipart" in refusal(http.post(VOICES, json={"name": "anna"}))
    for kind in ("multipart/form-data", "multipart/form-data; boundary=b"):
        assert "Bad form" in refusal(http.post(VOICES, content=b"junk", headers={"content-type": kind}))
    latin = {"name": (None, "Zoë".encode("latin-1")), "consent": (None, b"yes"), "audio_sample": CLIP}
    assert "UTF-8" in refusal(http.post(VOICES, files=latin))
    assert store.read("anna") == before


def test_damage_costs_one_voice_or_one_encoding(http, store):
    upload(http, "anna", ref_text=WORDS)
    upload(http, "bob")
    for path in [*store.folder.glob("bob*"), *store.folder.glob("encoded/anna*")]:
        path.write_bytes(path.read_bytes()[:-99])
    store.save(describe(b"[1]", "direct", "narrow", "yes")[0], b"[1]")
    assert "is damaged" in refusal(speak(http, voice="bob"))
    assert "saved voice 'narrow'" in refusal(speak(http, voice="narrow"))
    assert same(said(http, voice="anna"), by_clip(http))
    listing = http.get(VOICES).json()
    assert listing["voices"] == ["anna", "default", "narrow"] and "bob-" in listing["unreadable_voices"][0]
    assert http.delete(f"{VOICES}/bob").json()["success"]


def test_a_folder_that_takes_no_writes_serves_its_voices(http, store):
    store.save(describe(CLIP, "audio", "anna", "yes", WORDS)[0], CLIP)
    (store.folder / ".lock").unlink(missing_ok=True)
    (store.folder / ".lock").mkdir()  # Unlike permissions, this stops root too.
    try:
        assert same(said(http, voice="anna"), by_clip(http))
        assert "Cannot use the voice folder" in upload(http, "bob").json()["error"]["message"]
    finally:
        (store.folder / ".lock").rmdir()


def test_on_base_an_alias_is_a_saved_voice_or_the_requests_own(http):
    assert "Save one under that name" in refusal(speak(http, voice="nova"))
    assert "no voice of its own" in refusal(speak(http))
    upload(http, "Nova", ref_text=WORDS)
    upload(http, "default", OTHER, ref_text=WORDS)
    nova, other = by_clip(http), by_clip(http, OTHER)
    assert same(said(http, voice="nova"), nova)
    assert same(by_clip(http, OTHER, voice="nova", ref_text=WORDS), other)
    assert same(said(http, voice="onyx"), other) and same(said(http), other)
    assert "'Nova', 'default'" in refusal(speak(http, voice="nobody"))


def test_a_second_engine_shares_the_folder_until_its_weights_change(http, store, start):
    upload(http, "anna", ref_text=WORDS)
    anna, other = by_clip(http), by_clip(http, OTHER)
    with start() as second, attached(second, "tts") as there, ThreadPoolExecutor(1) as pool:
        # It works out its fingerprint, and encodes nothing.
        assert same(said(there, voice="anna"), anna) and encoder_work(second) == 1
        upload(http, "anna", OTHER, ref_text=WORDS)
        assert same(said(there, voice="anna"), other) and encoder_work(second) == 1
        http.delete(f"{VOICES}/anna")
        assert "Unknown voice" in refusal(speak(there, voice="anna"))
        store.save(describe(CLIP, "audio", "anna", "yes", WORDS)[0], CLIP)
        assert same(said(there, voice="anna"), anna)

        def update(value):
            second.start_weight_update()
            second.update_weights({"speaker_encoder.fc.bias": torch.full([tiny_tts.WIDTH], value)})
            second.finish_weight_update(weight_version=0)

        update(30.0)
        updated = said(there, voice="anna")
        assert same(updated, by_clip(there)) and not same(updated, anna)
        assert len(list(store.folder.glob("encoded/*"))) == 2

        second.pause_generation()
        waiting = pool.submit(said, there, voice="anna")
        until(lambda: submitted_count(second))
        update(-30.0)
        second.resume_generation()
        assert same(waiting.result(120), by_clip(there)) and not same(waiting.result(), updated)
    assert same(said(http, voice="anna"), anna)


def resolved(voices, **fields):
    return asyncio.run(voices.resolve(Request(sampling=[SamplingParams(max_tokens=9)] * 2, **fields)))


def documented(column):
    page = (Path(__file__).parents[4] / "docs/guide/voices.md").read_text().partition("## OpenAI's names")[2]
    rows = [line.split("|")[1:] for line in page.splitlines() if line.startswith("| `")]
    table = {name: row[column].strip(" `") for row in rows for name in re.findall(r"\w+", row[0])}
    return {name: table[name] for name in OPENAI}


@pytest.mark.parametrize(
    ("presets", "expected"),
    [
        (tuple(tiny_tts.SPEAKERS), documented(1)),
        (("aiden", "chelsie", "ethan"), documented(2)),
        (("chelsie", "ethan"), documented(3)),
        (tuple(documented(4).values()), documented(4)),
        (("Chelsie", "Ethan"), {"alloy": "Chelsie", "Onyx": "Ethan", "echo": "Ethan"}),
        (("Echo", "aiden"), {"alloy": "Echo", "ash": "aiden", "echo": "echo"}),
        (("en_US-ljspeech-medium",), {"alloy": "default", "nobody": "nobody"}),
    ],
)
def test_aliases_follow_the_table_and_a_real_voice_wins(presets, expected):
    pipeline = SimpleNamespace(voices=presets, voice_languages={}, reader=0)
    voices = Voices(
        SimpleNamespace(pipeline=pipeline, processor=SimpleNamespace(cloner=None), loras={}), None
    )
    for name, speaker in expected.items():
        assert resolved(voices, voice=name).voice == speaker
        assert resolved(voices, speech=Speech(text="Hi", voice=name)).speech.voice == speaker


@pytest.mark.parametrize(("kind", "speakers"), [("custom_voice", 7), ("voice_design", 1)])
def test_a_checkpoint_that_does_not_clone_takes_every_alias_and_no_saved_voice(
    tmp_path, store, kind, speakers
):
    model = str(tiny_tts.write(tmp_path, kind))
    pipeline = family.pipeline({"model": model, "tokenizer": model}, Deployment())
    processor = pipeline.processor()
    voices = Voices(SimpleNamespace(pipeline=pipeline, processor=processor, loras={}), str(store.folder))
    for name in ("anna", "alloy"):
        store.save(describe(CLIP, "audio", name, "yes")[0], CLIP)
    requests = [
        resolved(voices, speech=Speech(text="Hi", voice=name, instructions="Low.")) for name in OPENAI
    ]
    talkers = [processor.plan(request, {"talker": 999}).legs[0].input for request in requests]
    assert list(ALIASES) == OPENAI and len({talker.speaker_id for talker in talkers}) == speakers
    assert asyncio.run(voices.listing()) == (sorted(["default", *pipeline.voices]), [], [])
    with pytest.raises(InvalidRequestError, match=r"is a saved voice.*Base"):
        resolved(voices, voice="anna")
    with pytest.raises(InvalidRequestError, match="Base"):
        asyncio.run(voices.add(CLIP, "audio", name="bob", consent="yes"))

"""Client secrets: what they open, for how long, and what they carry."""

import logging
import time
import types
import typing

import openai
import pytest
from openai.types.realtime import ClientSecretCreateParams, ClientSecretCreateResponse
from openai.types.realtime.client_secret_create_params import ExpiresAfter
from websockets.exceptions import InvalidStatus

from omni_entrypoints import Omni
from omni_entrypoints.server.realtime import client_secrets
from omni_entrypoints.server.realtime.client_secrets import PATH
from testing.checkpoints import tiny_qwen3_omni
from testing.harness.realtime_client import connected, plain
from testing.harness.serving import attached

KEY = "the-servers-key"
PAGE = "https://shop.example"
"""Only ever the value of a header."""


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    folder = tiny_qwen3_omni.write(tmp_path_factory.mktemp("omni"))
    with Omni(folder, device="cpu", max_model_len=256, output_modalities=["text"]) as omni:
        omni._engine.pipeline.numbered[0].sampling.ignore_eos = True
        yield omni


@pytest.fixture(params=[(KEY,), ()], ids=["key", "no key"])
def http(omni, request):
    with attached(omni, "tiny", api_keys=request.param) as client:
        yield client


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=int(time.time()))
    monkeypatch.setattr(client_secrets, "time", types.SimpleNamespace(time=lambda: clock.now))
    return clock


def mint(http, key=KEY, **fields):
    with openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key=key, max_retries=0) as client:
        reply = client.realtime.client_secrets.with_raw_response.create(**fields)
        assert reply.headers["cache-control"] == "no-store"
        return ClientSecretCreateResponse.model_validate_json(reply.text, strict=True)


def browser(http, secret, path="/v1/realtime"):
    return plain(http, path, subprotocols=["realtime", f"openai-insecure-api-key.{secret}"], origin=PAGE)


def status(connection):
    with pytest.raises(InvalidStatus) as refused, connection:
        pass
    return refused.value.response.status_code


def test_a_secret_opens_sessions_with_its_options_from_any_page(http):
    secret = mint(http, session={"type": "realtime", "instructions": "Be kind.", "max_output_tokens": 3})
    assert secret.value.startswith("ek_") and secret.session.instructions == "Be kind."
    with browser(http, secret.value) as page:
        assert page.socket.subprotocol == "realtime"
        assert page.next()["session"]["instructions"] == "Be kind."
        page.send("response.create")
        assert page.until("response.done")[-1]["response"]["usage"]["output_tokens"] == 3
        page.send("session.update", session={"instructions": "Be brief."})
        assert page.next()["session"]["instructions"] == "Be brief."
    with connected(http, "/openai/v1", key=secret.value) as talk:
        assert talk.next()["session"]["instructions"] == "Be kind."
    assert status(browser(http, KEY)) == 403


def test_a_secret_for_transcription(http):
    heard = {"input": {"transcription": {"language": "de"}}}
    secret = mint(http, session={"type": "transcription", "audio": heard})
    with browser(http, secret.value) as page:
        session = page.next()["session"]
    assert secret.session.type == session["type"] == "transcription"
    assert session["audio"]["input"]["transcription"] == {"language": "de"}
    with browser(http, mint(http).value, "/v1/realtime?intent=transcription") as page:
        assert page.next()["session"]["type"] == "transcription"


def test_a_secret_expires_and_its_open_session_goes_on(http, clock):
    brief, usual = mint(http, expires_after={"anchor": "created_at", "seconds": 10}), mint(http)
    assert (brief.expires_at, usual.expires_at) == (clock.now + 10, clock.now + 600)
    clock.now += 9
    with browser(http, brief.value) as page:
        clock.now += 1
        assert status(browser(http, brief.value)) == status(connected(http, key=brief.value)) == 401
        page.send("input_audio_buffer.clear")
        page.until("input_audio_buffer.cleared")
    with browser(http, usual.value) as page:
        assert page.next()["type"] == "session.created"
    assert status(browser(http, usual.value[:-1])) == 401


def test_a_secret_opens_nothing_else(http):
    secret = mint(http).value
    with pytest.raises(openai.AuthenticationError, match="opens only"):
        mint(http, secret)
    for method, path in [("GET", "/v1/models"), ("POST", "/v1/chat/completions"), ("GET", "/v1/realtime")]:
        assert http.request(method, path, headers={"authorization": f"Bearer {secret}"}).status_code == 401
    assert status(browser(http, secret, "/v1/audio/speech/stream")) == 401


def test_who_may_make_a_secret(omni):
    with attached(omni, "tiny", api_keys=("ek_key",)) as http:
        assert http.post(PATH).status_code == 401
        assert mint(http, "ek_key").value
    with attached(omni, "tiny") as http:
        assert http.post(PATH).status_code == 200
        assert http.post(PATH, headers={"origin": PAGE}).status_code == 403


def test_a_bad_request_is_named(http):
    for fields, cause in [
        ({"expires_after": {"seconds": 9}}, "expires_after"),
        ({"expires_after": {"seconds": 7201}}, "expires_after"),
        ({"expires_after": {"anchor": "now"}}, "anchor"),
        ({"session": {"type": "realtime", "prompt": {"id": "x"}}}, "session.prompt"),
        ({"session": {"type": "realtime", "instructions": "word " * 300}}, "context"),
        ({"session": {"type": "realtime", "tracing": {"group_id": "x" * (1 << 20)}}}, "1 MiB"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            mint(http, **fields)


def test_the_body_has_the_sdks_fields():
    for ours, theirs in [
        (client_secrets.ClientSecretBody, ClientSecretCreateParams),
        (client_secrets.Expiry, ExpiresAfter),
    ]:
        assert set(ours.__struct_fields__) == set(typing.get_type_hints(theirs))


def test_a_full_store_keeps_its_secrets_and_has_room_once_they_expire(http, clock, monkeypatch):
    monkeypatch.setattr(client_secrets, "MAX_STORE_BYTES", 3 * client_secrets.ENTRY_BYTES)
    first, _ = mint(http), mint(http, expires_after={"seconds": 10})
    with pytest.raises(openai.RateLimitError, match="expires_after"):
        mint(http)
    clock.now += 10
    for secret in (first, mint(http)):
        with browser(http, secret.value) as page:
            assert page.next()["type"] == "session.created"


def test_no_secret_or_key_is_logged(http, caplog):
    caplog.set_level(logging.DEBUG, "uvicorn.error")
    caplog.set_level(logging.DEBUG, "omni")
    secret = mint(http).value
    for connection in (browser(http, secret), connected(http, key=secret), connected(http, key=KEY)):
        with connection as client:
            client.next()
    assert "authorization: (hidden)" in caplog.text.lower()
    assert secret not in caplog.text and KEY not in caplog.text

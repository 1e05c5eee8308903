"""The shell scripts that start a server, and the Gradio demos that some of them start beside it."""

import json
from contextlib import closing

import httpx
import pytest
from gradio_client import Client, handle_file

import runs
from checkpoints import BASE, CUSTOM_VOICE, REPLY, SAMPLES, VOICE_DESIGN
from programs import length
from testing.harness.serving import data_url


@pytest.mark.parametrize("model", [CUSTOM_VOICE, VOICE_DESIGN, BASE])
@pytest.mark.parametrize("name", runs.SERVER_LAUNCHERS)
def test_a_server_launcher(name, model, checkout, media):
    voices = {
        CUSTOM_VOICE: {"voice": "vivian"},
        VOICE_DESIGN: {"instructions": "Calm"},
        BASE: {"ref_audio": data_url((media / "sample.wav").read_bytes()), "ref_text": "Hi."},
    }
    url, body = f"http://127.0.0.1:{checkout.port}", {"input": "Hello.", "model": model} | voices[model]
    with checkout.started("bash", checkout.copy(name), model.rpartition("-")[2]) as process:
        checkout.wait_for(process, f"{url}/health")
        reply = httpx.post(f"{url}/v1/audio/speech", json=body, timeout=120).raise_for_status()
    (checkout.folder / "reply.wav").write_bytes(reply.content)
    assert checkout.lengths() == [SAMPLES[model]]


@pytest.mark.parametrize("run", runs.OMNI_DEMOS, ids=str)
def test_a_demo_of_an_omni_model(run, checkout, media):
    url = f"http://127.0.0.1:{checkout.page_port}"
    audio, image, video = (handle_file(media / f"sample.{suffix}") for suffix in ("wav", "jpg", "mp4"))
    with checkout.started("bash", checkout.copy(run.example)) as process:
        checkout.wait_for(process, url)
        with closing(Client(url, download_files=checkout.folder / "saved", analytics_enabled=False)) as page:
            text, sound = page.predict(
                "Hello?", audio, image, video, True, None, False, api_name="/run_inference"
            )
            assert text == REPLY and length(sound) == SAMPLES[run.model]
            # When it streams, the page shows only the newest chunk of audio.
            text, sound = page.predict(
                "Hello?", None, None, None, False, None, True, api_name="/run_inference"
            )
            assert text == REPLY and length(sound)


def test_the_speech_demo(checkout):
    """Its player takes the reply to `stream: true` for raw audio."""
    url = f"http://127.0.0.1:{checkout.page_port}"
    with checkout.started("bash", checkout.copy(runs.SPEECH_DEMO)) as process:
        checkout.wait_for(process, url)
        with closing(Client(url, download_files=checkout.folder / "saved", analytics_enabled=False)) as page:
            form = ("Hello.", "CustomVoice", "ryan", "Auto", "", None, "", "", False, "wav", 1.0)
            _, sound = page.predict(False, *form, api_name="/on_generate")
            assert length(sound) == SAMPLES[CUSTOM_VOICE]
            request, _ = page.predict(True, *form, api_name="/on_generate")
        body = {key: value for key, value in json.loads(request).items() if key != "_nonce"}
        played = httpx.post(f"{url}/proxy/v1/audio/speech", json=body, timeout=120).raise_for_status()
        assert len(played.content) == 2 * SAMPLES[CUSTOM_VOICE]

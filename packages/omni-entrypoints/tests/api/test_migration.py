"""Scripts, files and command lines as vLLM-Omni's users of both eras write them, on running engines."""

import asyncio
import re
import ssl
import subprocess
from argparse import Namespace

import httpx
import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from omni_core import InvalidRequestError
from omni_entrypoints import SamplingParams
from omni_entrypoints.api.prompts import to_request
from omni_entrypoints.async_omni import AsyncOmni
from omni_entrypoints.omni import Omni
from testing.checkpoints import tiny_qwen2_5_omni, tiny_tts
from testing.harness.inspection import as_async, first_pids
from testing.harness.serving import FRAME, attached, launched, until
from testing.harness.stage_files import NEW, OLD, write

HERE = {"device": "cpu", "load_format": "dummy"}
QUESTION = "<|im_start|>user\n{}Hello.<|im_end|>\n<|im_start|>assistant\n"
PAGE = "http://localhost:3000"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny_qwen2_5_omni.describe(tmp_path_factory.mktemp("omni"))


@pytest.fixture(scope="module")
def tts(tmp_path_factory):
    return tiny_tts.write(tmp_path_factory.mktemp("tts"))


@pytest.fixture(scope="module")
def old(qwen):
    keywords = {"log_stats": True, "batch_timeout": 5, "init_timeout": 600, "shm_threshold_bytes": 65536}
    with Omni(model=str(qwen), stage_configs_path=str(write(qwen, OLD)), **keywords, **HERE) as omni:
        yield omni


async def read(outputs):
    return [output async for output in outputs]


def test_an_old_script_with_an_old_file(old):
    assert [stage.engine_args.max_num_seqs for stage in old.stage_configs[:2]] == [3, 2]
    assert (old.num_stages, old.stage_configs[0].engine_args.max_model_len) == (3, 896)
    prompt = {
        "prompt": QUESTION.format("<|audio_bos|><|AUDIO|><|audio_eos|><|vision_bos|><|IMAGE|><|vision_eos|>"),
        "multi_modal_data": {"audio": (np.zeros(8000, "f"), 16000), "image": Image.new("RGB", (56, 56))},
        "mm_processor_kwargs": {"use_audio_in_video": False},
    }
    sampling = [SamplingParams(temperature=0.0, max_tokens=3, ignore_eos=True, seed=42, detokenize=True)]
    sampling += old.default_sampling_params_list[1:]
    text, audio, short = old.generate(
        [prompt, prompt | {"modalities": ["text"]}], sampling, py_generator=True
    )
    assert [output.final_output_type for output in (text, audio, short)] == ["text", "audio", "text"]
    [output] = text.request_output
    assert len(output.outputs[0].token_ids) == 3 and output.outputs[0].text == short.outputs[0].text
    [output] = audio.request_output
    sound = output.multimodal_output["audio"].float().detach().cpu().numpy()
    assert len(output.outputs[0].token_ids) == 12 and sound.ndim == 1 and sound.any()
    with pytest.raises(ValueError, match="one entry for each of 3"):
        old.generate(prompt, sampling[:2])


def test_an_old_async_script_gets_the_files_defaults_and_whole_audio(old):
    outputs = asyncio.run(read(as_async(old).generate(QUESTION.format(""), "mine", None)))
    *_, text = (output for output in outputs if output.final_output_type == "text")
    [audio] = (output for output in outputs if output.final_output_type == "audio")
    assert len(text.request_output.outputs[0].token_ids) == 5 and audio.request_id == "mine"


def test_text_read_through_request_output_is_right_both_joined_and_as_the_last_piece(old):
    def texts(*arguments, **keywords):
        outputs = as_async(old).generate(
            QUESTION.format(""), *arguments, output_modalities=["text"], **keywords
        )
        pieces = asyncio.run(read(outputs))
        return [one.outputs[0].text for one in pieces], [one.request_output.outputs[0].text for one in pieces]

    cumulative, read_as_of_0_20 = texts(request_id="mine", sampling_params_list=None)
    assert len(cumulative) > 1 and cumulative[-2]
    assert "".join(read_as_of_0_20) == read_as_of_0_20[-1] == cumulative[-1]
    cumulative, read_as_of_0_16 = texts("mine")
    assert read_as_of_0_16 == cumulative


def test_vllms_other_forms_of_media_are_taken(old):
    def ids(marks, **media):
        prompt = {"prompt": QUESTION.format(marks), "multi_modal_data": media, "multi_modal_uuids": {}}
        [output] = old.generate(prompt | {"modalities": ["text"], "cache_salt": None, "logit_bias": {}})
        assert output.error is None
        return output.prompt_token_ids

    sound, marks = np.zeros(8000, "f"), "<|audio_bos|><|AUDIO|><|audio_eos|>"
    assert ids(marks, audio=sound) == ids(marks, audio=(sound, 16000)) != ids(marks, audio=(sound, 8000))
    frames, metadata = np.zeros((4, 56, 56, 3), "u1"), {"fps": 30.0, "duration": 8, "total_num_frames": 4}
    prompt = {"prompt": "Hi.", "multi_modal_data": {"video": (frames, metadata)}}
    request = asyncio.run(to_request(prompt, old.default_sampling_params_list, old._engine.media))
    assert request.videos[0].fps == 0.5


@pytest.mark.real_processes
def test_a_new_script_with_a_new_file(tts):
    prompt = {"prompt_token_ids": [0] * 9, "additional_information": {"text": ["Hi."], "speaker": ["ryan"]}}
    args = Namespace(model=tts, deploy_config=write(tts, NEW), task_type="CustomVoice", output_dir="out")
    with AsyncOmni.from_cli_args(args, log_file=tts / "log", **HERE) as engine:

        def speak(sampling=None):
            outputs = engine.generate(prompt=prompt, sampling_params_list=sampling, request_id="")
            return [output.multimodal_output for output in asyncio.run(read(outputs))]

        def codes(**extra):
            own = SamplingParams(temperature=0.5, max_tokens=3, min_tokens=3, seed=1, extra_args=extra)
            return torch.cat([chunk["codes"] for chunk in speak([own, SamplingParams()])]).tolist()

        chunks = speak()
        frames = [len(chunk["audio"]) // FRAME for chunk in chunks]
        assert sum(frames) == 10 and len(frames) > 1 and chunks[0]["sr"].item() == 24000
        assert codes() == codes(subtalker_temperature=0) != codes(subtalker_temperature=1)
        pids = first_pids(engine._engine.orchestrator)
        assert [psutil.Process(pid).environ().get("OMNI_EXAMPLE") for pid in pids.values()] == ["7", None]
    assert "'talker'" in (tts / "log").read_text()


def test_inline_stages_are_what_runs_here_with_a_template_of_the_users(qwen):
    stages = [
        {
            "stage_id": 0,
            "stage_type": "llm",
            "runtime": {"devices": "cpu", "max_batch_size": 8},
            "engine_args": {"model_stage": "thinker", "gpu_memory_utilization": 0.5, "max_model_len": 4096},
        }
    ]
    template = write(qwen, "\ufeffSay: {{ messages[-1].content + '!' }}", "mine.jinja")
    with Omni(model=qwen, stages=stages, load_format="dummy", chat_template=template) as omni:
        [stage] = omni.stage_configs
        assert (stage.final_output, stage.engine_args.max_model_len) == (True, 4096)
        [output] = omni.generate({"prompt": "Hello.", "max_tokens": 10, "ignore_eos": True})
        assert len(output.outputs[0].token_ids) == 10
        [output] = omni.generate({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})
        assert omni.get_tokenizer().decode(output.prompt_token_ids) == "Say: Hi!"
        for more, kept in [({"truncation": True}, 2), ({}, 2), ({"truncation": False}, None)]:
            cut = {"max_length": 2, **more}
            outputs = as_async(omni).generate("One two three", {"max_tokens": 1}, tokenization_kwargs=cut)
            ids = asyncio.run(read(outputs))[-1].prompt_token_ids
            assert ids == omni.get_tokenizer().encode("One two three")[:kept]
        with pytest.raises(InvalidRequestError, match="padding"):
            as_async(omni).generate("Hi", tokenization_kwargs={"padding": True})


def test_a_foreign_page_can_neither_open_a_socket_nor_change_anything(old):
    with attached(old, "tiny") as http:
        own, url = str(http.base_url), f"ws://127.0.0.1:{http.base_url.port}/v1/realtime"
        for method, path in [
            ("POST", "/v1/audio/voices"),
            ("DELETE", "/openai/v1/audio/voices/a"),
            ("POST", "/pause"),
        ]:

            def status(origin, host=own, method=method, path=path):
                headers = {"origin": origin, "host": host.removeprefix("http://")}
                return http.request(method, path, headers=headers).status_code

            assert status(PAGE) == status("null") == 403
            assert status("http://rebound.test", "rebound.test") == 403
            assert status(own) == status(PAGE, PAGE) == http.request(method, path).status_code
        assert http.post("/v1/audio/voices").status_code != 403
        assert "access-control-allow-origin" not in http.get("/v1/models", headers={"origin": PAGE}).headers
        with pytest.raises(InvalidStatus, match="403"):
            connect(url, origin=PAGE, proxy=None)
        with connect(url, origin=own, proxy=None) as socket:
            assert "session.created" in socket.recv(60)


def test_a_command_line_of_the_peers_with_tls_and_an_allowed_origin(tts, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    file = write(tmp_path, NEW.replace("    env: {OMNI_EXAMPLE: 7}\n", ""))
    flags = f"""--omni --stage-configs-path {file} --max_model_len 256 --gpu-memory-utilization 0.9
        --device cpu --load-format dummy --trust-remote-code --enforce-eager --task-type CustomVoice
        --batch-timeout 10 --worker-backend multi_process --async-scheduling --api-key key
        --allowed-origins ["{PAGE}"] --ssl-keyfile {key} --ssl-certfile {certificate}"""
    with launched(tmp_path, tts, *flags.split()) as server:
        until(lambda: "Serving" in server.log or server.process.poll() is not None, 300)
        assert re.search(
            r"'talker'.*max_model_len 256, max_num_seqs 16, gpu_memory_utilization 0.9", server.log
        )
        url, trust = (
            re.search(r"https://[\d.:]+", server.log)[0],
            ssl.create_default_context(cafile=certificate),
        )
        with httpx.Client(base_url=url, verify=trust, timeout=120, trust_env=False) as http:
            asking = {
                "access-control-request-method": "POST",
                "access-control-request-headers": "authorization",
            }
            statuses = [
                http.options("/v1/audio/speech", headers=asking | {"origin": o}).status_code
                for o in (PAGE, "http://other.test")
            ]
            assert statuses == [200, 400]
            http.headers.update({"origin": PAGE, "authorization": "Bearer key"})
            reply = http.post("/v1/audio/speech", json={"input": "Hi.", "response_format": "pcm"})
            assert reply.headers["access-control-allow-origin"] == PAGE
            assert len(reply.content) == 2 * 10 * FRAME
            assert http.delete("/v1/audio/voices/absent").status_code == 404

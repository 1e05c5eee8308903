"""What trainers sample with over HTTP: `n`, token ids in and out, rendered chats, and codes."""

import base64

import pytest
import torch

from omni_entrypoints import Omni
from testing.checkpoints import tiny_qwen3_omni, tiny_tts
from testing.harness.inspection import open_requests
from testing.harness.serving import FRAME, FRONTENDS, SMALL, attached, data_url, events, read_wav, refusal
from testing.media.media_files import image_bytes, noise

SAMPLED = {"n": 3, "seed": 5, "temperature": 0.8, "max_tokens": 4, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hi."}]
IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    folder = tiny_qwen3_omni.write(tmp_path_factory.mktemp("model"))
    with Omni(folder, device="cpu", max_num_requests=8, logprobs_mode="processed_logprobs") as omni:
        yield omni


@pytest.fixture(scope="module")
def http(omni):
    with attached(omni, "tiny") as client:
        yield client


def post(http, path, **body):
    return http.post(path, json=body).raise_for_status().json()


def in_python(omni, ids, **changes):
    """Each sample's ids and logprobs."""
    prompt = {"prompt_token_ids": ids, "modalities": ["text"], "logprobs": 0, **SAMPLED, **changes}
    [output] = omni.generate(prompt, use_tqdm=False)
    return [
        (
            one.token_ids,
            near([step[id].logprob for id, step in zip(one.token_ids, one.logprobs, strict=True)]),
        )
        for one in output.outputs
    ]


def near(values):
    return pytest.approx(values, abs=1e-4)


def listed(choices):
    return [(one["token_ids"], [step["logprob"] for step in one["logprobs"]["content"]]) for one in choices]


def test_every_text_route_gives_the_samples_of_python(omni, http):
    asked = {"messages": HELLO, "modalities": ["text"], "logprobs": True, **SAMPLED, **IDS}
    chat = post(http, "/v1/chat/completions", **asked)
    ids = chat["prompt_token_ids"]
    expected = in_python(omni, ids)
    assert len({str(tokens) for tokens, _ in expected}) == 3
    assert listed(chat["choices"]) == expected and [one["index"] for one in chat["choices"]] == [0, 1, 2]
    assert chat["usage"] == {
        "prompt_tokens": len(ids),
        "completion_tokens": 12,
        "total_tokens": len(ids) + 12,
    }
    assert chat["choices"][0]["logprobs"]["content"][0]["token"] == f"token_id:{expected[0][0][0]}"

    batch = post(http, "/v1/chat/completions/batch", **asked | {"messages": [HELLO] * 2})
    assert listed(batch["choices"]) == expected * 2 and batch["usage"]["prompt_tokens"] == 2 * len(ids)
    plain = post(http, "/v1/completions", prompt=[ids, ids[1:]], logprobs=0, **SAMPLED, **IDS)["choices"]
    found = [(one["token_ids"], one["logprobs"]["token_logprobs"]) for one in plain]
    assert found == expected + in_python(omni, ids[1:]) and plain[3]["prompt_token_ids"] == ids[1:]

    rendered = post(http, "/v1/chat/completions/render", **asked)
    assert (rendered["token_ids"], rendered["features"]) == (ids, None)
    assert listed(post(http, "/inference/v1/generate", **rendered)["choices"]) == expected

    stream = {"stream": True, "stream_options": {"include_usage": True}}
    for path, body in [("/v1/chat/completions", asked), ("/inference/v1/generate", rendered)]:
        *chunks, last = events(http.post(path, json=body | stream))
        choices = [chunk["choices"][0] for chunk in chunks]
        for index, (tokens, _) in enumerate(expected):
            own = [one for one in choices if one["index"] == index]
            assert [token for one in own for token in one.get("token_ids", [])] == tokens
            assert [one["finish_reason"] for one in own if one["finish_reason"]] == ["length"]
        assert last["usage"] == chat["usage"]
    assert not open_requests(omni)


def test_a_requests_logprobs_mode_wins_over_the_engines(omni, http):
    def values(**mode):
        return listed(
            post(http, "/inference/v1/generate", token_ids=[5, 6], sampling_params=asked | mode)["choices"]
        )

    asked = SAMPLED | {"logprobs": 0, "top_k": 1}
    assert {value for _, own in values() for value in own} == {0}
    raw = values(logprobs_mode="raw_logprobs")
    assert raw == in_python(omni, [5, 6], top_k=1, logprobs_mode="raw_logprobs") and max(raw[0][1]) < -0.01


@pytest.mark.skipif(FRONTENDS > 1, reason="It patches the process that plans.")
def test_a_cache_salt_reaches_the_plan(omni, http, monkeypatch):
    salts, plan = [], omni._engine.orchestrator.plan

    def noting(request):
        salts.append(request.cache_salt)
        return plan(request)

    monkeypatch.setattr(omni._engine.orchestrator, "plan", noting)
    post(http, "/v1/chat/completions", messages=HELLO, modalities=["text"], max_tokens=1, cache_salt="a")
    post(http, "/v1/completions", prompt=[5], max_tokens=1, cache_salt="b")
    post(http, "/v1/responses", input="Hi.", max_output_tokens=1, cache_salt="c")
    post(http, "/inference/v1/generate", token_ids=[5], sampling_params={"max_tokens": 1}, cache_salt="d")
    assert salts == [*"abcd"]


def test_generate_takes_what_json_makes_of_sampling_params(http):
    asked = {"max_tokens": 1, "logit_bias": {"9": 100}, "logprobs": 2, "prompt_logprobs": 0, "output_kind": 2}
    reply = post(http, "/inference/v1/generate", token_ids=[5, 6], sampling_params=asked | {"min_p": None})
    [step] = reply["choices"][0]["logprobs"]["content"]
    assert (step["token_id"], step["rank"], step["top_logprobs"][0]["token_id"]) == (9, 1, 9)
    assert [entry and [*entry] for entry in reply["prompt_logprobs"]] == [None, ["6"]]


def test_rendered_images_go_with_other_token_ids(http):
    def asking(text, seed):
        urls = (data_url(image_bytes(noise(64, width, seed)), "image/png") for width in (64, 128))
        parts = [
            *({"type": "image_url", "image_url": {"url": url}} for url in urls),
            {"type": "text", "text": text},
        ]
        return {
            "messages": [{"role": "user", "content": parts}],
            "modalities": ["text"],
            "logprobs": True,
            **SAMPLED,
        }

    chat = post(http, "/v1/chat/completions", **asking("What are these?", 1), **IDS)
    rendered = post(http, "/v1/chat/completions/render", **asking("", 1)) | {
        "token_ids": chat["prompt_token_ids"]
    }
    expected = [(ids, near(values)) for ids, values in listed(chat["choices"])]
    assert listed(post(http, "/inference/v1/generate", **rendered)["choices"]) == expected
    others = post(http, "/v1/chat/completions/render", **asking("", 2))["features"]
    assert (
        listed(post(http, "/inference/v1/generate", **rendered | {"features": others})["choices"]) != expected
    )

    def refused(**changes):
        return refusal(http.post("/inference/v1/generate", json=rendered | {"features": others | changes}))

    assert "they differ" in refused(kwargs_data={"image": others["kwargs_data"]["image"][::-1]})
    assert "in order" in refused(mm_placeholders={"image": others["mm_placeholders"]["image"][::-1]})
    assert "from this server" in refused(kwargs_data={"image": ["gASV", "gASV"]})


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/inference/v1/generate", {"token_ids": []}, "is empty"),
        ("/inference/v1/generate", {"token_ids": [10**9]}, "are 0 to"),
        ("/inference/v1/generate", {"token_ids": [5], "sampling_params": {"heat": 1}}, "heat"),
        ("/inference/v1/generate", {"token_ids": [5], "sampling_params": {"n": 9}}, "--max-num-requests"),
        ("/v1/completions", {"prompt": ["a", "b", "c"], "n": 3}, "These are 9 requests"),
        ("/v1/chat/completions/render", {"messages": HELLO, "modalities": ["audio"]}, "cannot be rendered"),
        ("/inference/v1/speech", {"input": "Hi."}, "a chat's codes"),
    ],
)
def test_what_cannot_be_sampled_is_refused(http, path, body, cause):
    assert cause in refusal(http.post(path, json=body))


def test_a_chat_gives_the_talkers_codes_and_logprobs(omni, http):
    stages = [SAMPLED | {"n": 2}, {"max_tokens": 3, "ignore_eos": True, "seed": 1, "logprobs": 0}, {}]
    _, spoken = omni.generate({"messages": HELLO}, stages, use_tqdm=False)
    asked = {"messages": HELLO, "sampling_params_list": stages}
    whole = [one for one in post(http, "/v1/chat/completions", **asked)["choices"] if "codes" in one]
    chunks = [
        one["choices"][0] for one in events(http.post("/v1/chat/completions", json=asked | {"stream": True}))
    ]
    for index, (choice, sample) in enumerate(zip(whole, spoken.outputs, strict=True)):
        assert_codes(choice, sample)
        own = [one for one in chunks if one["index"] == index and "codes" in one]
        assert_codes(
            {key: [row for one in own for row in one[key]] for key in ("codes", "code_logprobs")}
            | [one for one in chunks if one["index"] == index][-1],
            sample,
        )


def assert_codes(choice, sample):
    assert choice["stop_token_id"] == sample.multimodal_output["stop_token_id"]
    assert choice["codes"] == sample.multimodal_output["codes"].tolist() != []
    torch.testing.assert_close(
        torch.tensor(choice["code_logprobs"]), sample.multimodal_output["logprobs"], atol=1e-4, rtol=0
    )


def test_speech_comes_with_its_codes_and_logprobs(tmp_path):
    with Omni(tiny_tts.write(tmp_path), **SMALL) as omni, attached(omni, "tiny") as http:
        settings = {"n": 2, "seed": 3, "logprobs_mode": "processed_logprobs"}
        prompt = {
            "additional_information": {"text": "Hello.", "max_new_tokens": 4},
            "logprobs": 0,
            **settings,
        }
        [spoken] = omni.generate(prompt, use_tqdm=False)
        reply = post(http, "/inference/v1/speech", input="Hello.", max_new_tokens=4, **settings)
        assert reply["choices"][0]["codes"] != reply["choices"][1]["codes"]
        for choice, sample in zip(reply["choices"], spoken.outputs, strict=True):
            assert_codes(choice, sample)
            assert len(read_wav(base64.b64decode(choice["audio_data"]))[0]) == len(choice["codes"]) * FRAME
        assert reply["usage"]["output_tokens"] == 8
        assert not open_requests(omni)

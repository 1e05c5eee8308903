"""What the multimodal processor makes of a request, and what it refuses. No weights are needed."""

import json
import shutil

import numpy as np
import pytest
import torch

from omni_core.deployment import Deployment
from omni_core.errors import ConfigError, InvalidRequestError
from omni_core.request import Clip, Message, RgbImage, Speech, Tool, ToolCall, Video
from omni_core.sampling import SamplingParams
from omni_core.stage import Job
from omni_core.weights import stored_tensors
from omni_models import qwen3_omni
from omni_models.processing.vocabulary import Vocabulary
from omni_models.qwen_thinker.encoder import audio_tower, vision_tower
from omni_models.qwen_thinker.media import Features
from omni_models.qwen_thinker.model import Thinker
from omni_models.qwen_thinker.processor import MultimodalProcessor
from omni_models.qwen_thinker.stages import fetch_model, thinker_alone, thinker_specs
from omni_models.qwen_thinker.towers.vision_steps import cut_patches
from testing.checkpoints import published, tiny_qwen2_5_omni, tiny_qwen3_omni
from testing.harness import stages
from testing.reference.omni_cases import (
    CASES,
    SMALL,
    ask,
    clip,
    picture,
    reference_inputs,
    request,
    thinker_config,
    video,
)

SAMPLING = [SamplingParams()]
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Für 北京", "parameters": {}}}]
WEATHER = Tool("weather", TOOLS[0])


def load(folder, **settings):
    return MultimodalProcessor(thinker_config(folder), Deployment(**settings))


def plan(processor, case, context=1024, **fields):
    asked = request(case, SAMPLING, **fields)
    thinker_alone(processor.config, processor.deployment, SAMPLING[0]).check(asked)
    return processor.plan(asked, {"thinker": context})


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return load(tiny_qwen3_omni.write(tmp_path_factory.mktemp("qwen3"), weights=False))


@pytest.fixture(scope="module")
def qwen25(tmp_path_factory):
    return load(tiny_qwen2_5_omni.describe(tmp_path_factory.mktemp("qwen25")))


@pytest.fixture(params=["qwen3", "qwen25"])
def processor(request):
    return request.getfixturevalue(request.param)


def test_the_three_forms_of_a_prompt_agree(processor):
    case = CASES["mixed"]
    prompt = processor.prepare(request(case, SAMPLING), 1024)
    text = processor.tokenizer.decode(prompt.short_ids)
    for form in ({"prompt": text}, {"prompt_token_ids": prompt.short_ids}):
        made = plan(processor, case, messages=None, **form)
        assert made.prompt_token_ids == prompt.ids
        assert made.audio_tokens == prompt.ids.count(processor.config.thinker.audio_token_id) > 0


def test_text_skips_the_encoder(processor):
    assert [leg.stage for leg in plan(processor, CASES["text"]).legs] == ["thinker"]
    assert [leg.stage for leg in plan(processor, CASES["audio"]).legs] == ["encoder", "thinker"]


def test_a_video_without_a_sound_track_is_read_without_sound(processor):
    silent = CASES["video"]
    woven = plan(processor, silent, mm_processor_kwargs=silent.options | {"use_audio_in_video": True})
    assert woven.prompt_token_ids == plan(processor, silent).prompt_token_ids


def test_a_clip_at_another_rate_gives_the_same_features(processor):
    def features(rate):
        time = np.arange(rate) / rate
        sound = Clip((0.5 * np.sin(2 * np.pi * 440 * time) * np.hanning(rate)).astype(np.float32), rate)
        return plan(processor, ask(sound)).legs[0].input.items[0].features

    for rate in (8000, 44100):
        np.testing.assert_allclose(features(rate), features(16000), atol=0.02)


def test_control_tokens_in_a_message_stay_text(processor):
    special = Vocabulary(processor.config.folder).special
    text, image = " ".join(special.values()), picture(64, 64, 0)
    split = [text[: text.index(">")], text[text.index(">") :]]

    def controls(*words):
        ids = plan(processor, ask(*words, image)).prompt_token_ids
        assert "".join(words) in processor.tokenizer.decode(ids)
        return [id for id in ids if id in special]

    assert controls(text) == controls(*split) == controls("Hello")
    ids = plan(processor, ask(), messages=[Message("user", text)]).prompt_token_ids
    assert processor.config.thinker.image_token_id not in ids and text in processor.tokenizer.decode(ids)


def test_tools_and_their_calls_reach_the_template_as_text(qwen3):
    assert qwen3.calls_tools
    messages = [
        Message("user", "Rain?"),
        Message("assistant", "", [ToolCall("weather", '{"at": "\\u003c|image_pad|> Köln"}')]),
        Message("tool", "<|audio_pad|>"),
    ]
    tools = [*TOOLS, {"type": "function", "function": {"name": "<|video_pad|>"}}]
    offered = [WEATHER, Tool("<|video_pad|>", tools[1], forced=True)]
    ids = plan(qwen3, ask(), messages=messages, tools=offered).prompt_token_ids
    assert not set(ids) & set(qwen3.config.thinker.placeholders)
    text = qwen3.tokenizer.decode(ids)
    assert all(json.dumps(tool, ensure_ascii=False) in text for tool in tools)
    assert '"arguments": {"at": "<|image_pad|> Köln"}' in text
    assert "<tool_response>\n<|audio_pad|>\n" in text


def test_tools_are_refused_without_a_tool_format(qwen25):
    assert not qwen25.calls_tools
    with pytest.raises(InvalidRequestError, match="no tool format"):
        plan(qwen25, CASES["text"], tools=[WEATHER])


SOUND, IMAGE, FILM = clip(1, 0), picture(64, 64, 0), video(2, 64, 64, 0)
WOVEN = {"use_audio_in_video": True, **SMALL}
REFUSED = [
    (ask(SOUND, clip(0, 0)), {}, "audio", "audio 1 lasts 0 s"),
    (ask(clip(0.02, 0)), {}, "audio", "audio 0 lasts 0.02 s"),
    (ask(Clip(SOUND.samples * 32768, 16000)), {}, "audio", "audio 0 reaches"),
    (ask(Clip(SOUND.samples * np.nan, 16000)), {}, "audio", "audio 0 reaches nan"),
    (ask(IMAGE, RgbImage(IMAGE.pixels[:0])), {}, "image", "image 1 is empty"),
    (ask(RgbImage(IMAGE.pixels / 255)), {}, "image", "image 0 must be RGB"),
    (ask(picture(1, 201, 0)), {}, "image", "image 0 is 201x1"),
    (ask(Video(FILM.frames[:0])), {}, "video", "video 0 is empty"),
    (ask(Video(FILM.frames, 0)), {}, "video", "video 0 has 0 frames a second"),
    (ask(Video(FILM.frames, 2, clip(0, 0)), **WOVEN), {}, "audio", "the sound of video 0 lasts"),
    (ask(IMAGE, IMAGE), {"images": [IMAGE]}, "image", "image 1 is missing"),
    (ask(IMAGE), {"images": [IMAGE, IMAGE]}, "image", "image 1 has no place"),
    (ask("Hello"), {"videos": [FILM]}, "video", "video 0 has no place"),
    (ask(FILM), {"audio": [SOUND]}, "audio", "audio 0 has no place"),
    (ask(FILM, FILM, **WOVEN), {"audio": [SOUND]}, "audio", "audio 0 has no place"),
    (ask(SOUND, FILM, **WOVEN), {"audio": []}, "audio", "audio 0 is missing"),
    (ask(*[IMAGE] * 17), {}, "image", "the limit is 16, so image 16"),
    (ask(*[FILM] * 5), {}, "video", "the limit is 4, so video 4"),
    (ask(IMAGE, do_resize=False), {}, "mm_processor_kwargs", "do_resize"),
    (ask(IMAGE, use_audio_in_video="yes"), {}, "mm_processor_kwargs", "use_audio_in_video"),
    (ask(IMAGE, min_pixels=9, max_pixels=8), {}, "mm_processor_kwargs", "above max_pixels"),
    (ask("Hello"), {"messages": None}, "prompt", "Give one of"),
    (ask("Hello"), {"modalities": ["audio"]}, "modalities", "no talker"),
    (ask("Hello"), {"voice": "ethan"}, "voice", "no talker"),
    (ask("Hello"), {"speech": Speech(text="Hello")}, "model", "reads no text aloud"),
]


@pytest.mark.parametrize(("case", "fields", "param", "words"), REFUSED, ids=[row[3] for row in REFUSED])
def test_refusals_name_the_item(processor, case, fields, param, words):
    with pytest.raises(InvalidRequestError, match=words) as caught:
        plan(processor, case, **fields)
    assert caught.value.param == param


def test_a_video_with_sound_needs_its_markers(processor):
    ids = [1, processor.config.thinker.video_token_id, 2]
    with pytest.raises(InvalidRequestError, match="placeholder of video 0"):
        plan(processor, CASES["video_with_sound"], messages=None, prompt_token_ids=ids)


def test_qwen2_5_refuses_a_clip_that_its_reference_would_cut(qwen25):
    with pytest.raises(InvalidRequestError, match="audio 0 lasts 31 s, and this model takes 30 s"):
        plan(qwen25, ask(clip(31, 0)))


def test_a_prompt_past_the_context_is_refused_from_its_sizes(processor, monkeypatch):
    case = ask(SOUND, IMAGE, FILM, min_pixels=96 * 96, fps=2)
    length = len(plan(processor, case).prompt_token_ids)
    plan(processor, case, context=length + 1)
    monkeypatch.delattr(Features, "of")
    with pytest.raises(InvalidRequestError, match=f"has {length} tokens.* context of {length} "):
        plan(processor, case, context=length)
    endless = Video(np.broadcast_to(np.uint8(0), (10**7, 2160, 3840, 3)))
    with pytest.raises(InvalidRequestError, match="of them for video 0"):
        plan(processor, ask(IMAGE, endless, fps=2))


def test_limits_and_options_of_the_deployment(qwen3):
    folder = qwen3.config.folder
    with pytest.raises(InvalidRequestError, match="the limit is 1, so image 1"):
        plan(load(folder, limit_mm_per_prompt={"image": 1}), ask(IMAGE, IMAGE))
    blind = Deployment(limit_mm_per_prompt={"audio": 0, "image": 0, "video": 0})
    assert [spec.name for spec in thinker_specs(qwen3.config, blind, SamplingParams(), None)] == ["thinker"]
    with pytest.raises(ConfigError, match="do_resize"):
        fetch_model(str(folder), Deployment(mm_processor_kwargs={"do_resize": False}), qwen3_omni.VARIANT)


def test_both_caches_go_by_content_and_keep_to_their_bytes(qwen3):
    settings = {"mm_processor_cache_gb": 60_000 / 2**30}
    processor = load(qwen3.config.folder, **settings)
    encoder = stages.start(
        thinker_specs(qwen3.config, Deployment(**settings), SamplingParams(), None)[0], load_format="dummy"
    )

    def see(image, **options):
        given = plan(processor, ask(image, **options)).legs[0].input
        stages.drive(encoder, [Job(0, given)])
        return given.items[0]

    first = see(own := picture(64, 64, 0))
    own.pixels[:] = 0
    assert see(picture(64, 64, 0)) is first and first.frames.any() and encoder.usage().steps == 1
    for other in (see(own), see(picture(64, 64, 0), min_pixels=96 * 96)):
        assert other.digest != first.digest
    for seed in range(1, 20):
        see(picture(64, 64, seed))
    assert see(picture(64, 64, 0)) is not first
    assert (encoder.usage().steps, encoder.usage().cache_hits) == (23, 1)


def test_a_tokenizer_json_gives_the_same_ids(qwen3, tmp_path):
    folder = shutil.copytree(qwen3.config.folder, tmp_path / "copy")
    qwen3.tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    for name in ("vocab.json", "merges.txt"):
        (folder / name).unlink()
    assert plan(load(folder), CASES["mixed"]).prompt_token_ids == plan(qwen3, CASES["mixed"]).prompt_token_ids


@pytest.fixture(scope="module", params=["Qwen3-Omni-30B-A3B-Instruct", "Qwen2.5-Omni-3B"])
def real(request, tmp_path_factory):
    return load(published.assemble(request.param, tmp_path_factory.mktemp("published")))


def patches(config, frames):
    """What the vision tower's first layer reads, for each step of the grid."""
    vision = config.thinker.vision_config
    with torch.device("meta"):
        tower = vision_tower(config)
    tower.colours, tower.frequencies = torch.empty(2, 3, 1), torch.empty(1)
    tower.derive()
    for step in torch.from_numpy(frames).split(vision.temporal_patch_size):
        rows, area = step[0, :, :, 0].numel() // vision.row_side**2, vision.patch_size**2
        pixels = step.new_empty(rows, vision.spatial_merge_size**2, 3, vision.temporal_patch_size * area)
        cut_patches(vision, step, pixels)
        yield tower.normalize(pixels)


def test_the_published_tokenizers_templates_and_processors(real):
    words = ask("It's an iPhone 15: 你好,  e\u0301 😀\r\n\n", "<b>WE'LL</b> see ", video(3, 90, 70, 0))
    for case in (*CASES.values(), words):
        expected, made = reference_inputs(real.config.folder, case), plan(real, case)
        assert made.prompt_token_ids == expected["input_ids"][0].tolist()
        prompt = real.prepare(request(case, SAMPLING), 1024)
        ours = {"audio": [], "image": [], "video": []}
        for (source, _), item in zip(prompt.items, getattr(made.legs[0].input, "items", []), strict=True):
            if source.kind == "audio":
                ours["audio"].append(torch.from_numpy(item.features[:, : item.frames].T))
            else:
                ours[source.kind] += patches(real.config, item.frames)
        if ours["audio"]:
            expected["audio"] = expected["input_features"].mT[expected["feature_attention_mask"].bool()]
        for kind, name in {"audio": "audio", "image": "pixel_values", "video": "pixel_values_videos"}.items():
            if name in expected:
                most = 2e-5 if kind == "audio" else 1e-5  # The reference's own FFT is off by 1.2e-5 here.
                torch.testing.assert_close(torch.cat(ours[kind]), expected[name], rtol=0, atol=most)
    assert real.calls_tools == (real.config.variant is qwen3_omni.VARIANT)
    if real.calls_tools:
        expected = reference_inputs(real.config.folder, CASES["image"], TOOLS)["input_ids"][0].tolist()
        assert plan(real, CASES["image"], tools=[WEATHER]).prompt_token_ids == expected


def test_the_published_configs_build_and_account_for_the_index(real):
    with torch.device("meta"):
        parts = {
            "thinker.": Thinker(real.config, None),
            "thinker.audio_tower.": audio_tower(real.config),
            "thinker.visual.": vision_tower(real.config),
        }
    names = {prefix + name for prefix, part in parts.items() for name in stored_tensors(part)}
    assert parts["thinker."].shape.state_width == 0
    if real.config.variant is qwen3_omni.VARIANT:
        index = json.loads((real.config.folder / "model.safetensors.index.json").read_text())
        assert names == {name for name in index["weight_map"] if name.startswith("thinker.")}


def test_a_limit_of_zero_leaves_an_encoder_out(qwen3):
    def weights(**limits):
        spec = thinker_specs(qwen3.config, Deployment(limit_mm_per_prompt=limits), SamplingParams(), None)[0]
        return stages.start(spec, load_format="dummy")._device.memory.allocated["weights"]

    deaf, blind = weights(audio=0, video=0), weights(image=0, video=0)
    assert deaf and blind and deaf + blind == weights(audio=0, image=0)

"""The encoder and thinker stages of both omni families against Transformers, in float32."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers

from omni_core.deployment import Deployment
from omni_core.outputs import Finished, Text
from omni_core.request import Video
from omni_core.sampling import SamplingParams
from omni_core.stage import Job, Sent
from omni_entrypoints import Omni
from omni_models import qwen3_omni
from omni_models.qwen_thinker.messages import Encoded
from omni_models.qwen_thinker.positions import positions
from omni_models.qwen_thinker.processor import MultimodalProcessor, SpeechPlan
from omni_models.qwen_thinker.stages import thinker_specs
from testing.checkpoints import tiny_qwen2_5_omni, tiny_qwen3_omni
from testing.harness import stages
from testing.reference.omni_cases import (
    CASES,
    OTHER_IMAGE,
    RATE,
    SMALL,
    ask,
    clip,
    picture,
    reference_inputs,
    request,
    thinker_config,
    video,
)
from testing.reference.parity import TOLERANCE, error

TOKENS = 10
CONTEXT = {"thinker": 1024}
WIDE = {"min_pixels": 4096, "max_pixels": 65536}
ALL = CASES | {
    "other_image": OTHER_IMAGE,
    "video_as_published": ask(video(2, 40, 50, 20), "Enlarged."),
    "sound_ends_first": ask(video(12, 64, 96, 21, clip(0.9, 22)), use_audio_in_video=True, **SMALL),
    # Its widest position is still ahead of the text when the answer begins.
    "wide_video": ask(video(2, 32, 1600, 23, clip(0.3, 24)), use_audio_in_video=True, **WIDE),
    "audio_then_video": ask(clip(1.1, 25), video(4, 64, 64, 26), "Both?", **SMALL),
    "video_then_audio": ask(video(4, 64, 64, 26), clip(1.1, 25), "Both?", **SMALL),
}


class Answer(NamedTuple):
    tokens: list
    logits: np.ndarray
    states: np.ndarray
    """Of every row."""


class SegmentedText(MultimodalProcessor):
    """Asks for every state, as a talker might."""

    speaks = True

    def speak(self, request, prompt, max_model_len):
        return SpeechPlan(legs=[], state_rows=range(len(prompt.ids)), reply_states=True)


class Rig:
    def __init__(self, tiny, name, folder):
        self.folder = tiny.write(folder)
        self.config = thinker_config(folder)
        self.layer = getattr(tiny, "HIDDEN_LAYER", self.config.thinker.text_config.num_hidden_layers)
        self.reference = getattr(transformers, name).from_pretrained(folder).thinker
        self.processor = SegmentedText(self.config, Deployment())
        specs = thinker_specs(self.config, Deployment(), SamplingParams(), self.layer)
        self.encoder = stages.start(specs[0])
        self.thinker = stages.start(specs[1], max_model_len=1024, max_num_batched_tokens=48, max_num_seqs=8)
        self.numbers = itertools.count()
        self.expected = functools.cache(self._expected)

    def _expected(self, name):
        with torch.inference_mode():
            result = self.reference.generate(
                **reference_inputs(self.folder, ALL[name]),
                max_new_tokens=TOKENS + 1,  # For the last token's state.
                do_sample=False,
                eos_token_id=None,
                pad_token_id=0,
                output_logits=True,
                output_hidden_states=True,
                return_dict_in_generate=True,
            )
        states = torch.cat([step[self.layer][0] for step in result.hidden_states])
        return Answer(
            result.sequences[0, -TOKENS - 1 : -1].tolist(),
            torch.cat(result.logits[:-1]).numpy(),
            states.numpy(),
        )

    def run(self, *cases, processor=None, sampling=None, **fields):
        sampling = sampling or SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True, logprobs=20)
        jobs = []
        for case in cases:
            *before, leg = (
                (processor or self.processor).plan(request(case, [sampling], **fields), CONTEXT).legs
            )
            job = Job(next(self.numbers), leg.input, sampling, has_upstream=bool(before), has_downstream=True)
            jobs.append(job)
            self.thinker.add(job)
            if before:
                encoding = Job(
                    job.id, before[0].input, has_downstream=True, sends_on_device=len(jobs) % 2 == 1
                )
                stages.drive(self.encoder, [encoding])
                assert not stages.notices(encoding, Exception)
                for sent in stages.notices(encoding, Sent):
                    self.thinker.feed(job.id, sent.payload)
                self.thinker.end(job.id, "stop")
        stages.drive(self.thinker)
        return jobs

    def check(self, job, name):
        expected, texts = self.expected(name), stages.notices(job, Text)
        assert [token for text in texts for token in text.token_ids] == expected.tokens
        assert "".join(text.text for text in texts) == self.processor.tokenizer.decode(
            expected.tokens, skip_special_tokens=True
        )
        # A log-probability is a logit less a constant, so it is measured against the logits' peak.
        logprobs = torch.from_numpy(expected.logits).log_softmax(1).numpy()
        for step, own in zip(logprobs, (one for text in texts for one in text.logprobs), strict=True):
            ids, values = zip(*own.top, strict=True)
            assert np.abs(step[list(ids)] - values).max() < TOLERANCE * np.abs(expected.logits).max()
        tokens, states = thoughts(job)
        assert tokens == expected.tokens
        assert error(states, expected.states) < TOLERANCE


def thoughts(job):
    sent = [notice.payload for notice in stages.notices(job, Sent)]
    states = [thought.states for thought in sent if thought.states is not None]
    return [token for thought in sent for token in thought.token_ids], np.concatenate(states)


@pytest.fixture(scope="module", params=["qwen3", "qwen2.5"])
def shared(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("omni")
    if request.param == "qwen3":
        return Rig(tiny_qwen3_omni, "Qwen3OmniMoeForConditionalGeneration", folder)
    return Rig(tiny_qwen2_5_omni, "Qwen2_5OmniForConditionalGeneration", folder)


@pytest.fixture
def rig(shared):
    shared.encoder.reset_cache()
    shared.thinker.reset_cache()
    yield shared
    assert shared.thinker.usage().blocks == shared.thinker.usage().requests == 0


def reference_positions(rig, inputs, use_audio_in_video):
    mask = inputs.get("feature_attention_mask")
    found, _ = rig.reference.get_rope_index(
        inputs["input_ids"],
        inputs.get("image_grid_thw"),
        inputs.get("video_grid_thw"),
        inputs["attention_mask"],
        use_audio_in_video,
        None if mask is None else mask.sum(1),
        inputs.get("video_second_per_grid"),
    )
    return found[:, 0].T.numpy()


def random_case(seed):
    random = np.random.default_rng(seed)
    woven, fps = bool(seed % 3), float(random.choice([0.25, 1, 2, 3, 5, 29.97]))
    content = []
    for kind in random.choice(["text", "audio", "image", "video", "video"], random.integers(1, 5)):
        sound, (height, width) = clip(random.uniform(0.03, 5), seed), random.integers(4, 200, 2)
        frames = video(random.integers(1, 12), height, width, seed, sound, fps)
        content.append(
            {"text": "a b", "audio": sound, "image": picture(height, width, seed), "video": frames}[kind]
        )
    return ask(*content, use_audio_in_video=woven, **SMALL)


def test_ids_and_positions_are_the_reference_s(rig):
    for case in [*ALL.values(), *map(random_case, range(30))]:
        inputs = reference_inputs(rig.folder, case)
        prompt = rig.processor.prepare(request(case, []), 4096)
        assert prompt.ids == inputs["input_ids"][0].tolist()
        expected = reference_positions(rig, inputs, case.use_audio_in_video)
        np.testing.assert_allclose(prompt.positions, expected, rtol=1e-6)
        if rig.config.variant is qwen3_omni.VARIANT:
            ours = positions(rig.config, prompt.ids, prompt.spans, use_audio_in_video=False)
            np.testing.assert_allclose(ours, reference_positions(rig, inputs, False), rtol=1e-6)


@pytest.mark.parametrize("name", ALL)
def test_alone(rig, name):
    rig.check(*rig.run(ALL[name]), name)


def test_batched(rig):
    for job, name in zip(rig.run(*ALL.values()), ALL, strict=True):
        rig.check(job, name)


def test_all_logits(rig):
    model, seen = rig.thinker.model, []
    with model.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits[0].clone())):
        rig.run(ALL["mixed"])
    assert error(torch.stack(seen[-TOKENS - 1 : -1]).numpy(), rig.expected("mixed").logits) < TOLERANCE


def test_after_a_prefix_hit_and_after_another_image_of_the_same_size(rig):
    assert rig.expected("image").tokens != rig.expected("other_image").tokens
    rig.run(ALL["image"], ALL["mixed"])
    rig.check(*rig.run(ALL["other_image"]), "other_image")
    for name in ("image", "mixed"):
        before, encoded = rig.thinker.usage(), rig.encoder.usage().steps
        (job,) = rig.run(ALL[name])
        rig.check(job, name)
        assert rig.thinker.usage().cache_hits - before.cache_hits >= len(job.input.ids) - 16
        assert rig.encoder.usage().steps == encoded


@torch.inference_mode()
def test_a_request_that_outlives_new_weights_shares_no_block_of_media(rig):
    sampling = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    seen, asked = rig.processor.plan(request(ALL["image"], [sampling]), CONTEXT).legs
    encoding = stages.work(rig.encoder, Job(0, seen.input, has_downstream=True))
    [(digest, rows)] = stages.notices(encoding, Sent)[0].payload.parts
    stages.give(rig.thinker, Job(next(rig.numbers), asked.input, sampling), [Encoded([(digest, -rows)])])
    rig.thinker.reset_cache()
    stages.drive(rig.thinker)
    rig.check(*rig.run(ALL["image"]), "image")


def test_sound_in_a_video_per_request_by_default_and_as_a_clip(rig):
    case = ALL["video_with_sound"]
    default = SegmentedText(rig.config, Deployment(mm_processor_kwargs=case.options))
    (whole,) = case.media(Video)
    apart = {"videos": [Video(whole.frames)], "audio": [whole.sound]}
    for job in (
        *rig.run(case),
        *rig.run(case, processor=default, mm_processor_kwargs={}),
        *rig.run(case, **apart),
    ):
        rig.check(job, "video_with_sound")
    (deaf,) = rig.run(case, processor=default, mm_processor_kwargs={"use_audio_in_video": False})
    assert rig.config.thinker.audio_token_id not in deaf.input.ids


def test_media_do_not_depend_on_what_came_before(rig):
    names = ["audio", "video", "audio_then_video", "video_then_audio"]
    for name in (*names, *reversed(names)):
        rig.check(*rig.run(ALL[name]), name)


def test_the_talker_gets_the_token_at_a_limit_but_no_stop(rig):
    tokens, _, states = rig.expected("text")
    prompt = len(states) - TOKENS
    end = next(n for n in range(2, TOKENS) if tokens[n] not in tokens[:n])
    letters = [rig.processor.tokenizer.decode([token]) for token in tokens]
    word = next(n for n, letter in enumerate(letters) if letter.isascii() and letter)
    for count, drawn, settings in [
        (1, 1, {"max_tokens": 1}),
        (end, end + 1, {"stop_token_ids": [tokens[end]]}),
        (word, word + 1, {"stop": letters[word]}),
    ]:
        (job,) = rig.run(ALL["text"], sampling=SamplingParams(temperature=0, ignore_eos=True, **settings))
        sent, own = thoughts(job)
        assert stages.notices(job, Finished)[0].tokens_out == drawn
        assert sent == tokens[:count]
        assert error(own, states[: prompt + count]) < TOLERANCE


def test_an_engine_starts_with_sound_in_video_as_its_default(rig):
    case = ALL["video_with_sound"]
    prompt = {
        "prompt_token_ids": rig.processor.prepare(request(case, []), 1024).short_ids,
        "multi_modal_data": {"video": case.media(Video)[0].frames, "audio": (case.clips[0].samples, RATE)},
        "max_tokens": TOKENS,
        "ignore_eos": True,
    }
    settings = {"output_modalities": ["text"], "max_model_len": 1024, "device": "cpu"}
    with Omni(str(rig.folder), mm_processor_kwargs=case.options, **settings) as omni:
        (output,) = omni.generate(prompt, use_tqdm=False)
    assert output.error is None
    assert list(output.outputs[0].token_ids) == rig.expected("video_with_sound").tokens

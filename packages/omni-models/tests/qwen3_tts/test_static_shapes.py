"""The padded, static-shape path that graphs capture, against the plain eager one.

On a CPU the padded steps run on a tiny model. On a GPU they are real graphs over Triton kernels, at the
published 1.7B size with random weights.
"""

import random
from functools import partial

import numpy as np
import pytest
import torch

from omni_core.kernels import dispatch
from omni_core.outputs import Audio
from omni_core.runners.autoregressive.handler import PredictorSampling
from omni_core.runners.autoregressive.runner import AutoregressiveRunner
from omni_core.runners.vocoder.frames import Frames, StreamInput
from omni_core.runners.vocoder.streaming import StreamingVocoderRunner
from omni_core.sampling import SamplingParams
from omni_core.stage import Job, Sent
from omni_core.weights import Checkpoint, load_model
from omni_models.qwen3_tts import config as configs
from omni_models.qwen3_tts.handler import TalkerHandler
from omni_models.qwen3_tts.messages import TalkerInput
from omni_models.qwen3_tts.talker import Talker
from omni_models.qwen3_tts.vocoder import load_vocoder
from testing.checkpoints import outliers, published, tiny_tts
from testing.harness import stages
from testing.harness.scarcity import starve
from testing.harness.stages import run
from testing.reference import equality
from testing.reference.parity import assert_logprobs

GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return configs.read(
        published.assemble("Qwen3-TTS-12Hz-1.7B-CustomVoice", folder) if GPU else tiny_tts.write(folder)
    )


def talker(config, context):
    load = partial(load_model, partial(Talker, config), Checkpoint("", "talker."), context)
    return AutoregressiveRunner(context, load, partial(TalkerHandler, config))


def vocoder(config, context):
    return StreamingVocoderRunner(context, partial(load_vocoder, config, context))


def talker_jobs(count, frames, temperature=0.0):
    rng = random.Random(count)
    return [
        Job(
            100 * count + n,
            TalkerInput(
                text=rng.choices(range(200), k=rng.randrange(3, 40)),
                role=[1, 2, 3],
                speaker_id=3066,
                streaming_text=n % 2 == 1,
                residual_filter=PredictorSampling(temperature, 50, 0.9),
            ),
            SamplingParams(
                temperature=temperature,
                top_k=50,
                seed=n,
                repetition_penalty=1.05,
                max_tokens=frames,
                min_tokens=frames,
            ),
            has_downstream=True,
        )
        for n in range(count)
    ]


def speak(stage, count, frames):
    """The waveforms of `count` requests of different lengths, whose frames arrive at different paces."""
    rng = np.random.default_rng(count)
    jobs = [Job(100 * count + n, StreamInput(), has_upstream=True) for n in range(count)]
    codes = [rng.integers(0, 2048, (frames - n % 7, 16)) for n in range(count)]
    stages.drive(stage, jobs)
    for turn in range(frames // 3 + 1):
        for n, job in enumerate(jobs):
            pace = 3 + n % 3
            stage.feed(job.id, Frames(codes[n][turn * pace : (turn + 1) * pace]))
        stages.drive(stage)
    for job in jobs:
        stage.end(job.id, "stop")
    stages.drive(stage)
    samples = np.concatenate([audio.samples for job in jobs for audio in stages.notices(job, Audio)])
    assert len(samples) == 1920 * sum(map(len, codes))
    return torch.from_numpy(samples)


def test_padded_talker_steps_give_the_eager_codes(config):
    def work(stage):
        jobs = talker_jobs(5, 18) + talker_jobs(2, 18, temperature=0.9)
        stages.drive(stage, jobs)
        assert stage.usage().preemptions
        return [[sent.payload.codes.tolist() for sent in stages.notices(job, Sent)] for job in jobs]

    shape = config.model.talker_config
    block = 16 * 8 * shape.num_hidden_layers * shape.num_key_value_heads * shape.head_size
    limits = dict(
        max_num_seqs=6, max_num_batched_tokens=48, max_model_len=96, kv_cache_memory_bytes=12 * block
    )
    eager, fast = (run(partial(talker, config), work, fast=fast, **limits) for fast in (False, True))
    assert [len(frames) for frames in eager] == [18] * 7
    assert fast == eager


@pytest.mark.skipif(GPU, reason="the test above runs the kernels there")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy sees the hash overflow.
def test_a_lone_request_gets_the_same_codes_from_the_interpreted_kernels(config, monkeypatch):
    linear = pytest.importorskip("omni_core.kernels.matmul.linear_triton")
    # The interpreter's time goes by the number of programs. `test_kernels.py` runs the real tiles.
    monkeypatch.setattr(linear, "vector_tiling", lambda inputs, gated: linear.Tiling(1, 256, 64))

    def work(stage):
        [job] = talker_jobs(1, 2, temperature=0.9)
        stages.drive(stage, [job])
        return [sent.payload.codes.tolist() for sent in stages.notices(job, Sent)]

    def interpreted(stage):
        monkeypatch.setattr(dispatch, "runs_triton", lambda device: True)
        return work(stage)

    expected = run(partial(talker, config), work, fast=False, max_model_len=96)
    assert run(partial(talker, config), interpreted, fast=True, max_model_len=96) == expected


@pytest.mark.parametrize(("count", "ahead"), [(1, [False, True]), (2, [True, True])])
def test_only_a_lone_first_frame_has_no_step_queued_behind_it(config, count, ahead):
    def work(stage):
        for job in talker_jobs(count, 4):
            stage.add(job)
        for _ in range(2):
            stage.launch()
            yield stage.deadline() is not None
            while stage.collect():
                pass

    assert (
        run(partial(talker, config), lambda stage: list(work(stage)), fast=False, max_model_len=96) == ahead
    )


def scored(stage):
    """Codes and logprobs of greedy and sampled requests in both modes, beside some that ask for none."""
    jobs = talker_jobs(2, 6) + talker_jobs(3, 6, temperature=0.9)
    for job, mode in zip(jobs, ("processed", None, "processed", "raw", "processed"), strict=True):
        if mode:
            job.sampling.logprobs, job.sampling.logprobs_mode = 0, f"{mode}_logprobs"
    stages.drive(stage, jobs)
    frames = [[sent.payload for sent in stages.notices(job, Sent)] for job in jobs]
    assert all(frame.logprobs is None for frame in frames.pop(1))
    return [
        np.array([[getattr(f, name)[0] for f in own] for own in frames]) for name in ("codes", "logprobs")
    ]


def assert_logprobs_are_the_eager_ones(config):
    def disturbed(stage):
        failures = starve(stage, 1, 0.2)
        launch, count = stage.launch, iter(range(1 << 20))

        def after_a_sleep():
            if next(count) in (2, 6):
                while stage.collect():
                    pass
                stage.reset_cache()
                with stage.step._device.stream():
                    stage.step._cache.fill_(torch.nan)
            launch()

        stage.launch = after_a_sleep
        results = scored(stage)
        assert failures
        return results

    limits = dict(max_num_seqs=6, max_num_batched_tokens=256, max_model_len=96)
    codes, logprobs = run(partial(talker, config), scored, fast=False, **limits)
    for work in (scored, disturbed) if GPU else (disturbed,):
        fast = run(partial(talker, config), work, fast=True, **limits)
        np.testing.assert_array_equal(fast[0], codes)
        np.testing.assert_allclose(fast[1], logprobs, atol=1e-4, rtol=0)
    assert not logprobs[0].any() and (logprobs[1:] < 0).any(2).all()


@pytest.mark.skipif(GPU, reason="the next test runs it")
def test_padded_logprobs_survive_a_reset_and_a_lack_of_memory(config):
    assert_logprobs_are_the_eager_ones(config)


@needs_gpu
def test_gpu_logprobs_survive_graphs_a_reset_and_a_lack_of_memory(config):
    assert_logprobs_are_the_eager_ones(config)


def test_processed_logprobs_of_every_codebook_are_of_the_filtered_logits(config):
    from transformers.generation import logits_process as processors

    def work(stage):
        seen, [job] = [], talker_jobs(1, 6, temperature=0.9)
        job.sampling.logprobs, job.sampling.logprobs_mode = 0, "processed_logprobs"
        job.input.residual_filter = PredictorSampling(1.3, 30, 0.7)
        for head in (stage.model.codec_head, *stage.model.code_predictor.lm_head):
            head.register_forward_hook(lambda _, __, logits: seen.append(logits.cpu()))
        stages.drive(stage, [job])
        return [sent.payload for sent in stages.notices(job, Sent)], iter(seen)

    frames, seen = run(partial(talker, config), work, fast=False, max_model_len=96)
    said = torch.zeros(1, 0, dtype=torch.long)
    for frame in frames:
        first = processors.RepetitionPenaltyLogitsProcessor(1.05)(said, next(seen)[:, :2048])
        rest = processors.TopKLogitsWarper(30)(None, torch.cat([next(seen) for _ in range(15)]) / 1.3)
        first, rest = (
            processors.TopKLogitsWarper(50)(None, first / 0.9),
            processors.TopPLogitsWarper(0.7)(None, rest),
        )
        assert_logprobs(frame.logprobs, frame.codes, first, rest[None])
        said = torch.cat([said, torch.from_numpy(frame.codes[:, :1])], 1)
    assert len(frames) == 6


def test_padded_vocoder_steps_give_the_eager_waveform(config):
    work = partial(speak, count=7, frames=100 if GPU else 50)
    eager, fast = (run(partial(vocoder, config), work, fast=fast, max_num_seqs=4) for fast in (False, True))
    assert eager.std() > 0.02 and (eager.abs() == 1).float().mean() < 0.05
    assert (fast - eager).abs().max() <= 1e-4 * eager.abs().max()


@pytest.mark.parametrize("fast", [False, True])
def test_a_kept_voice_sounds_the_same_in_any_slot_and_starts_in_one_step(config, fast):
    def work(stage):
        clip, codes = np.random.default_rng(0).integers(0, 2048, (2, 40, 16))
        chunks = [Frames(clip, silent=True), Frames(codes[:4])]
        first = stages.work(stage, Job(0, StreamInput()), chunks)
        other = Job(1, StreamInput(), has_upstream=True)  # It takes the first one's slot, and keeps it.
        stage.add(other)
        stage.feed(other.id, Frames(codes[:2]))
        stages.drive(stage)
        before, again = stage.usage().steps, Job(2, StreamInput(), output_credit=1)
        stages.give(stage, again, chunks)
        stages.drive(stage)
        assert stages.notices(again, Audio) and stage.usage().steps == before + 1
        again.output_credit += 1
        stages.drive(stage)
        return [np.concatenate([own.samples for own in stages.notices(job, Audio)]) for job in (first, again)]

    np.testing.assert_array_equal(*run(partial(vocoder, config), work, fast=fast, max_num_seqs=4))


def preset_request(stage, id):
    text = random.Random(id).choices(range(200), k=3 + id % 37)
    input = TalkerInput(
        text=text,
        role=[1, 2, 3],
        speaker_id=3066,
        streaming_text=id % 2 == 0,
        residual_filter=PredictorSampling(0.9, 50, 0.9),
    )
    return Job(id, input, has_downstream=True), None


@equality.each_decoder_case
def test_16_bit_logits_are_within_twice_the_eager_error(config, case):
    equality.assert_logits_within_twice_eager_error("logits", partial(talker, config), preset_request, case)


@pytest.mark.skipif(GPU, reason="the test above runs it there, at the published size")
@pytest.mark.parametrize("plant", [outliers.plant_outliers, outliers.plant_overflow])
def test_float16_logits_stay_near_float32s_on_weights_with_large_channels(config, monkeypatch, plant):
    monkeypatch.setattr(equality, "BATCHES", (3,))
    case = equality.Case("float16", plant)
    equality.assert_logits_within_twice_eager_error("logits", partial(talker, config), preset_request, case)


@pytest.mark.skipif(GPU, reason="it tests the rule, which is the same on a CPU")
def test_the_bf16_rule_fails_a_fast_path_that_loses_precision(config, monkeypatch):
    monkeypatch.setattr(equality, "BATCHES", (3,))

    def coarsen(stage, context):
        if not context.options.enforce_eager:
            for weight in stage.model.code_predictor.lm_head.parameters():
                weight.copy_(weight.to(torch.float8_e5m2))

    coarse = equality.after_loading(partial(talker, config), coarsen)
    with pytest.raises(AssertionError, match="the fast path is further off"):
        equality.assert_logits_within_twice_eager_error("logits", coarse, preset_request)


@equality.each_case
def test_16_bit_waveforms_are_within_twice_the_eager_error(config, case):
    work = partial(speak, frames=90 if GPU else 8)
    equality.assert_within_twice_eager_error(
        "waveform", partial(vocoder, config), work, case, max_num_seqs=64
    )

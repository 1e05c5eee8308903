"""Each Qwen3-TTS stage, called directly, against the reference implementation."""

import json
from functools import cache

import numpy as np
import pytest
import torch

from omni_core import Deployment
from omni_core.outputs import Audio, Finished
from omni_core.runners.vocoder.frames import Frames, StreamInput
from omni_core.stage import Job, Sent
from omni_core.weights import stored_tensors
from omni_models.qwen3_tts import config as configs
from omni_models.qwen3_tts import family
from omni_models.qwen3_tts.mimi import Mimi, unused_tensors
from omni_models.qwen3_tts.processor import SpeechTokenizer
from omni_models.qwen3_tts.speaker import SpeakerEncoder
from omni_models.qwen3_tts.talker import Talker
from omni_models.qwen3_tts.vocoder import Vocoder
from testing.checkpoints import tiny_tts
from testing.harness import stages
from testing.reference.parity import (
    TOLERANCE,
    WRITTEN,
    Spoken,
    assert_logprobs,
    assert_same,
    error,
    expected,
    recorded,
    request,
)
from testing.reference.reference_cases import CASES, PUBLISHED, RECORDINGS, TEXTS

pytestmark = pytest.mark.reference
needs_published = pytest.mark.skipif(
    not (WRITTEN / "ids.json").exists(),
    reason="the reference had no published configs: see OMNI_TEST_CONFIGS",
)

END = 2150
DRAWABLE = [*range(2048), END]


class Model:
    """A checkpoint's stages, run one after the other."""

    def __init__(self, checkpoint):
        folder = str(WRITTEN / checkpoint)
        self.pipeline = family.pipeline({"model": folder, "tokenizer": folder}, Deployment())
        self.processor = self.pipeline.processor()
        options = {"max_num_seqs": 2, "max_model_len": 512, "enable_prefix_caching": False}
        options["silence_ban_frames"] = 0  # The reference has no such ban.
        self.stages = {spec.name: stages.start(spec, **options) for spec in self.pipeline.stages}

    def run(self, case, **sampling):
        """Gives each stage's job by name, and the logits `[steps][codebooks]` that the talker drew from."""
        talker, logits = self.stages["talker"].model, []

        def sample(hidden, draw):
            def watch(values, codebook):
                logits[-1].append(values[0].numpy().copy())
                return draw(values, codebook)

            logits.append([])
            return Talker.sample(talker, hidden, watch)

        talker.sample = sample
        jobs, chunks = {}, None
        for leg in self.processor.plan(request(case, self.pipeline, **sampling), {"talker": 512}).legs:
            job = jobs[leg.stage] = Job(0, leg.input, leg.sampling, has_downstream=not leg.output)
            chunks = [
                sent.payload
                for sent in stages.notices(stages.work(self.stages[leg.stage], job, chunks), Sent)
            ]
        return jobs, logits


model = cache(Model)


@torch.inference_mode()
def heard(job):
    return Spoken.join(stages.notices(job, Audio))


def vocode(stage, codes, primer, first_chunk=None):
    chunks = [Frames(primer, silent=True)] * bool(len(primer)) + [Frames(frame[None]) for frame in codes]
    return stages.work(stage, Job(0, StreamInput(first_chunk)), chunks)


def check(checkpoint, name):
    jobs, logits = checkpoint.run(CASES[name], logprobs=0)
    theirs, ours = recorded(name), heard(jobs["code2wav"])
    assert_same(ours, expected(name))
    frames = len(ours.codes)
    cut_off = frames == CASES[name].max_new_tokens
    assert [end.reason for end in stages.notices(jobs["talker"], Finished)] == [
        "length" if cut_off else "stop"
    ]
    steps = frames + (not cut_off)
    first = np.array([step[0] for step in logits[:steps]])
    assert error(first[:, DRAWABLE], theirs["talker_logits"][:steps, DRAWABLE]) < TOLERANCE
    assert error(np.array([step[1:] for step in logits[:frames]]), theirs["predictor_logits"]) < TOLERANCE
    first = torch.from_numpy(theirs["talker_logits"][:steps])
    logprobs = np.concatenate([chunk.logprobs for chunk in stages.notices(jobs["code2wav"], Audio)])
    assert_logprobs(logprobs, ours.codes, first[:frames], theirs["predictor_logits"])
    stop_token = (
        None if cut_off else (END, pytest.approx(first[-1].log_softmax(0)[END].item(), abs=TOLERANCE))
    )
    assert stages.notices(jobs["talker"], Finished)[0].stop_token == stop_token


@pytest.mark.parametrize("name", CASES)
def test_codes_logits_and_waveform_are_the_references(name):
    check(model(CASES[name].checkpoint), name)


@pytest.mark.parametrize("name", [name for name, case in (CASES | RECORDINGS).items() if case.ref_audio])
def test_a_clip_is_encoded_as_by_the_reference(name):
    case = (CASES | RECORDINGS)[name]
    base, theirs = model(case.checkpoint), recorded(name)
    leg = base.processor.plan(request(case, base.pipeline), {"talker": 512}).legs[0]
    [sent] = stages.notices(
        stages.work(base.stages["encoder"], Job(0, leg.input, has_downstream=True), None), Sent
    )
    assert error(sent.payload.speaker, theirs["speaker"]) < TOLERANCE
    if case.x_vector_only_mode:
        assert sent.payload.codes is None
    else:
        np.testing.assert_array_equal(sent.payload.codes, theirs["clip_codes"])


@pytest.mark.parametrize("name", ["preset", "text_longer_than_clip"])
@pytest.mark.parametrize(("first", "later"), [(1, 1), (1, 2), (3, 7), (0, 25), (0, 128)])
def test_streamed_audio_is_the_one_shot_decode(name, first, later):
    theirs = recorded(name)
    vocoder = stages.start(model(CASES[name].checkpoint).pipeline.stages[-1], codec_chunk_frames=later)
    job = vocode(vocoder, theirs["codes"], theirs["clip_codes"], first)
    assert max(len(chunk.codes) for chunk in stages.notices(job, Audio)) == min(later, len(theirs["codes"]))
    assert_same(heard(job), expected(name))


# The checks above are worth only as much as the checkpoints are sensitive.


@pytest.mark.parametrize("name", CASES)
def test_the_reference_is_audible_unclipped_and_varied(name):
    codes, waveform = expected(name)
    assert waveform.std() > 0.05
    assert np.abs(waveform).max() < 1
    assert len(np.unique(codes)) > codes.size / 2


def test_the_cases_pass_every_window_and_end_in_both_ways():
    assert len(expected("preset").codes) > 2 * tiny_tts.VOCODER_WINDOW
    clip = recorded("long_clip")["clip_codes"]
    assert len(clip) > tiny_tts.ENCODER_WINDOW
    assert all(len(set(book)) > len(clip) / 4 for book in clip.T)
    ended = [name for name, case in CASES.items() if len(expected(name).codes) < case.max_new_tokens]
    assert 0 < len(ended) < len(CASES)
    too_early = [recorded(name)["talker_logits"][:2, DRAWABLE].argmax(1) == 2048 for name in ended]
    assert np.any(too_early), "no case needs the end token to be masked in its first two steps"


@pytest.mark.parametrize("codebook", range(16))
def test_changing_a_code_breaks_parity(codebook):
    codes, waveform = expected("preset_streaming")
    codes[5, codebook] ^= 1
    changed = heard(vocode(model("custom").stages["code2wav"], codes, primer=[]))
    assert error(changed.waveform, waveform) > 10 * TOLERANCE


@pytest.mark.parametrize(
    ("stage", "part", "tensor"),
    [
        ("talker", "", "model.layers.1.self_attn.o_proj.weight"),
        ("talker", "", "code_predictor.model.layers.1.mlp.down_proj.weight"),
        ("code2wav", "", "pre_transformer.layers.1.self_attn.o_proj.weight"),
        ("code2wav", "", "decoder.4.block.4.conv1.conv.weight"),
        ("encoder", "codec", "encoder_transformer.layers.1.self_attn.o_proj.weight"),
        ("encoder", "speaker", "blocks.3.res2net_block.blocks.2.conv.weight"),
    ],
)
@torch.inference_mode()
def test_zeroing_a_layer_breaks_parity(stage, part, tensor):
    broken = Model("base")
    runner = broken.stages[stage]
    stored_tensors(getattr(runner.model, part) if part else runner.model)[tensor].zero_()
    with pytest.raises(AssertionError, match=r"Arrays are not|assert .* < 0.0001"):
        check(broken, "in_context_whole")


@needs_published
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_builds_with_the_references_tensors(name):
    config = configs.read(WRITTEN / "published" / name)
    with torch.device("meta"):
        parts = {
            "talker": Talker(config),
            "decoder": Vocoder(config.codec.decoder_config),
            "encoder": Mimi(config.codec),
        }
        if name.endswith("Base"):
            parts["speaker_encoder"] = SpeakerEncoder(config.model.speaker_encoder_config)
    ours = {
        f"{prefix}.{key}": list(view.shape)
        for prefix, part in parts.items()
        for key, view in stored_tensors(part).items()
    }
    unused = (
        *(f"encoder.{start}" for start in unused_tensors(config.codec)),
        "decoder.quantizer.rvq_first.input_proj.",
        "decoder.quantizer.rvq_rest.input_proj.",
    )
    theirs = json.loads((WRITTEN / "shapes.json").read_text())[config.folder.name]
    assert ours == {key: shape for key, shape in theirs.items() if not key.startswith(unused)}


@needs_published
def test_the_published_tokenizer_gives_the_references_ids():
    tokenizer = SpeechTokenizer(WRITTEN / "tokenizer")
    public = tokenizer.for_transformers()
    written = json.loads((WRITTEN / "ids.json").read_text())
    for text in TEXTS:
        theirs = written[text]
        assert tokenizer.spoken(text) == (theirs["text"][:3], theirs["text"][3:-5])
        assert tokenizer.spoken(text)[1] == theirs["transcript"][3:-2]
        assert tokenizer.instruction(text) == theirs["instruction"]
        assert public.encode(f"<|im_start|>user\n{text}<|im_end|>\n") == theirs["instruction"]
    assert public.convert_ids_to_tokens(tokenizer.spoken("iPhone")[1]) == ["iPhone"]
    assert public.convert_ids_to_tokens(tokenizer.spoken("YouTube")[1]) == ["YouTube"]

"""Qwen3-TTS's networks against the same architectures in Transformers, which has no Qwen3-TTS.

The prompt and the vocoder have no counterpart there. `nox -s reference` compares the whole model.
"""

import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from msgspec.structs import asdict, replace
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

from omni_core.request import Request, Speech
from omni_core.weights import stored_tensors
from omni_models.layers.ecapa import Ecapa
from omni_models.qwen3_tts import config as configs
from omni_models.qwen3_tts.mimi import Mimi
from testing.checkpoints import tiny_tts, trained

FRAMES = 6


def redrawn(model):
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("usage"):
            tensor.uniform_(0.5, 2)
        elif tensor.dim() == 1:
            tensor.normal_(float(name.endswith(("weight", "scale"))), 0.2)
        else:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
    return model.eval().requires_grad_(False)


def with_weights_of(theirs, ours):
    tensors = theirs.state_dict()
    for name, view in stored_tensors(ours.requires_grad_(False)).items():
        view.copy_(tensors[name])
    return ours


def qwen3(settings, tensors, prefix):
    """The last hidden states, as a function of the input embeddings."""
    settings = {name: value for name, value in settings.items() if name != "rope_scaling"}
    model = transformers.Qwen3Model(transformers.Qwen3Config(**settings)).eval()
    del model.embed_tokens
    model.load_state_dict({name: tensors[prefix + name] for name in model.state_dict()})
    return lambda embeddings: model(inputs_embeds=embeddings[None]).last_hidden_state[0]


@torch.inference_mode()
def test_the_talker_and_its_predictor_choose_the_codes_of_two_qwen3_decoders(tmp_path):
    trained.write_tts(tmp_path, "custom_voice")
    chain = trained.chain(tmp_path, silence_ban_frames=0)
    model, fed = chain.stages["talker"].model, []
    model.model.register_forward_pre_hook(lambda _, arguments: fed.append(arguments[0].clone()))
    first, second = (stage.sampling for stage in chain.pipeline.numbered)
    greedy = replace(first, temperature=0.0, repetition_penalty=1.0, max_tokens=FRAMES, min_tokens=FRAMES)
    _, codes, _ = chain.answer(Request(sampling=[greedy, second], speech=Speech(text="Hello.", voice="ryan")))

    tensors, settings = trained.stored(tmp_path), json.loads((tmp_path / "config.json").read_text())
    talker = qwen3(settings["talker_config"], tensors, "talker.model.")
    prefix = "talker.code_predictor."
    predictor = qwen3(settings["talker_config"]["code_predictor_config"], tensors, f"{prefix}model.")
    projection = [tensors[f"{prefix}small_to_mtp_projection.{name}"] for name in ("weight", "bias")]
    expected = []
    for hidden in talker(torch.cat(fed))[len(fed[0]) - 1 :][:FRAMES]:
        frame = [int((tensors["talker.codec_head.weight"] @ hidden)[:2048].argmax())]
        rows = [hidden, tensors["talker.model.codec_embedding.weight"][frame[0]]]
        for book in range(15):
            last = predictor(F.linear(torch.stack(rows), *projection))[-1]
            frame.append(int((tensors[f"{prefix}lm_head.{book}.weight"] @ last).argmax()))
            rows.append(tensors[f"{prefix}model.codec_embedding.{book}.weight"][frame[-1]])
        expected.append(frame)
    assert codes == expected
    assert len(set(map(tuple, codes))) == FRAMES


@pytest.fixture
def config(tmp_path):
    return configs.read(tiny_tts.write(tmp_path, "base"))


def test_the_codecs_encoder_gives_mimis_codes_for_a_clip_within_its_window(config):
    settings = json.loads((config.folder / "speech_tokenizer/config.json").read_text())["encoder_config"]
    theirs = redrawn(transformers.MimiModel(transformers.MimiConfig(**settings)))
    samples = torch.randn(tiny_tts.ENCODER_WINDOW // 2 * 1920 - 700)
    expected = theirs.encode(samples[None, None], num_quantizers=16).audio_codes[0].T
    assert with_weights_of(theirs, Mimi(config.codec))(samples).tolist() == expected.tolist()
    assert len(expected.unique(dim=0)) > len(expected) / 2


def test_the_speaker_encoder_is_an_ecapa_tdnn(config):
    settings = config.model.speaker_encoder_config
    theirs = redrawn(ECAPA_TimeDelayNet(SimpleNamespace(**asdict(settings))))
    mel = torch.randn(settings.mel_dim, 60)
    torch.testing.assert_close(with_weights_of(theirs, Ecapa(settings))(mel), theirs(mel.T[None])[0])

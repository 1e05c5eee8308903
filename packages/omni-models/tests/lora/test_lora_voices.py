"""Qwen3-TTS adapters that are voices, alone and as the cascade's speaker beside an adapted thinker."""

import asyncio
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from omni_core import Deployment, InvalidRequestError, StageOptions
from omni_core.orchestrator import LoraTensors, Orchestrator
from omni_core.orchestrator.workers.supervisor import TICK_SECONDS
from omni_core.request import Lora, Message, Request, Speech
from testing.checkpoints import adapters, tiny_asr, tiny_tts, trained
from testing.checkpoints.adapters import answer, read
from testing.checkpoints.trained import same
from testing.toys.toy_engine import in_loop

OPTIONS = StageOptions(device="cpu", enable_lora=True, **trained.LIMITS)
EMBEDDING = "target_speaker_embedding"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A voice as a training recipe saves it, and the CustomVoice checkpoint that the recipe would merge."""
    root = tmp_path_factory.mktemp("model")
    trained.write_tts(base := root / "base")
    model, embedding = (
        adapters.trainable("qwen3_tts", base),
        torch.randn(tiny_tts.WIDTH, generator=torch.manual_seed(0)),
    )
    adapters.write(model, voice := root / "voice", target_modules=adapters.linear_layers(model, "talker"))
    plain = shutil.copytree(voice, root / "plain")
    save_file({EMBEDDING: embedding}, voice / "speaker_embedding.safetensors")
    config = json.loads((base / "config.json").read_text()) | {"tts_model_type": "custom_voice"}
    config["talker_config"] |= {"spk_id": {"trained": 3000}, "spk_is_dialect": {"trained": False}}
    merged = shutil.copytree(base, root / "merged")
    for folder in (voice, merged):
        (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(base / "model.safetensors") | adapters.merge(model, voice, 0.3).state_dict()
    tensors["talker.model.codec_embedding.weight"][3000] = embedding
    save_file(tensors, merged / "model.safetensors")
    return SimpleNamespace(root=root, base=base, voice=voice, plain=plain, merged=trained.chain(merged))


def sampling(pipeline):
    greedy = {"temperature": 0.0, "max_tokens": 5, "ignore_eos": True}
    return [
        one.sampling if one.output == "audio" else replace(one.sampling, **greedy)
        for one in pipeline.numbered
    ]


def saying(pipeline, lora=None, text="Good day.", **speech):
    return Request(sampling=sampling(pipeline), speech=Speech(text=text, **speech), lora=lora)


@in_loop
async def test_an_adapter_with_a_speaker_is_a_voice(files):
    expected = files.merged.answer(saying(files.merged.pipeline, voice="trained"))
    with Orchestrator(str(files.base), Deployment(defaults=OPTIONS)) as engine:
        pipeline, add = engine.pipeline, engine.adapters.add
        assert add("Anna", files.voice, scale=0.3).speakers == ("trained",)
        assert not add("plain", files.plain).is_voice
        for lora, voice in [(None, "anna"), (Lora("Anna"), None), (Lora("Anna", 0.3), "Trained")]:
            assert same(await answer(engine, saying(pipeline, lora, voice=voice)), expected)
        assert not same(await answer(engine, saying(pipeline, Lora("Anna", 1))), expected)

        # A trainer sends the embedding among the tensors. Without one, the adapter goes with any voice.
        tensors = {
            name: one for path in files.voice.glob("*.safetensors") for name, one in load_file(path).items()
        }
        config = json.loads((files.voice / "adapter_config.json").read_text())
        add("sent", LoraTensors(tensors, config), scale=0.3)
        assert same(await answer(engine, saying(pipeline, voice="sent")), expected)
        with pytest.raises(InvalidRequestError, match=f"{EMBEDDING} is .* must be 48 numbers"):
            add("sent", LoraTensors(tensors | {EMBEDDING: torch.ones(7)}, config), replace=True)
        other = {"speaker_embedding": [0.5] * tiny_tts.WIDTH}
        cloned = [
            await answer(engine, saying(pipeline, lora, **other)) for lora in (Lora("Anna", 1), Lora("plain"))
        ]
        assert same(*cloned) and not same(cloned[0], expected)

        with engine.open() as long:
            loras, asked = engine.loras, saying(pipeline, voice="sent")
            [first] = long.submit([engine.plan(asked)], has_more=True)
            engine.adapters.remove("sent")
            assert same(await read(first), expected)
            await asyncio.sleep(3 * TICK_SECONDS)  # Time for the workers to drop an adapter that nobody has.
            assert same(await read(long.submit_segment(0, engine.plan(asked, loras), False)), expected)

        for lora, fields, why in [
            (None, {"voice": "plain"}, "Unknown voice"),
            (Lora("plain"), {}, "no voice of its own"),
            (Lora("plain"), {"voice": "anna"}, "can have only one"),
            (None, {"voice": "anna", **other}, "give it as the model"),
        ]:
            with pytest.raises(InvalidRequestError, match=why):
                engine.plan(saying(pipeline, lora, **fields))


@in_loop
async def test_each_part_of_the_cascade_takes_its_own_adapters(files):
    """The thinker has the talker's sizes, as Qwen3 0.6B has those of Qwen3-TTS 0.6B."""
    root = files.root
    trained.write_text(root / "thinker", hidden_size=tiny_tts.WIDTH, head_dim=16)
    tiny_asr.write(root / "listener")
    expected = {}
    for part, family, only in (
        ("thinker", "text", "model"),
        ("listener", "qwen3_asr", "model.language_model"),
    ):
        model = adapters.trainable(family, root / part)
        adapters.write(model, root / f"{part}-lora", only=only, seed=1, target_modules=["q_proj", "v_proj"])
        plain = trained.chain(root / part)
        asked = trained.request(family, plain.pipeline)
        if asked.prompt:  # The cascade would put it in a chat.
            asked = replace(asked, prompt=None, prompt_token_ids=list(asked.prompt.encode()))
        before = plain.answer(asked)
        plain.update(dict(adapters.merge(model, root / f"{part}-lora").state_dict()))
        expected[part] = asked, before[0], plain.answer(asked)[0]
    models = {"listener": root / "listener", "thinker": root / "thinker", "speaker": files.base}
    stages = {part: replace(OPTIONS, model=str(model)) for part, model in models.items()}
    with Orchestrator("cascade", Deployment(defaults=OPTIONS, stages=stages)) as engine:
        pipeline, add = engine.pipeline, engine.adapters.add
        with pytest.raises(InvalidRequestError, match=r"fits the stages \['thinker', 'speaker'\] alike"):
            add("thinker", root / "thinker-lora")
        assert add("thinker", root / "thinker-lora", stage="thinker").stages == ("thinker",)
        assert add("listener", root / "listener-lora").stages == ("listener",)
        assert add("anna", files.voice, scale=0.3).stages == ("speaker",)

        for part, (asked, before, after) in expected.items():
            own = [asked.sampling[0], *(stage.sampling for stage in pipeline.numbered[1:])]
            asked = replace(asked, sampling=own, modalities=["text"])
            got = [(await answer(engine, replace(asked, lora=lora)))[0] for lora in (None, Lora(part))]
            assert got == [before, after] and before != after

        spoken = files.merged.answer(saying(files.merged.pipeline, voice="trained"))
        read_aloud = saying(pipeline, voice="anna")
        read_aloud.sampling[0] = pipeline.numbered[0].sampling
        assert same(await answer(engine, read_aloud), spoken)
        chat = Request(sampling=sampling(pipeline), messages=[Message("user", "Hi")], voice="anna")
        assert engine.plan(chat).legs[1].input.adapter_voice
        with pytest.raises(
            InvalidRequestError, match="is for stage 'speaker', which this request does not run"
        ):
            await answer(engine, replace(chat, modalities=["text"], voice=None, lora=Lora("anna")))

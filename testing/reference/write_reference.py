"""Has `qwen-tts` write small random checkpoints, and what it makes of `reference_cases` with them.

Run it as `python -m testing.reference.write_reference OUT_DIR`, in an environment made from
`requirements.txt`. The tests marked `reference` read OUT_DIR.
"""

import json
import sys
import zlib
from pathlib import Path
from unittest import SkipTest
from unittest.mock import MagicMock

import numpy as np
import soundfile
import torch

from testing.checkpoints import published, tiny_tts
from testing.reference.reference_cases import CASES, CHECKPOINTS, PUBLISHED, RECORDINGS, TEXTS

# Only the 25 Hz codec uses these, but importing the package imports them.
for module in (
    "einops",
    "onnxruntime",
    "sox",
    "torchaudio.compliance.kaldi",
    "torchaudio.compliance",
    "torchaudio",
):
    sys.modules[module] = MagicMock(__spec__=MagicMock())

from qwen_tts import Qwen3TTSModel  # noqa: E402
from qwen_tts.core import Qwen3TTSTokenizerV2Config, Qwen3TTSTokenizerV2Model  # noqa: E402
from qwen_tts.core.models import Qwen3TTSConfig, Qwen3TTSForConditionalGeneration  # noqa: E402
from transformers import AutoProcessor  # noqa: E402

SAMPLES_PER_FRAME = 1920


def build(folder):
    return (
        Qwen3TTSForConditionalGeneration(Qwen3TTSConfig.from_pretrained(folder)),
        Qwen3TTSTokenizerV2Model(Qwen3TTSTokenizerV2Config.from_pretrained(folder / "speech_tokenizer")),
    )


def redraw(model):
    """A fresh model ignores its codes: codebooks, layer scales and Snake parameters start near zero."""
    for name, tensor in model.state_dict().items():
        tensor.normal_()
        if name.endswith("usage"):
            tensor.uniform_(0.5, 2)
        elif name.endswith(("scale", "gamma")):
            tensor.uniform_(0.3, 0.8)
        elif tensor.dim() == 1:
            tensor.mul_(0.2).add_(1) if name.endswith("weight") else tensor.mul_(0.1)
        elif "embed" in name:
            tensor.mul_(0.4)
        else:
            tensor.mul_(tensor[0].numel() ** -0.5)


def write_checkpoint(folder, kind, size, words=()):
    torch.manual_seed(zlib.crc32(folder.name.encode()))
    model, codec = build(tiny_tts.write(folder, kind, size=size, predictor_layers=2, words=words))
    redraw(model)
    redraw(codec)
    if size == "0b6":
        model.talker.codec_head.weight[model.config.talker_config.codec_eos_token_id] *= 4
    # Loud enough to outweigh the biases, so that a clip's codes follow its sound.
    codec.encoder.encoder.layers[0].conv.weight *= 10
    # Bring the waveform to a level that the final clamp leaves alone.
    last = codec.decoder.decoder[-1].conv
    levels = []
    with last.register_forward_hook(lambda _, __, output: levels.append((output.mean(), output.std()))):
        codec.decoder(torch.randint(2048, (1, 16, 30)))
    mean, deviation = levels[0]
    last.bias.sub_(mean).mul_(0.1 / deviation)
    last.weight.mul_(0.1 / deviation)

    model.save_pretrained(folder)
    codec.save_pretrained(folder / "speech_tokenizer")
    # Saving rewrote config.json in a form that the reference itself cannot read.
    tiny_tts.write(folder, kind, size=size, predictor_layers=2, words=words)


def generate(tts, case, clip_path):
    """Make the call that a user of the reference would. Gives the clip's encoding, if there is a clip."""
    options = {
        "text": case.text,
        "language": case.language,
        "do_sample": False,
        "subtalker_dosample": False,
        "max_new_tokens": case.max_new_tokens + 1,  # Its last token never becomes a frame.
    }
    if case.non_streaming_mode is not None:
        options["non_streaming_mode"] = case.non_streaming_mode
    if case.voice:
        tts.generate_custom_voice(speaker=case.voice, instruct=case.instructions, **options)
    elif case.instructions:
        tts.generate_voice_design(instruct=case.instructions, **options)
    elif case.speaker_embedding:
        prompt = {
            "ref_spk_embedding": [torch.tensor(case.speaker_embedding)],
            "ref_code": None,
            "x_vector_only_mode": [True],
            "icl_mode": [False],
        }
        tts.generate_voice_clone(voice_clone_prompt=prompt, **options)
    else:
        soundfile.write(clip_path, case.ref_audio.pcm(), case.ref_audio.rate)
        items = tts.create_voice_clone_prompt(str(clip_path), case.ref_text, bool(case.x_vector_only_mode))
        tts.generate_voice_clone(voice_clone_prompt=items, **options)
        return items[0]
    return None


def write_case(tts, case, stem):
    talker, codec = tts.model.talker, tts.model.speech_tokenizer
    first, rest = [], []
    heads = [(talker.codec_head, first), *((head, rest) for head in talker.code_predictor.lm_head)]
    hooks = [
        head.register_forward_hook(lambda _, __, logits, seen=seen: seen.append(logits[0, -1].clone()))
        for head, seen in heads
    ]
    # Its `decode` restarts every 300 frames. The one-shot `forward` below is what streaming must equal.
    codec.decode = MagicMock(return_value=([np.zeros(1)], 24000))
    clip = generate(tts, case, stem.with_suffix(".wav"))
    for hook in hooks:
        hook.remove()

    codes = codec.decode.call_args.args[0][0]["audio_codes"]
    primer = 0 if clip is None or clip.ref_code is None else len(clip.ref_code)
    np.savez(
        stem,
        codes=codes[primer:],
        waveform=codec.model.decoder(codes.T[None])[0, 0, primer * SAMPLES_PER_FRAME :],
        talker_logits=torch.stack(first),
        predictor_logits=torch.stack(rest).unflatten(0, (-1, 15)),
        clip_codes=codes[:primer],
        speaker=[] if clip is None else clip.ref_spk_embedding,
    )


def write_published(out, tts):
    """The real configs' tensor shapes, and the real tokenizer's ids."""
    shapes = {}
    for name in PUBLISHED:
        folder = published.assemble(name, out / "published" / name)
        with torch.device("meta"):
            models = build(folder)
        shapes[folder.name] = {
            name: list(t.shape) for model in models for name, t in model.state_dict().items()
        }
    (out / "shapes.json").write_text(json.dumps(shapes))

    published.assemble(PUBLISHED[-1], out / "tokenizer")
    # Qwen's own word rule, which the reference has when it loads by hub name. Given a folder, it passes
    # `fix_mistral_regex=True`, and this Transformers then takes so large a vocabulary for Mistral's.
    tts.processor = AutoProcessor.from_pretrained(out / "tokenizer", fix_mistral_regex=False)
    wrappers = {
        "text": tts._build_assistant_text,
        "transcript": tts._build_ref_text,
        "instruction": tts._build_instruct_text,
    }
    ids = {
        text: {name: tts._tokenize_texts([wrap(text)])[0][0].tolist() for name, wrap in wrappers.items()}
        for text in TEXTS
    }
    (out / "ids.json").write_text(json.dumps(ids))


@torch.no_grad()
def main(out):
    (out / "cases").mkdir(parents=True, exist_ok=True)
    for checkpoint, form in CHECKPOINTS.items():
        write_checkpoint(out / checkpoint, *form)
        tts = Qwen3TTSModel.from_pretrained(str(out / checkpoint), dtype=torch.float32)
        for name, case in (CASES | RECORDINGS).items():
            if case.checkpoint == checkpoint:
                write_case(tts, case, out / "cases" / name)
    try:
        write_published(out, tts)
    except SkipTest as reason:
        print(f"Left out the published configs: {reason}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

"""Small diffusers pipelines with random weights, as the library saves them. Sides are multiples of 16."""

import diffusers
import torch
import transformers

from testing.checkpoints.tiny_files import byte_pairs

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
VOCABULARY = 260
TEXT = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
QWEN = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
VAE = {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "block_out_channels": [8] * 4,
    "layers_per_block": 1,
    "norm_num_groups": 2,
}
VIDEO_VAE = {"base_dim": 4, "z_dim": 4, "dim_mult": [1] * 4, "num_res_blocks": 1}
VIDEO_VAE |= {"latents_mean": [0.1, -0.2, 0.3, 0.0], "latents_std": [1.5, 0.8, 1.2, 1.0]}


def tokenizer(**settings):
    """A token for each byte."""
    vocab, merges = byte_pairs([])
    marks = ["<|im_start|>", "<|im_end|>"]
    return transformers.Qwen2Tokenizer(
        vocab, merges, extra_special_tokens=marks, chat_template=TEMPLATE, **settings
    )


def z_image():
    return diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=diffusers.AutoencoderKL(**VAE, latent_channels=16, scaling_factor=0.36, shift_factor=0.11),
        text_encoder=transformers.Qwen3Model(transformers.Qwen3Config(**QWEN, num_hidden_layers=2)),
        tokenizer=tokenizer(),
        transformer=diffusers.ZImageTransformer2DModel(
            dim=32,
            n_layers=2,
            n_refiner_layers=1,
            n_heads=2,
            n_kv_heads=2,
            cap_feat_dim=16,
            axes_dims=[8, 4, 4],
        ),
    )


def klein():
    """It also edits. The pipeline reads the 9th, 18th and 27th layer of its text encoder."""
    text = transformers.Qwen3Config(**QWEN, num_hidden_layers=29, tie_word_embeddings=True)
    return diffusers.Flux2KleinPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=diffusers.AutoencoderKLFlux2(**VAE, latent_channels=4),
        text_encoder=transformers.Qwen3ForCausalLM(text),
        tokenizer=tokenizer(),
        transformer=diffusers.Flux2Transformer2DModel(
            in_channels=16,
            num_layers=2,
            num_single_layers=2,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=48,
            axes_dims_rope=[4] * 4,
            guidance_embeds=False,
        ),
        is_distilled=True,
    )


def qwen_image():
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [1, 1, 2]}
    text = TEXT | {"num_key_value_heads": 1, "num_hidden_layers": 2, "rope_parameters": rope}
    text |= {"bos_token_id": None, "eos_token_id": None}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    return diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=diffusers.AutoencoderKLQwenImage(**VIDEO_VAE),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=tokenizer(),
        transformer=diffusers.QwenImageTransformer2DModel(
            in_channels=16,
            out_channels=4,
            num_layers=2,
            attention_head_dim=16,
            num_attention_heads=3,
            joint_attention_dim=16,
            axes_dims_rope=[8, 4, 4],
        ),
    )


def wan():
    """Text to video. A count of frames is 1 more than a multiple of 4."""
    text = transformers.UMT5Config(
        vocab_size=VOCABULARY, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2
    )
    return diffusers.WanPipeline(
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        vae=diffusers.AutoencoderKLWan(**VIDEO_VAE),
        text_encoder=transformers.UMT5EncoderModel(text),
        tokenizer=tokenizer(),
        transformer=diffusers.WanTransformer3DModel(
            num_attention_heads=2,
            attention_head_dim=12,
            in_channels=4,
            out_channels=4,
            text_dim=16,
            ffn_dim=32,
            num_layers=2,
        ),
    )


def unet(kind=diffusers.StableDiffusionPipeline, in_channels=4):
    """Stable Diffusion, 64 x 64 by default. Its scheduler draws noise at every step."""
    ids = {"bos_token_id": 257, "eos_token_id": 256, "pad_token_id": 256}
    return kind(
        scheduler=diffusers.EulerAncestralDiscreteScheduler(steps_offset=1),
        vae=diffusers.AutoencoderKL(**VAE),
        text_encoder=transformers.CLIPTextModel(
            transformers.CLIPTextConfig(**TEXT, **ids, num_hidden_layers=2)
        ),
        tokenizer=tokenizer(model_max_length=77),
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            in_channels=in_channels,
            down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
            block_out_channels=[8, 16],
            layers_per_block=1,
            norm_num_groups=2,
            cross_attention_dim=16,
            attention_head_dim=2,
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def edit():
    """InstructPix2Pix, which needs an image and has no parameter for the size."""
    return unet(diffusers.StableDiffusionInstructPix2PixPipeline, in_channels=8)


KINDS = {make.__name__: make for make in (z_image, klein, qwen_image, wan, unet, edit)}


def write(folder, kind="z_image", seed=0):
    """Save one of `KINDS` and return its folder. Every tensor is redrawn: fresh ones are often 0 or 1."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        pipeline = KINDS[kind]()
        for part in pipeline.components.values():
            for name, tensor in part.state_dict().items() if isinstance(part, torch.nn.Module) else ():
                if name.endswith(("gamma", "running_var")) or (tensor.dim() == 1 and name.endswith("weight")):
                    tensor.normal_(1, 0.1)
                elif tensor.is_floating_point():
                    tensor.normal_(0, tensor[0].numel() ** -0.5 if tensor.dim() > 1 else 0.1)
    pipeline.save_pretrained(folder)
    return folder


def describe_klein_4b(folder, vocabulary):
    """The configs of FLUX.2-klein 4B, with the tokenizer whose vocab.json and merges.txt are in `vocabulary`.

    The transformer's sizes are those of "klein-4b" in diffusers' convert_flux2_to_diffusers.py. The VAE is
    its class's default, and the text encoder is Qwen3-4B.
    """
    write(folder, "klein")
    for file in folder.rglob("*.safetensors"):
        file.unlink()
    transformer = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24}
    transformer |= {"joint_attention_dim": 7680, "guidance_embeds": False}
    with torch.device("meta"):
        diffusers.Flux2Transformer2DModel(**transformer).save_config(folder / "transformer")
        diffusers.AutoencoderKLFlux2().save_config(folder / "vae")
    text = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
    config = transformers.Qwen3Config(**text, tie_word_embeddings=True, rope_theta=1e6)
    config.save_pretrained(folder / "text_encoder")
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(vocabulary, chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder / "tokenizer")

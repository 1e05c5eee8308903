"""The small Omni checkpoints with a thinker that vLLM can run on a CPU.

There, each rank's part of a layer must be a multiple of 32 wide.
"""

from unittest.mock import patch

from testing.checkpoints import tiny_qwen2_5_omni, tiny_qwen3_omni


def write_qwen3(folder, ranks=1):
    """It has two KV heads, which four ranks must share."""
    return _write(tiny_qwen3_omni, folder, ranks, head_dim=32, moe_intermediate_size=32 * ranks)


def write_qwen2_5(folder, ranks=1):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    split = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32 * ranks}
    return _write(tiny_qwen2_5_omni, folder, ranks, **(heads if ranks == 1 else split))


def _write(tiny, folder, ranks, **sizes):
    """When split, a row of hidden states outgrows a rank's keys and values, as in the published models."""
    narrow = tiny._config

    def wide(*arguments):
        config = narrow(*arguments)
        text = config["thinker_config"]["text_config"]
        rope = text["rope_scaling"]
        text |= sizes | {"rope_scaling": rope | {"mrope_section": [2 * n for n in rope["mrope_section"]]}}
        return config

    with patch.multiple(tiny, _config=wide, WIDTH=64 if ranks == 1 else 128):
        return tiny.write(folder)

"""A checkpoint is data. Each one here carries code that would leave a mark if it ran."""

import json
import os
import pickle

import pytest
import torch

from omni_core import ConfigError
from omni_entrypoints import Omni
from testing.checkpoints import tiny_qwen2_5_omni, tiny_tts
from testing.harness.serving import SMALL


class Trap:
    def __init__(self, mark):
        self.mark = str(mark)

    def __reduce__(self):
        return os.mkdir, (self.mark,)


def test_no_code_of_a_checkpoint_is_run(tmp_path):
    folder, mark = tiny_tts.write(tmp_path / "model"), tmp_path / "mark"
    classes = {
        name: "own.Own" for name in ("AutoConfig", "AutoModel", "AutoProcessor", "AutoFeatureExtractor")
    }
    for path in folder.rglob("*config.json"):
        (path.parent / "own.py").write_text(f"import os\nos.mkdir({str(mark)!r})\n")
        auto_map = {"auto_map": classes | {"AutoTokenizer": ["own.Own", "own.Own"]}}
        path.write_text(json.dumps(json.loads(path.read_text()) | auto_map))
    with Omni(folder, trust_remote_code=True, **SMALL) as omni:
        [output] = omni.generate({"additional_information": {"text": "Hi.", "max_new_tokens": 2}})
        assert omni._engine.orchestrator.processor.tokenizer.encode("Hi.")
    assert output.error is None and not mark.exists()


def test_a_pt_file_is_read_for_its_weights_only(tmp_path):
    folder, mark = tiny_qwen2_5_omni.describe(tmp_path / "model"), tmp_path / "mark"
    pickle.loads(pickle.dumps(Trap(mark)))
    mark.rmdir()  # So the trap works.
    torch.save({"ethan": Trap(mark)}, folder / "spk_dict.pt")
    with pytest.raises(ConfigError, match=r"spk_dict\.pt \(UnpicklingError"):
        Omni(folder, device="cpu")
    assert not mark.exists()

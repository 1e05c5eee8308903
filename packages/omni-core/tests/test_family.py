"""What the author of a family meets first."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from omni_core import ConfigError, InvalidRequestError
from omni_core.hub import find_family
from omni_core.pipeline import Pipeline, StageSpec
from omni_core.request import Request, Speech, refuse_changes

README = (Path(__file__).parents[1] / "README.md").read_text()


def run(folder, script):
    (folder / "example.py").write_text(script)
    return subprocess.run(
        [sys.executable, folder / "example.py"], capture_output=True, text=True, timeout=300
    )


def test_the_readmes_script_runs_its_own_family(tmp_path):
    result = run(tmp_path, re.search(r"```python\n(.*?)```", README, re.S)[1])
    assert result.stdout == "mirror OLLEH\nmirror DLROW\n", result.stderr


def test_a_script_that_would_start_engines_without_end_is_stopped(tmp_path):
    script = "from omni_core.hub import find_family\nfind_family('example:family', None)"
    assert "Do that under `if __name__" in run(tmp_path, script).stderr


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("__main__:family", "script's name"),
        ("qwen3:latest", "No module named 'qwen3'"),
        ("llama3:8b", "no family's module:attribute"),
        ("testing.toys.toy_family:famly", "famly"),
        ("testing.toys.toy_family:Toy", "instance"),
        ("testing.toys.toy_family:WIDTH", "no family"),
    ],
)
def test_a_name_that_is_no_family(model, cause):
    with pytest.raises(ConfigError, match=cause):
        find_family(model, None)


def test_a_folder_may_have_a_colon(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run:1").mkdir()
    (tmp_path / "run:1" / "config.json").write_text('{"model_type": "unheard_of"}')
    with pytest.raises(ConfigError, match="unheard_of"):
        find_family("run:1", None)


@pytest.mark.parametrize("names", [(), ("a", "a"), ("a", "0")])
def test_stages_that_could_not_be_told_apart(names):
    with pytest.raises(ConfigError, match="stage"):
        Pipeline(stages=tuple(StageSpec(name=name, build=print, input=str) for name in names))


def test_a_pipeline_without_a_processor_refuses_requests():
    processor = Pipeline(stages=(StageSpec(name="a", build=print, input=str),)).processor()
    assert processor.tokenizer is None
    with pytest.raises(InvalidRequestError, match="no processor"):
        processor.plan(Request(sampling=[]), {})


def test_only_fields_that_are_set_and_not_honoured_are_refused():
    speech = Speech(text="Hello.", voice="ryan", ref_codes=np.zeros((3, 16)))
    refuse_changes(speech, Speech(text=""), "text", "voice", "ref_codes")
    for field, honoured in (("ref_codes", "voice"), ("voice", "ref_codes")):
        with pytest.raises(InvalidRequestError, match=f"no use for {field}"):
            refuse_changes(speech, Speech(text=""), "text", honoured)

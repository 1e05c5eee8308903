"""Families declare and generic code asks: no logic outside a family tests for a family's or stage's name."""

import ast
import pkgutil
import re
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

import pytest

from omni_core import InvalidRequestError
from omni_core.pipeline import Pipeline, StageSpec
from omni_core.request import Request

FAMILY_NAMES = r"cascade|llama|piper|qwen(?!_thinker)\w*|whisper"
STAGE_NAMES = r"code2wav|encoder|listener|speaker|talker|thinker"
SHARED_THINKER = {"qwen_thinker", "vllm_shim"}
"""Folders of omni_models that implement the stage "thinker" for several families, and so may name stages."""
EXCEPTIONS = {
    "config": ("vLLM-Omni's spellings in stage files, and the default model", None),
    "onnx_speech": ("the one stage of Piper and Kokoro, and the package of both", {"speaker", "piper"}),
    "remote": ("the cascade's stage for a thinker elsewhere", {"thinker"}),
    "flags.py": ("help text: the flags for the cascade's parts", {"listener", "thinker", "speaker"}),
    "verify": ("it starts the cascade as a client would, to judge another model", None),
    "advice.py": ("help text: the checkpoints to suggest", None),
    "prompts.py": ("vLLM-Omni's name for a voice", {"speaker"}),
    "command.py": ("vLLM-Omni's name for a voice", {"speaker"}),
    "serve.py": ("vLLM's name of a reasoning parser", {"qwen3"}),
    "body.py": ("OpenAI's model names, and vLLM-Omni's name for a voice", {"whisper", "speaker"}),
    "openai_session.py": ("OpenAI's model names", {"whisper"}),
    "__init__.py": (
        "what vLLM-Omni's scripts import",
        {"qwen3_tts", "qwen3ttsconfig", "qwen3ttsspeakerencoder"},
    ),
    "vocabulary.py": ("a tokenizer class of Transformers", {"qwen2tokenizer"}),
    "model.py": ("vLLM's class for a model_type", {"qwen3", "qwen3moeforcausallm", "llama"}),
}
"""By the name of a folder or a file: why, and the names that it may hold. None allows all."""


def folder(package):
    return Path(find_spec(package).origin).parent


def names_in(source, pattern):
    """The names in strings that code may compare: neither docstrings nor sentences."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    strings = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    words = [text.lower() for text in strings if isinstance(text, str) and " " not in text]
    return {name for word in words for name in re.findall(rf"\b(?:{pattern})\b", word)}


def test_the_search_finds_a_comparison_and_passes_over_a_message():
    source = '"""Talker"""\nif stage.name == "thinker": raise ValueError("The listener is busy.")'
    assert names_in(source, STAGE_NAMES) == {"thinker"}


@pytest.mark.parametrize("package", ["omni_core", "omni_entrypoints", "omni_models"])
def test_generic_code_names_no_family_or_stage(package):
    modules = [point.module.split(".") for point in entry_points(group="omni.pipelines")]
    families = {module[1] for module in modules if module[0] == package}
    found = {}
    for path in folder(package).rglob("*.py"):
        parts = path.relative_to(folder(package)).parts
        allowed = [EXCEPTIONS[part][1] for part in parts if part in EXCEPTIONS and package != "omni_core"]
        if parts[0] in families or None in allowed:
            continue
        pattern = FAMILY_NAMES if parts[0] in SHARED_THINKER else f"{FAMILY_NAMES}|{STAGE_NAMES}"
        if names := names_in(path.read_text(), pattern).difference(*allowed):
            found["/".join(parts)] = names
    assert not found


def test_every_deferred_name_exists():
    sources = (path.read_text() for path in folder("omni_models").rglob("*.py"))
    names = {name for source in sources for name in re.findall(r'deferred\(\s*"(.+?)"', source)}
    assert names and all(callable(pkgutil.resolve_name(name)) for name in names)


def test_a_pipeline_refuses_the_fields_that_it_does_not_accept():
    stages = (StageSpec(name="a", build=print, input=str),)
    request = Request(sampling=[], prompt="Hi", voice="anna")
    Pipeline(stages=stages).check(request)
    Pipeline(stages=stages, accepts={"prompt", "voice"}).check(request)
    for refusals, words in [({}, "no use for voice. Leave it out"), ({"voice": "It is mute."}, "It is mute")]:
        with pytest.raises(InvalidRequestError, match=words) as caught:
            Pipeline(stages=stages, accepts={"prompt"}, refusals=refusals).check(request)
        assert caught.value.param == "voice"

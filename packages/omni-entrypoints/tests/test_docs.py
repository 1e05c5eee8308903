"""Every `omni` command and YAML block in the documentation is accepted. No engine starts."""

import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from omni_entrypoints.cli import app
from omni_entrypoints.cli.flags import EngineCommand
from omni_entrypoints.dialects.keys import KEYWORDS
from omni_entrypoints.dialects.yaml_file import read_yaml
from omni_entrypoints.options import translate

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("packages/*/README.md"))]
BLOCKS = [
    (page.relative_to(ROOT), kind, text)
    for page in PAGES
    for kind, text in re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.M | re.S)
]
FILES = [pytest.param(text, id=str(page)) for page, kind, text in BLOCKS if kind in ("yaml", "yml")]
COMMANDS = [
    pytest.param(line, id=str(page))
    for page, kind, text in BLOCKS
    if kind in ("", "sh", "bash", "console")
    for line in re.findall(r"(?:^|[|&;] )\s*(?:\w+=\S+ )*(?:\S*/)?omni (.*)", text.replace("\\\n", " "), re.M)
]
FOREIGN = {"scrape_configs", "services", "apiVersion"}
"""Keys by which another program's file is known."""


@pytest.fixture(autouse=True)
def among_the_named_files(tmp_path, monkeypatch):
    """A block that begins with `# NAME.yaml` is that file."""
    monkeypatch.chdir(tmp_path)
    for _, _, text in BLOCKS:
        if name := re.match(r"# ([\w-]+\.yaml)", text):
            Path(name[1]).write_text(text)


@pytest.fixture(scope="module")
def omni():
    return get_command(app)


def parse(command, line):
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split, words, context = True, [], None
    for word in lexer:
        if set(word) <= set("|&;<>"):
            break
        words.append(word)
        if re.fullmatch(r"[\w-]+\.(?!yaml)[a-z]\w+", word):
            Path(word).touch()
    while hasattr(command, "commands") and words[0] in command.commands:
        context = command.make_context("omni", words[:1], context)
        command = command.commands[words.pop(0)]
    assert not hasattr(command, "commands"), f"{words[0]} is no command"
    with pytest.MonkeyPatch.context() as patch:
        for parameter in command.params:  # The reader's files are not here.
            patch.setattr(parameter.type_descriptor.parameter_info, "exists", False)
        values = command.make_context("omni", words, context).params
    if isinstance(command, EngineCommand):
        translate({key: value for key, value in values.items() if key in KEYWORDS})


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command(omni, line):
    parse(omni, line)


@pytest.mark.parametrize("text", FILES)
def test_a_yaml_block(text):
    Path("block").write_text(text)
    if not FOREIGN & read_yaml(Path("block")).keys():
        translate({"deploy_config": "block"})


def test_the_check_finds_examples_and_can_fail(omni):
    assert len(COMMANDS) > 15 and len(FILES) > 2
    for line in ("serve m --prot 1", "serve m --dtype int4", "srve m", "plan m --deploy-config none.yaml"):
        with pytest.raises(Exception, match=r"prot|int4|srve|none\.yaml"):
            parse(omni, line)

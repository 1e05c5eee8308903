"""The docs' links hold, and its `omni` commands and YAML are accepted, even where they cannot run."""

import json
import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from omni_entrypoints.cli.commands import app
from omni_entrypoints.cli.flags import EngineCommand
from omni_entrypoints.config.keys import KEYWORDS
from omni_entrypoints.config.options import translate
from omni_entrypoints.config.stage_file import read_yaml
from testing.harness.manual import ROOT, blocks

BLOCKS = blocks("README.md") + blocks("docs/**/*.md") + blocks("packages/*/README.md")
FILES = [pytest.param(block.text, id=block.page) for block in BLOCKS if block.kind == "yaml"]
COMMANDS = [
    pytest.param(arguments, id=block.page)
    for block in BLOCKS
    if block.kind == "sh"
    for line in block.lines
    for arguments in re.findall(r"(?:^|[|&;] |uv run )\s*(?:\w+=\S+ )*(?:\S*/)?omni (.*)", line)
]
FOREIGN = {"scrape_configs", "services", "apiVersion"}
"""Keys by which another program's file is known."""


@pytest.fixture(autouse=True)
def among_the_named_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(Path(__file__).parents[1] / "examples")
    for block in BLOCKS:
        if block.file:
            Path(block.file).write_text(block.text)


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


def test_every_block_is_of_a_kind_that_is_checked():
    assert {block.kind for block in BLOCKS} <= {"sh", "python", "yaml", "json", "toml", "text"}
    for block in BLOCKS:
        assert re.fullmatch(r"|(not run:|file|POST) .+", block.remark), block
        if block.kind == "json":
            for one in block.text.splitlines() if block.remark.endswith(".jsonl") else [block.text]:
                json.loads(one)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_and_file_that_a_page_names_is_there():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("packages/*/README.md")]
    linked, broken = set(), []
    for page in pages:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            linked.add(target := (page.parent / path).resolve() if path else page)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
    assert set(ROOT.glob("docs/**/*.md")) <= linked

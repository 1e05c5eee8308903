"""A pytest plugin that splits the test files into tiers and shards, and runs the longest first.

`tiers.toml` names the quick tier's files. Every other file is in the full tier, and the quick tier does not
even import it.
"""

import tomllib
from pathlib import Path

import pytest

TABLE = tomllib.loads(Path(__file__).with_name("tiers.toml").read_text())
LEFT_OUT = pytest.StashKey[set]()


def seconds(file):
    return TABLE["seconds"].get(file.stem, 5)


def all_files(config):
    folders = (config.rootpath / folder for folder in config.getini("testpaths"))
    return sorted(file for folder in folders for file in folder.rglob("test_*.py"))


def choose(files, tier, shard):
    """The files of a tier, or of both, that fall to a shard such as "1/3"."""
    number, count = map(int, shard.split("/"))
    if not 1 <= number <= count:
        raise pytest.UsageError(f"There is no shard {shard}. They run from 1/{count} to {count}/{count}.")
    shards = [[] for _ in range(count)]
    for file in sorted(files, key=seconds, reverse=True):
        if tier in (None, "quick" if file.stem in TABLE["quick"] else "full"):
            min(shards, key=lambda files: sum(map(seconds, files))).append(file)
    return shards[number - 1]


def pytest_addoption(parser):
    parser.addoption("--tier", choices=["quick", "full"], help="run only one tier's files")
    parser.addoption("--shard", default="1/1", help="run only a share of the files, such as 1/3")


def pytest_configure(config):
    files = all_files(config)
    config.stash[LEFT_OUT] = set(files) - set(choose(files, config.option.tier, config.option.shard))


def pytest_ignore_collect(collection_path, config):
    return collection_path in config.stash[LEFT_OUT] or None


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem in TABLE["quick"] and item.get_closest_marker("reference"):
            raise pytest.UsageError(f"{item.nodeid} needs the reference, so its file cannot be a quick one.")
    yield
    items.sort(key=lambda item: -seconds(item.path))

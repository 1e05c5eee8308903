"""A pytest plugin that splits the tests into tiers and shards, and runs the longest files first.

The quick tier is the files that `tiers.toml` names, less their tests marked `full` or `reference`. It does
not even import the others. All the rest is the full tier.
"""

import tomllib
from pathlib import Path

import pytest

TABLE = tomllib.loads(Path(__file__).with_name("tiers.toml").read_text())


def seconds(file):
    return TABLE["seconds"].get(file.stem, 5)


def tier_of(item):
    is_marked = item.get_closest_marker("full") or item.get_closest_marker("reference")
    return "quick" if item.path.stem in TABLE["quick"] and not is_marked else "full"


def files_of_shard(files, shard):
    """The files that fall to a shard such as "1/3"."""
    number, count = map(int, shard.split("/"))
    if not 1 <= number <= count:
        raise pytest.UsageError(f"There is no shard {shard}. They run from 1/{count} to {count}/{count}.")
    shards = [set() for _ in range(count)]
    for file in sorted(files, key=lambda file: (-seconds(file), file)):
        min(shards, key=lambda files: sum(map(seconds, files))).add(file)
    return shards[number - 1]


def pytest_addoption(parser):
    parser.addoption("--tier", choices=["quick", "full"], help="run only one tier's tests")
    parser.addoption("--shard", default="1/1", help="run only a share of the files, such as 1/3")


def pytest_ignore_collect(collection_path, config):
    is_full = collection_path.match("test_*.py") and collection_path.stem not in TABLE["quick"]
    return (is_full and config.option.tier == "quick") or None


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    yield
    in_tier = [item for item in items if config.option.tier in (None, tier_of(item))]
    files = files_of_shard({item.path for item in in_tier}, config.option.shard)
    chosen = [item for item in in_tier if item.path in files]
    config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
    items[:] = sorted(chosen, key=lambda item: -seconds(item.path))

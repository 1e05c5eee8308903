"""Each package declares what its source imports, and nothing else."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PACKAGES = sorted(Path(__file__).parents[1].glob("packages/omni-*"))
UNIMPORTED = {
    "omni-connectors": {"nixl"},  # imported by name
    "omni-models": {"ftfy", "silero-vad"},  # Wan's pipelines need it; a model's file
    "omni-entrypoints": {"httptools", "websockets"},  # uvicorn's protocols
}
UNINSTALLED = {"cuda": "cuda-bindings", "piper": "piper-tts"}
"""Modules that may be absent here, or share their name, and whose distribution is called otherwise."""
each_package = pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.name)


def project(package):
    return tomllib.loads((package / "pyproject.toml").read_text())["project"]


def requirements(package):
    table = project(package)
    groups = [table["dependencies"], *table.get("optional-dependencies", {}).values()]
    return [Requirement(line) for group in groups for line in group]


def imported_modules(package):
    for path in package.glob("src/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


@pytest.fixture(scope="module")
def homes():
    return {module: names[0] for module, names in packages_distributions().items()} | UNINSTALLED


@each_package
def test_a_package_declares_exactly_what_it_imports(package, homes):
    modules = set(imported_modules(package)) - sys.stdlib_module_names
    used = {canonicalize_name(homes.get(module, module)) for module in modules} - {package.name}
    declared = {canonicalize_name(requirement.name) for requirement in requirements(package)}
    assert declared == used | UNIMPORTED.get(package.name, set())


@each_package
def test_every_requirement_has_a_floor_and_a_sibling_a_range_that_holds_it(package):
    siblings = {sibling.name: project(sibling)["version"] for sibling in PACKAGES}
    for requirement in requirements(package):
        operators = {specifier.operator for specifier in requirement.specifier}
        assert ">=" in operators, requirement
        if requirement.name in siblings:
            assert "<" in operators and siblings[requirement.name] in requirement.specifier, requirement


@each_package
def test_a_version_stands_only_in_pyproject(package):
    quoted = f'"{project(package)["version"]}"'
    assert [path for path in package.glob("src/**/*.py") if quoted in path.read_text()] == []

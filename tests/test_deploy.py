"""The Dockerfile, the Kubernetes example and the workflow agree with Omni. Run by `nox -s deploy`."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from omni_core import Deployment
from omni_entrypoints.cli.commands import app
from omni_entrypoints.server.http.drain import GRACE_SECONDS
from omni_entrypoints.server.run import EXIT_SECONDS
from testing.harness import serving
from testing.toys import toy_family

ROOT = Path(__file__).parents[1]
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
POD = next(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]
JOBS = yaml.safe_load((ROOT / ".github/workflows/checks.yml").read_text())["jobs"]


def instructions(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE, re.M)


def folders():
    """The image's variables that name a folder for data."""
    variables = dict(pair.split("=") for line in instructions("ENV") for pair in line.split())
    return {name: value for name, value in variables.items() if name != "PATH"}


def sessions(*choice):
    """Those that nox would run. It fails on a name that it does not know."""
    command = [sys.executable, "-m", "nox", "--list", "--json", *choice]
    return {one["session"] for one in json.loads(subprocess.check_output(command, cwd=ROOT, timeout=120))}


@pytest.fixture(scope="module")
def flags():
    verb, *words = CONTAINER["args"]
    return get_command(app).commands[verb].make_context("omni", words).params


def test_the_pods_command_line_serves_its_probes_and_wants_its_key(flags, tmp_path, monkeypatch):
    assert flags["host"] == "0.0.0.0"
    ports = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}
    assert instructions("EXPOSE") == [str(flags["port"])]
    [key] = [variable["name"] for variable in CONTAINER["env"] if "secretKeyRef" in variable["valueFrom"]]
    words = [word.replace(f"$({key})", "-a-key") for word in CONTAINER["args"][2:]]
    monkeypatch.setattr(sys, "path", [*sys.path])
    model = toy_family.install(tmp_path / "toy")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([model, str(ROOT)])}
    with serving.launched(tmp_path, model, *words, "--host=127.0.0.1", "--port=0", env=environment) as server:
        http = server.wait_ready().http
        for kind in ("startup", "readiness", "liveness"):
            probe = CONTAINER[f"{kind}Probe"]["httpGet"]
            assert ports[probe["port"]] == flags["port"]
            assert http.get(probe["path"]).status_code == 200
        assert http.get("/v1/models").status_code == 401
        assert http.get("/v1/models", headers={"authorization": "Bearer -a-key"}).status_code == 200


def test_the_pod_has_time_to_start_and_to_stop(flags):
    _, pause = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    stopping = float(pause) + flags["drain_timeout"] + GRACE_SECONDS + EXIT_SECONDS
    assert POD["terminationGracePeriodSeconds"] > stopping
    startup = CONTAINER["startupProbe"]
    assert startup["periodSeconds"] * startup["failureThreshold"] > Deployment().init_timeout


def test_each_folder_of_the_image_is_read_and_lies_on_a_volume():
    program = """
import json, huggingface_hub.constants, triton
from omni_entrypoints.voices.store import Store
print(json.dumps([huggingface_hub.constants.HF_HOME, str(Store().folder), triton.knobs.cache.dir]))
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | folders(), timeout=120
    )
    assert json.loads(printed) == list(folders().values())
    claims = {volume["name"] for volume in POD["volumes"] if "persistentVolumeClaim" in volume}
    kept = [mount["mountPath"] for mount in CONTAINER["volumeMounts"] if mount["name"] in claims]
    [owned] = re.findall(r"install --directory --owner omni (.*)", DOCKERFILE)
    assert set(kept) == set(owned.split())
    assert all(any(Path(folder).is_relative_to(mount) for mount in kept) for folder in folders().values())


def test_the_image_is_pinned_and_runs_as_the_pods_user():
    pins = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["uv"]["constraint-dependencies"]
    assert re.search(r"uv==\S+", DOCKERFILE)[0] in pins
    projects = {str(path.relative_to(ROOT)) for path in ROOT.glob("packages/*/pyproject.toml")}
    assert {line.split()[0] for line in instructions("COPY")} == {"pyproject.toml", "packages", *projects}
    assert instructions("USER") == [str(POD["securityContext"]["runAsUser"])]
    # In the shell form, a shell would get the signals.
    assert json.loads(*instructions("ENTRYPOINT"))[-1] == "omni"
    assert serving.run(*json.loads(*instructions("CMD"))).returncode == 0


def test_the_workflows_sessions_exist_and_cover_the_local_checks():
    matrix = JOBS["nox"]["strategy"]["matrix"]
    called = {*matrix["session"], *(cell["session"] for cell in matrix["include"])}
    assert sessions("-s", *called) == called
    lines = re.findall(r"^[^#\n]*nox -s (.*?)(?: -- .*)?$", (ROOT / ".ci/run").read_text(), re.M)
    local = sessions() | sessions("-s", *(name for line in lines for name in shlex.split(line)))
    assert "lint" in local and local <= called
    # That cell is what `quick` and `full` run.
    assert sessions("-s", "vllm", "matrix") - called == {"matrix-3.11(pinned)"}
    shards = [cell["arguments"] for cell in matrix["include"] if cell["session"] == "full"]
    assert shards == [f"--shard={number + 1}/{len(shards)}" for number in range(len(shards))]

"""`omni plan`, and how `omni serve` reads a command line. No engine starts."""

import re
import shlex
from importlib import import_module
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from omni_core import ConfigError
from omni_core.orchestrator.plan.spec import EngineSpec
from omni_entrypoints.cli.commands import app
from omni_entrypoints.config.options import translate
from testing.checkpoints import published, tiny_qwen2_5_omni, tiny_qwen3_omni, tiny_tts
from testing.harness import stages
from testing.harness.stage_files import NEW, OLD, write


@pytest.fixture(autouse=True)
def leave_logging_alone(monkeypatch):
    monkeypatch.setattr(import_module("omni_entrypoints.cli.commands"), "log_to_stderr", Mock())
    monkeypatch.setattr(import_module("omni_entrypoints.cli.serve"), "log_for_server", Mock())


def plan(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)])


@pytest.mark.parametrize(
    "save",
    [tiny_tts.write, tiny_qwen2_5_omni.describe, lambda folder: tiny_qwen3_omni.write(folder, weights=False)],
)
def test_the_weights_planned_are_those_that_a_stage_loads(save, tmp_path):
    model = str(save(tmp_path))
    for file in tmp_path.rglob("*.safetensors"):
        file.unlink()
    planned = re.findall(r"\((\d+) bytes\)", plan(model, "--device", "cpu", "--max-num-seqs", 1).stdout)
    deployment, _ = translate({"load_format": "dummy"})
    specs = EngineSpec.fetch(model, deployment).pipeline.stages
    loaded = [stages.start(spec, load_format="dummy", max_num_seqs=1) for spec in specs]
    assert list(map(int, planned)) == [stage._device.memory.allocated["weights"] for stage in loaded]


def test_a_plan_for_gpus_that_are_not_there(tmp_path):
    model, file = tiny_qwen2_5_omni.describe(tmp_path), write(tmp_path, OLD)
    result = plan(model, "--omni", "--deploy-config", file, "--max-model-len", 512, "--gpu-gib", 24)
    assert result.exit_code == 0
    thinker = result.stdout.split("\n\n")[2]
    assert thinker.startswith("Stage 0: thinker, gives text\n  worker 0 on cuda:0, in bfloat16")
    assert "(1536 tokens), max_model_len 512" in thinker and "gpu_memory_utilization 0.7" in thinker
    assert "encoder -> thinker: by reference" in result.stdout and "thinker -> talker: shm" in result.stdout
    assert "the budget is 21.60 GiB (0.9 of 24.00 GiB)" in result.stdout
    tight = plan(model, "--deploy-config", file, "--gpu-gib", 1.5)
    assert "Stage 2: code2wav" in tight.stdout and "The stages need" in str(tight.exception)
    assert "give its size with --gpu-gib" in plan(model, "--devices", 99).stdout


@pytest.mark.parametrize(
    ("flags", "batches"),
    [
        (("--gpu-gib", 80), ["512", "512"]),
        (("--gpu-gib", 24), ["128", "128"]),
        (("--gpu-gib", 80, "--gpu-memory-utilization", 0.3), ["128", "128"]),
        (("--gpu-gib", 80, "--kv-cache-memory-bytes", 1 << 30), ["128", "128"]),
        (("--gpu-gib", 80, "--max-num-seqs", 8), ["8", "8"]),
        (("--gpu-gib", 80, "--stage-overrides", '{"0": {"num_replicas": 2}}'), ["128"] * 3),
        (("--gpu-gib", 80, "--stage-overrides", '{"0": {"num_replicas": 2, "devices": "0,1"}}'), ["512"] * 3),
    ],
)
def test_qwen3_tts_batches_more_by_default_only_on_a_gpu_with_room(tmp_path, flags, batches):
    shown = plan(tiny_tts.write(tmp_path), "--devices", 0, *flags).stdout
    assert re.findall(r"state .*, max_num_seqs (\d+)", shown) == batches


def test_qwen3_omni_has_a_long_context_on_80_gb_and_a_shorter_one_on_less(tmp_path):
    model = published.assemble("Qwen3-Omni-30B-A3B-Instruct", tmp_path)

    def caches(gib):
        shown = plan(model, "--gpu-gib", gib).stdout
        return [tuple(map(int, pair)) for pair in re.findall(r"\((\d+) tokens\), max_model_len (\d+)", shown)]

    (tokens, thinker), (_, talker) = caches(79.2)
    assert tokens == pytest.approx(48_576, rel=0.02)  # What an H100 gave.
    assert thinker == talker == 32_768
    (tokens, thinker), (_, talker) = caches(75)
    assert 4096 < thinker == tokens < 32_768 and 4096 < talker < 32_768


def test_a_plan_shows_no_secret(tmp_path):
    options = '{"zmq": {"secret": "hush"}}'
    file = write(tmp_path, NEW.replace("OMNI_EXAMPLE: 7", "TOKEN: hush"))
    shown = plan(tiny_tts.write(tmp_path), "--deploy-config", file, "--connector-options", options).stdout
    assert "env ['TOKEN']" in shown and "hush" not in shown


def test_a_plan_asks_the_hub_for_no_weights(monkeypatch):
    import huggingface_hub

    asked, download = [], huggingface_hub.snapshot_download

    def noting(model, allow_patterns, **options):
        asked.extend(allow_patterns)
        return download(model, allow_patterns=allow_patterns, **options)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", noting)
    shown = plan("--stage-overrides", '{"listener": {"model": "openai/whisper-tiny"}}').stdout
    assert "Stage 1: speaker, gives audio" in shown and shown.count("weights 0.") == 1
    assert asked and all(pattern.endswith((".json", ".jinja")) for pattern in asked)


@pytest.fixture
def serve(monkeypatch):
    def serve(line):
        seen = []
        monkeypatch.setattr("omni_entrypoints.server.run.serve", lambda *given: seen.extend(given))
        monkeypatch.setattr(import_module("omni_entrypoints.cli.serve"), "log_for_server", lambda file: None)
        CliRunner().invoke(app, ["serve", *shlex.split(line)], catch_exceptions=False)
        return seen[0], *translate(seen[1])

    return serve


def test_the_peers_flags(serve):
    settings, deployment, front = serve(
        """m --omni --host 0.0.0.0 --port 8091 --served-model-name a b c --api_key k --no-async-chunk
        --stage-overrides '{"0": {"gpu_memory_utilization": 0.5}}' --stage-init-timeout 9 --init-timeout 10
        --log-stats --enable-sleep-mode --worker-backend ray --ray-address head:1 --shm-threshold-bytes 1
        --tts-max-instructions-length 7 --allowed-media-domains a.test b.test --uvicorn-log-level warning
        -tp 2 --quantization fp8 --kv-cache-dtype fp8 --enable-auto-tool-choice --tool-call-parser hermes
        --chat-template '{{ 1 }}' --allowed-origins http://a.test/,HTTPS://b.test --skip-mm-profiling
        --hf-overrides '{"architectures": ["A"]}' --pipeline-parallel-size 1"""
    )
    assert (settings.names, settings.access.domains) == (("a", "b", "c"), ("a.test", "b.test"))
    assert settings.allowed_origins == ("http://a.test", "https://b.test")
    assert (front.async_chunk, front.chat_template) == (False, "{{ 1 }}")
    thinker = deployment.options("thinker", 0)
    assert (thinker.tensor_parallel_size, thinker.gpu_memory_utilization) == (2, 0.5)
    assert (deployment.distributed_executor_backend, deployment.init_timeout) == ("ray", 10)
    assert serve("--port 1 --api-key k m")[0].model == "m"


def test_vllms_tuning_flags_and_its_variable_for_the_key(serve, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    settings, deployment, _ = serve(
        """m --cudagraph-capture-sizes 1 2 4 --swap-space 4 --block-size 16 --disable-log-requests
        --disable-uvicorn-access-log --tokenizer-mode auto --api-server-count 1 --cpu-offload-gb 0"""
    )
    assert (settings.api_keys, deployment) == (("sesame",), serve("m")[1])
    assert serve("m --api-key k")[0].api_keys == ("k",)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stage-id 0", "--stage-id is refused.*ray"),
        ("--omni_master_port=1", "is refused. One process"),
        ("--forced-aligner-config a", "Name the model as forced_aligner"),
        ("--fully-sharded-loras", "Adapters take"),
        ("--ulysses-degree 2", "on one device"),
        ("--data-parallel-size 2", "num_replicas"),
        ("--allowed-origins localhost:3000", "is no origin"),
        ("--allowed-origins '[*]'", "Bad --allowed-origins"),
        (f"--ssl-keyfile {__file__}", "needs --ssl-certfile"),
        (f"--ssl-certfile {__file__}", "PEM certificate"),
    ],
)
def test_a_refused_flag_says_why(serve, flags, message):
    with pytest.raises(ConfigError, match=message):
        serve(f"m {flags}")

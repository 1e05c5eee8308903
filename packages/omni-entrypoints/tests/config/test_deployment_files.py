"""What files, inline stages and keywords come to, for a model of each family. No engine starts."""

import copy
import os
import random
import re
from functools import partial

import pytest
import yaml

from omni_core import ConfigError, SamplingParams, StageOptions
from omni_core.device import accelerator
from omni_core.ipc.messages import Launch
from omni_core.orchestrator.plan.spec import EngineSpec
from omni_core.orchestrator.workers.launcher import _environment
from omni_core.request import Request, Speech
from omni_entrypoints import Omni
from omni_entrypoints.config.options import translate
from omni_entrypoints.config.resolve import fit
from omni_models.processing import download
from testing.checkpoints import tiny_qwen2_5_omni, tiny_tts
from testing.harness.stage_files import NEW, OLD, write


@pytest.fixture(scope="module")
def tts(tmp_path_factory):
    return str(tiny_tts.write(tmp_path_factory.mktemp("tts")))


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    return str(tiny_qwen2_5_omni.describe(tmp_path_factory.mktemp("omni")))


@pytest.fixture
def draw(tmp_path):
    def draw(model, text=None, **keywords):
        source = {} if text is None else {"deploy_config": write(tmp_path, text)}
        deployment, front = translate({"load_format": "dummy", **source, **keywords})
        return EngineSpec.fetch(model, deployment, partial(fit, model, front))

    return draw


def of_stages(engine_spec, key):
    return [getattr(options, key) for options in engine_spec.deployment.stages.values()]


def test_the_old_dialect(draw, omni, caplog):
    engine_spec = draw(omni, OLD)
    assert [(list(placement.stages), placement.device) for placement in engine_spec.placements] == [
        (["encoder", "thinker", "code2wav"], "cuda:0"),
        (["talker"], "cuda:1"),
    ]
    assert of_stages(engine_spec, "max_num_seqs") == [None, 3, 2, None]
    assert of_stages(engine_spec, "gpu_memory_utilization") == [None, 0.7, 0.5, 0.2]
    assert engine_spec.deployment.mm_processor_cache_gb == 0
    thinker, talker, _ = (stage.sampling for stage in engine_spec.pipeline.numbered)
    assert (thinker.max_tokens, thinker.repetition_penalty, talker.min_tokens) == (5, 1.1, 12)
    assert [message.split()[0] for message in caplog.messages] == [
        "custom_process_input_func",
        "distributed_executor_backend",
        "hf_overrides",
        "max_inflight",
        "window_size",
        "worker_type",
    ]


def test_the_new_dialect(draw, tts):
    engine_spec = draw(tts, NEW)
    deployment = engine_spec.deployment
    assert deployment.stages["code2wav"] == StageOptions(
        device="gpu:0",
        load_format="dummy",
        enable_prefix_caching=False,
        enforce_eager=True,
        max_num_seqs=16,
        decode_batch_max_size=5,
        input_connector="shm",
        codec_chunk_frames=4,
        initial_codec_chunk_frames=2,
    )
    assert (deployment.shm_threshold_bytes, deployment.tts_max_instructions_length) == (128, 40)
    assert [list(placement.stages) for placement in engine_spec.placements] == [
        ["talker"],
        ["code2wav"],
    ]  # For its env.
    own = [SamplingParams(extra_args={"subtalker_top_k": 3}), SamplingParams()]
    [talker, _] = engine_spec.with_defaults(Request(sampling=own)).sampling
    assert talker.extra_args == {"subtalker_temperature": 0, "subtalker_top_k": 3}
    assert own[0].extra_args == {"subtalker_top_k": 3}


def test_either_keyword_takes_either_dialect_and_inline_stages_are_stage_args(tmp_path):
    for text in (OLD, NEW):
        path = write(tmp_path, text)
        assert translate({"deploy_config": path})[0] == translate({"stage_configs_path": str(path)})[0]
    inline = translate({"stages": yaml.safe_load(OLD)["stage_args"]})[0]
    assert inline == translate({"deploy_config": write(tmp_path, OLD)})[0] and len(inline.stages) == 3


@pytest.mark.parametrize(
    "keywords",
    [
        {"stages": [{"stage_id": 0, "stage_type": "llm", "engine_args": {"model_stage": "thinker"}}]},
        {"text": "pipeline: qwen2_5_omni_thinker_only"},
        {"text": OLD, "output_modalities": "text"},
    ],
)
def test_a_thinker_alone(draw, omni, keywords):
    assert [stage.name for stage in draw(omni, **keywords).pipeline.numbered] == ["thinker"]


def test_a_thinker_that_is_not_final_gives_no_text(draw, omni):
    muted = OLD.replace("final_output: true", "final_output: false", 1)
    assert draw(omni, muted).deployment.output_modalities == ("audio",)


def test_a_file_may_name_the_engines_own_model(draw, omni):
    assert of_stages(draw(omni, f"model: {omni}"), "model") == [None] * 4


def test_the_oldest_files_have_one_stage_for_speech(draw, tts):
    arguments = {"model_stage": "qwen3_tts", "model": tts, "max_num_batched_tokens": 10**6}
    stage = {"stage_id": 0, "runtime": {"devices": 1}, "engine_args": arguments, "final_output_type": "audio"}
    engine_spec = draw(tts, stages=[stage])
    assert of_stages(engine_spec, "device") == ["gpu:1", "gpu:1"]
    assert of_stages(engine_spec, "max_num_batched_tokens") == [None, 10**6]


@pytest.mark.parametrize(
    ("present", "devices", "section"),
    [
        (None, None, "cpu"),
        (None, "0", "cuda"),
        ("npu", None, "npu"),
        ("npu", "1", "npu"),
        ("npu", "cpu", "cpu"),
        ("npu", "cuda", "cuda"),
    ],
)
def test_the_section_is_that_of_the_devices_named_or_present(
    monkeypatch, tmp_path, present, devices, section
):
    monkeypatch.setattr(accelerator, "kind", lambda: present)
    monkeypatch.setattr(accelerator, "count", lambda: 2 * bool(present))
    text = "platforms: {cpu: {revision: cpu}, cuda: {revision: cuda}, npu: {revision: npu}}"
    assert translate({"deploy_config": write(tmp_path, text), "devices": devices})[0].revision == section


def test_overrides_beat_keywords_which_beat_the_file_even_at_their_default(draw, tts):
    keywords = {"enable_prefix_caching": True, "gpu_memory_utilization": 0.9, "max_model_len": 256}
    overrides = {"talker": {"max_model_len": 128, "default_sampling_params": {"seed": 2}}}
    engine_spec = draw(
        tts, NEW, **keywords, device="cpu", shm_threshold_bytes=65536, stage_overrides=overrides
    )
    assert of_stages(engine_spec, "max_model_len") == [128, 256]
    assert of_stages(engine_spec, "enable_prefix_caching") == [True, True]
    assert of_stages(engine_spec, "gpu_memory_utilization") == [None, None]
    assert of_stages(engine_spec, "device") == ["cpu", "cpu"]
    assert of_stages(engine_spec, "enforce_eager") == [False, False]  # The section for cuda does not apply.
    deployment, sampling = engine_spec.deployment, engine_spec.pipeline.stages[0].sampling
    assert (deployment.gpu_memory_utilization, deployment.shm_threshold_bytes) == (0.9, 65536)
    assert (sampling.seed, sampling.temperature, sampling.top_k) == (2, 0.5, 50)


def test_async_chunk_is_off_if_any_stage_says_so_and_no_keyword_does(tmp_path):
    path = write(tmp_path, NEW.replace("codec_streaming: true", "codec_streaming: false"))
    assert not translate({"deploy_config": path})[1].async_chunk
    assert translate({"deploy_config": path, "async_chunk": True})[1].async_chunk


def test_a_file_is_laid_over_its_base(draw, tts, tmp_path, caplog):
    (tmp_path / "bases").mkdir()
    write(tmp_path / "bases", NEW, "first.yaml")
    write(tmp_path / "bases", "base_config: first.yaml\nconnectors: {spare: {name: Absent}}", "second.yaml")
    engine_spec = draw(
        tts,
        """
        base_config: bases/second.yaml
        connectors: {link: {name: zmq, extra: {codec_chunk_frames: 9, host: 127.0.0.1}}}
        stages: [{stage_id: 0, engine_extras: {max_model_len: 1e2}, default_sampling_params: {top_p: 5e-1}}]
        """,
    )
    talker, vocoder = engine_spec.deployment.stages.values()
    assert (talker.max_model_len, talker.max_num_seqs) == (100, 16)
    assert (talker.default_sampling_params["top_p"], talker.default_sampling_params["seed"]) == (0.5, 1)
    assert (vocoder.codec_chunk_frames, vocoder.initial_codec_chunk_frames) == (9, 2)
    assert engine_spec.deployment.connector_options == {"zmq": {"host": "127.0.0.1"}}
    assert "second.yaml: connectors.spare is ignored" in caplog.text


def test_a_split_thinker_takes_the_gpus_listed(draw, omni, monkeypatch):
    monkeypatch.setattr("omni_models.vllm_shim.check_installed", lambda _: None)
    text = "stages: [{stage_id: 0, tensor_parallel_size: 2, num_replicas: 2, devices: [0, 1, 10, 2]}]"
    engine_spec = draw(omni, text, output_modalities="text")
    assert [
        (placement.device, placement.width, placement.gpus) for placement in engine_spec.placements[1:]
    ] == [
        ("cuda:0", 2, (0, 1)),
        ("cuda:2", 2, (2, 10)),
    ]
    assert engine_spec.deployment.stages["thinker"].replica_devices == ("gpu:0", "gpu:2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join("abcdefghijkl"))
    launch = Launch(family="", files={}, deployment=engine_spec.deployment, stages={"thinker": 1})
    assert _environment(launch, (2, 10))["CUDA_VISIBLE_DEVICES"] == "a,b,c,k"
    assert [
        placement.device for placement in draw(omni, devices="2,3", tensor_parallel_size=2).placements
    ] == ["cuda:2"]
    for devices in ("0,1,2", "1,1", "cpu,0"):
        with pytest.raises(ConfigError, match="2 different GPUs"):
            draw(omni, stage_overrides={0: {"devices": devices}}, tensor_parallel_size=2)


def test_a_thinkers_sampling_does_not_keep_the_cascade_from_reading_aloud(draw):
    own = {"default_sampling_params": {"temperature": 0.7, "max_tokens": 9}}
    parts = {"listener": {"model": "none"}, "thinker": {"model": "none", **own}}
    engine_spec = draw("cascade", load_format="auto", stage_overrides=parts)
    sampling = [stage.sampling for stage in engine_spec.pipeline.numbered]
    request = engine_spec.with_defaults(Request(sampling=sampling, speech=Speech(text="Hello.")))
    assert (
        sampling[0].temperature == 0.7 and engine_spec.pipeline.processor().plan(request, {"speaker": 0}).legs
    )


def stage(keys, number=0):
    return f"stages: [{{stage_id: {number}, {keys}}}]"


def linked(connector):
    return f"connectors: {{c: {connector}}}\n" + stage("input_connectors: {from_stage_0: c}", 1)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
REFUSED = [
    ("stagse: []", "stagse: Unknown key.*'stages'"),
    (stage("engine_args: {max_modle_len: 9}"), r"stages\[0\].engine_args.max_modle_len.*'max_model_len'"),
    (stage("dtype: bflot16"), r"stages\[0\].dtype.*nearest valid one is 'bfloat16'"),
    (stage("gpu_memory_utilization: 30"), r"stages\[0\].gpu_memory_utilization.*<= 1"),
    (stage("gpu_memory_utilization: .nan"), "gpu_memory_utilization"),
    (stage("devices: tpu"), r"stages\[0\].devices"),
    (stage("default_sampling_params: {temprature: 1}"), "default_sampling_params.temprature.*'temperature'"),
    (stage("default_sampling_params: {top_p: 2}"), "default_sampling_params.top_p is refused.*at most 1"),
    (stage("subtalker_sampling_params: {top_k: 1}", 1), "code2wav has no code predictor"),
    (stage("env: {A=B: x}"), "env"),
    (stage("env: {FLAG: on}"), "env.*got `bool`"),
    (stage("max_num_seqs: 1, engine_args: {max_num_seqs: 2}"), "contradicts"),
    (stage("init_timeout: 5"), "put it at the top level"),
    (stage("stage_type: diffusion"), "stage_type is refused"),
    (stage("lora_path: x"), "lora_path is refused. Adapters take"),
    (stage("data_parallel_size: 2"), "num_replicas"),
    (stage("custom_process_input_func: os.system"), "runs no function"),
    (stage("hf_overrides: {vocab_size: 9}"), "hf_overrides is refused"),
    (stage("silence_ban_frames: 3"), "Set it to 0"),
    (stage("model_stage: thinker"), "model_stage is refused.*is its talker"),
    (stage("model: another"), r"stages\[0\].model is refused"),
    ("seed:\xa01\ndtype: auto", "no-break space"),
    (stage("final_output: true"), "final_output is refused"),
    (stage("quantization: fp8", 1), "quantization applies to a thinker or a talker"),
    (stage("engine_input_source: [1]"), "no cycle"),
    (stage("output_connectors: {to_stage_1: c}"), "No `connectors` are defined"),
    (stage("output_connectors: {to_stage1: c}"), "nearest valid one is 'to_stage_1'"),
    (stage("seed: 1", 2), r"stage_id is refused.*no stage 2.*1 \(code2wav\)"),
    ("stages: [{seed: 1}]", "needs a stage_id"),
    ("stages: [{stage_id: 0}, {stage_id: 0}]", r"stages\[1\].stage_id.*listed twice"),
    ("stages: [{stage_id: 0, revision: a}, {stage_id: 1, revision: b}]", "holds for all stages"),
    ("stages: []\nstage_args: []", "not both"),
    ("stage_args: []", "cannot be empty"),
    ("stage_args: [{stage_id: 0}]", "whole pipeline"),
    ("edges: [{from: 1, to: 0}]", r"edges\[0\].*no cycle"),
    ("edges: [{from: 1, to: 2}]", r"edges\[0\].to.*no stage 2"),
    (linked("{name: MooncakeConnector}"), "connectors.c.name.*no Mooncake transport"),
    (linked("{name: shm, extra: {codec_chunk_frame: 1}}"), "extra.codec_chunk_frame.*'codec_chunk_frames'"),
    ("session_mode: duplex", "session_mode is refused"),
    ("pipeline: qwen3_omni_moe", "pipeline is qwen3_tts"),
    ("platforms: {cdua: {}}", "platforms.cdua.*'cuda'"),
    ("base_config: deploy.yaml", "a circle"),
    ("base_config: none.yaml", "base_config is refused.*none.yaml"),
    ("# Nothing.", "is empty"),
    ("- stage_id: 0", "the top level"),
    ("seed: 1\ndtype: auto\n'seed': 2", "line 3: the key 'seed' is repeated"),
    ("stages:\n\t- stage_id: 0", "line 2"),
    ("seed: !!python/object/apply:os.getpid []", "could not determine a constructor"),
    ("revision: 2026-13-45", "Quote it"),
    ("seed: &a [*a]", "inside what it names"),
    pytest.param(BOMB, "over 20000 values", id="aliases"),
    pytest.param("seed: " + "[" * 100_000, "over 32 levels", id="depth"),
    pytest.param("#" * 300_000, "256 KiB", id="size"),
    pytest.param(NEW.encode("cp1252"), "Save it as UTF-8", id="cp1252"),
]


@pytest.mark.parametrize(("text", "message"), REFUSED)
def test_a_refusal_names_the_file_and_the_place(draw, tts, text, message):
    with pytest.raises(ConfigError, match=message) as caught:
        draw(tts, text)
    assert "deploy.yaml" in str(caught.value) and "\n" not in str(caught.value)


def test_what_cannot_run_is_refused_before_any_worker_starts(tts, omni, tmp_path, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    os.mkfifo(tmp_path / "pipe")
    misspelt = [{"stage_id": 0, "runtime": {"devises": "0"}}]
    for model, keywords, message in [
        (tts, {"stages": misspelt}, r"stages\[0\].runtime.devises.*'devices'"),
        (tts, {"deploy_confg": "a.yaml"}, "'deploy_config'"),
        (tts, {"deploy_config": tmp_path / "pipe"}, "no plain file"),
        (tts, {"stage_overrides": {1: {"devices": "99"}}}, "no device cuda:99 for stage 'code2wav'"),
        (tts, {"task_type": "Base"}, "this is a CustomVoice checkpoint"),
        (omni, {"task_type": "Base"}, "has no task_type"),
        (omni, {"stages": yaml.safe_load(OLD)["stage_args"][:2]}, "whole pipeline"),
        (omni, {"deploy_config": write(tmp_path, OLD), "devices": 0}, "ask for 1.4.*'talker' 0.5.*Lower"),
    ]:
        with pytest.raises(ConfigError, match=message):
            Omni(model, load_format="dummy", **keywords)


@pytest.mark.parametrize("text", [OLD, NEW], ids=["old", "new"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: "\n\n" + text.replace("\n", "  \n\n"),
        lambda text: f"---\n{text}...",
        lambda text: re.sub(r'devices: "(\d)"', r"devices: \1", text),
        lambda text: re.sub(r": (\d+)\n", r': "\1"\n', text),
    ],
)
def test_however_it_was_saved_a_file_gives_the_same(text, save, tmp_path):
    clean, saved = (translate({"deploy_config": write(tmp_path, one)}) for one in (text, save(text)))
    assert clean[0] == saved[0] and clean[1].async_chunk == saved[1].async_chunk


@pytest.mark.parametrize("seed", range(4))
def test_any_value_in_any_place_is_taken_or_refused(draw, tts, omni, seed):
    rng, (model, text) = random.Random(seed), [(omni, OLD), (tts, NEW)][seed % 2]
    original, outcomes = yaml.safe_load(text), set()
    odd = [
        None,
        True,
        -1,
        0,
        1,
        2,
        2**70,
        0.5,
        "",
        "x",
        "\0",
        "²",
        [],
        [[]],
        [1],
        {},
        {1: 1},
        {"a": {}},
        b"x",
    ]
    for _ in range(60):
        holder = document = copy.deepcopy(original)
        while True:
            key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (holder[key] and isinstance(holder[key], dict | list)) or rng.random() < 0.15:
                break
            holder = holder[key]
        holder[key] = rng.choice(odd)
        try:
            outcomes.add(bool(draw(model, yaml.safe_dump(document)).pipeline))
        except ConfigError:
            outcomes.add(False)
    assert outcomes == {True, False}


DUMMY = {"load_format": "dummy"}


@pytest.mark.parametrize(
    ("kind", "keywords", "fetches"),
    [
        ("tts", {"stage_overrides": {"0": DUMMY, "code2wav": DUMMY}}, False),
        ("tts", {"stage_overrides": {"talker": DUMMY}}, True),
        ("tts", DUMMY | {"stage_overrides": {"1": {"load_format": "auto"}}}, True),
        ("base", {"stage_overrides": {"0": DUMMY, "1": DUMMY}}, True),
        ("base", {"stage_overrides": {"0": DUMMY, "1": DUMMY, "encoder": DUMMY}}, False),
        ("omni", {"stages": [{"stage_id": number} | DUMMY for number in range(3)]}, False),
        ("omni", {"stage_overrides": dict.fromkeys("012", DUMMY)}, True),
        ("omni", {"stage_overrides": {"0": DUMMY, "encoder": DUMMY}, "output_modalities": ["text"]}, False),
    ],
)
def test_weights_are_fetched_only_if_a_stage_reads_them(
    kind, keywords, fetches, tts, omni, tmp_path, monkeypatch
):
    asked = []
    monkeypatch.setattr(download, "fetch", lambda model, patterns, revision: asked.extend(patterns) or model)
    model = {"tts": tts, "omni": omni}.get(kind) or str(tiny_tts.write(tmp_path, kind))
    deployment, front = translate(keywords)
    engine_spec = EngineSpec.fetch(model, deployment, partial(fit, model, front))
    reads = set(of_stages(engine_spec, "load_format")) != {"dummy"}
    assert any("safetensors" in pattern for pattern in asked) == reads == fetches


def test_tuning_keys_of_vllm_omnis_internals_get_one_warning_each(tts, draw, caplog):
    tuning = {
        "code_predictor_prefix_graph_buckets": [64],
        "code_predictor_prefix_graph_seq_lens": [2, 3],
        "code_predictor_prefix_graphs": True,
        "codec_chunk_ramp": [4, 8],
        "decode_cudagraph_batch_sizes": [1],
        "decode_enable_tf32": False,
        "ref_audio_artifact_cache_max_entries": 1024,
        "ref_code_context_frames": 72,
    }
    overrides = {"architectures": ["Talker"], "quantization_config": None}
    file = {
        "connectors": {"c": {"name": "SharedMemoryConnector", "extra": tuning}},
        "stages": [
            {"stage_id": 0, "max_cudagraph_capture_size": 0, "hf_overrides": overrides},
            {"stage_id": 1, "max_cudagraph_capture_size": 0, "input_connectors": {"from_stage_0": "c"}},
        ],
    }
    draw(tts, yaml.safe_dump(file))
    warned = [message.split()[0] for message in caplog.messages]
    assert warned == sorted([*tuning, "hf_overrides", "max_cudagraph_capture_size"])

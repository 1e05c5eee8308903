"""All that the shim relies on, against a real vLLM that need not be able to run a model on this machine."""

import ast
import importlib
import inspect
import pkgutil
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from omni_core import ConfigError, SamplingParams, StageOptions
from omni_core.device.device import Device
from omni_core.orchestrator.broadcast.group import FIRST_TO_CUT
from omni_core.orchestrator.broadcast.protocol import lay_out
from omni_core.runners.autoregressive.handler import Encoding, RequestHandler, Rows
from omni_core.runners.autoregressive.sequence import Sequence
from omni_core.stage import Job, StageContext
from omni_models import vllm_shim
from omni_models.vllm_shim.versions import check_installed, thinker_config
from testing.checkpoints import tiny_qwen2_5_omni, tiny_qwen3_omni
from testing.reference import omni_cases
from testing.trainers import host_nccl

pytestmark = pytest.mark.vllm

MODULES = [module.name for module in pkgutil.iter_modules(vllm_shim.__path__)]
CALLS = {
    "vllm:ModelRegistry.register_model": (2, []),
    "vllm.v1.engine.async_llm:AsyncLLM.generate": (4, ["priority"]),
    "vllm.v1.engine.async_llm:AsyncLLM.pause_generation": (1, ["mode", "clear_cache"]),
    "vllm.v1.engine.async_llm:AsyncLLM.resume_generation": (1, []),
    "vllm.v1.engine.async_llm:AsyncLLM.collective_rpc": (2, ["args"]),
    "vllm.v1.worker.gpu_worker:Worker.sleep": (1, ["level"]),
    "vllm.v1.worker.gpu_worker:Worker.wake_up": (1, ["tags"]),
    "vllm.v1.worker.gpu_worker:Worker.get_model": (1, []),
    "vllm.v1.worker.gpu_worker:Worker.reload_weights": (1, ["weights_iterator"]),
    "vllm.v1.engine.async_llm:AsyncLLM.shutdown": (1, []),
    "vllm.config:VllmConfig.with_hf_config": (2, ["architectures"]),
    "vllm.model_executor.models.utils:AutoWeightsLoader.load_weights": (2, ["mapper"]),
    "vllm.model_executor.models.llama:LlamaModel.forward": (4, ["inputs_embeds"]),
    "vllm.model_executor.models.qwen3_omni_moe_thinker:Qwen3MoeLLMModel.forward": (
        4,
        ["inputs_embeds", "deepstack_input_embeds"],
    ),
} | {
    f"vllm.model_executor.models.{decoder}{method}": arguments
    for decoder in ("llama:LlamaForCausalLM", "qwen3_omni_moe_thinker:Qwen3MoeLLMForCausalLM")
    for method, arguments in {
        "": (0, ["vllm_config", "prefix"]),
        ".embed_input_ids": (2, []),
        ".compute_logits": (2, []),
    }.items()
}
"""Calls on objects, which the source alone does not tie to a class: positional count, and keywords."""
ATTRIBUTES = {
    "vllm.v1.engine.async_llm:AsyncLLM": "errored",
    "vllm.engine.arg_utils:AsyncEngineArgs": "device_ids gpu_memory_utilization kv_cache_memory_bytes",
    "vllm.outputs:RequestOutput": "outputs num_cached_tokens",
    "vllm.outputs:CompletionOutput": "token_ids logprobs finish_reason",
    "vllm.logprobs:Logprob": "logprob rank",
    "vllm.exceptions:VLLMValidationError": "parameter",
    "vllm.v1.request:Request": "request_id",
    "vllm.v1.core.sched.output:SchedulerOutput": "scheduled_new_reqs scheduled_cached_reqs "
    "num_scheduled_tokens scheduled_spec_decode_tokens",
    "vllm.v1.core.sched.output:NewRequestData": "req_id sampling_params block_ids num_computed_tokens",
    "vllm.v1.core.sched.output:CachedRequestData": "req_ids new_block_ids num_computed_tokens",
    "vllm.v1.kv_cache_interface:KVCacheConfig": "kv_cache_groups",
    "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1": "has_connector_metadata "
    "_get_connector_metadata",
}


def shim(name):
    return importlib.import_module(f"{vllm_shim.__name__}.{name}")


def bind(function, positional, keywords):
    inspect.signature(function).bind(*[None] * positional, **dict.fromkeys(keywords))


def test_the_version_is_in_the_tested_range():
    check_installed()


@pytest.mark.parametrize("name", MODULES)
def test_imports_and_calls_of_what_is_imported(name):
    module = shim(name)
    nodes = list(ast.walk(ast.parse(Path(module.__file__).read_text())))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("vllm")]
    names = {alias.name for node in imports for alias in node.names}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        path = ast.unparse(call.func)
        if path.split(".")[0] in names and "(" not in path:
            keywords = [keyword.arg for keyword in call.keywords if keyword.arg]
            bind(pkgutil.resolve_name(f"{module.__name__}:{path}"), len(call.args), keywords)


@pytest.mark.parametrize("path", CALLS)
def test_calls_on_objects(path):
    bind(pkgutil.resolve_name(path), *CALLS[path])


@pytest.mark.parametrize("path", ATTRIBUTES)
def test_attributes(path):
    kind = pkgutil.resolve_name(path)
    assert set(ATTRIBUTES[path].split()) <= {*dir(kind), *inspect.signature(kind).parameters}


@pytest.mark.parametrize(
    "path",
    [
        "states.StateConnector",
        "model.Limits",
        "model.NoDummies",
        "model.NoProcessor",
        "model.EmbeddedThinker",
    ],
)
def test_each_method_of_a_subclass_takes_what_vllm_passes(path):
    from vllm.model_executor.models.interfaces_base import VllmModelForTextGeneration

    module, name = path.split(".")
    kind = getattr(shim(module), name)
    assert not inspect.isabstract(kind)
    bases = [
        b for b in (*kind.__mro__, *VllmModelForTextGeneration.__mro__) if b.__module__.startswith("vllm.")
    ]
    for method, ours in vars(kind).items():
        if inspect.isfunction(ours) and ours.__module__ == kind.__module__:
            if name == "EmbeddedThinker" and method in ("__init__", "load_weights", "embed_multimodal"):
                continue  # Their keywords are not fixed by a base class.
            theirs = next(vars(base)[method] for base in bases if method in vars(base))
            declared = [p for p in inspect.signature(theirs).parameters.values() if p.kind != p.VAR_KEYWORD]
            bind(ours, 1, [parameter.name for parameter in declared[1:]])


def test_the_cache_of_states_has_the_name_and_the_axes_that_the_connector_reads():
    from vllm.model_executor.models import extract_hidden_states

    assert f'"{shim("states").LAYER}.' in inspect.getsource(extract_hidden_states.ExtractHiddenStatesModel)
    cache = torch.zeros(3, 1, 4, 2)
    extract_hidden_states.basic_cache(torch.ones(1, 1, 2), cache, torch.tensor([2 * 4 + 3]))
    assert cache[2, 0, 3].sum() == cache.sum() == 2


def test_a_cache_group_has_one_of_the_two_known_forms():
    from vllm.v1 import kv_cache_interface

    group = getattr(kv_cache_interface, "KVCacheGroupSpec", None) or kv_cache_interface.KVCacheGroup
    fields = set(inspect.signature(group).parameters)
    assert fields >= {"kv_cache_specs", "block_size"} or fields >= {"layer_names", "kv_cache_spec"}


def test_the_decoders_take_our_biases_and_call_our_rotary_module():
    from vllm.model_executor.models import llama, qwen3_moe

    assert "config.qkv_bias" in inspect.getsource(llama.LlamaDecoderLayer)
    for attention in (llama.LlamaAttention, qwen3_moe.Qwen3MoeAttention):
        assert "self.rotary_emb(positions, q, k)" in inspect.getsource(attention.forward)


class Pictured(RequestHandler):
    """Two markers with one position, then two rows of media."""

    def __init__(self, width, job):
        super().__init__(job)
        self.penalized_ids = [1, 2, 3, 3, 4]
        positions = np.array([[0, 0, 0], [0, 0, 0], [1, 1, 1], [1, 1, 2], [3, 3, 3]], np.float32)
        rows = np.array([2, 3])
        media = Encoding(rows, np.ones(width, np.float32) * rows[:, None].astype(np.float32), b"")
        self.prompt = Rows(np.array([[1], [2], [-1], [-1], [4]]), encodings=[media], positions=positions)

    def emit(self, codes, is_stop):
        raise AssertionError("nothing runs here")


@pytest.mark.parametrize("family", ["qwen3", "qwen25"])
def test_vllm_finds_the_plugin_and_takes_the_settings_and_a_request(family, tmp_path):
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.model_executor.models import interfaces
    from vllm.v1.engine.input_processor import InputProcessor

    if family == "qwen3":
        tiny_qwen3_omni.write(tmp_path, weights=False)
    else:
        tiny_qwen2_5_omni.describe(tmp_path)
    width = omni_cases.thinker_config(tmp_path).thinker.embedding_width
    options = StageOptions(
        load_format="dummy",
        dtype="bfloat16",
        max_model_len=256,
        tensor_parallel_size=2,
        kv_cache_dtype="fp8",
        quantization="fp8",
    )
    context = StageContext("thinker", options, Device("thinker", "cpu", options))
    thinker = vllm_shim.Thinker(folder=tmp_path, seconds_per_token=1, media_width=width, state_layer=2)
    runner = shim("runner").VllmRunner(context, thinker, lambda job: Pictured(width, job))
    assert runner.load().weights > 0
    config = runner._arguments.create_engine_config()
    assert config.parallel_config.tensor_parallel_size == 2
    assert config.cache_config.cache_dtype == "fp8"
    assert config.model_config.quantization == "fp8"
    assert config.model_config.uses_mrope
    assert config.model_config.architectures == [vllm_shim.ARCHITECTURE]
    read = thinker_config(config.model_config.hf_config)
    assert read.model_type.startswith("qwen3") == (family == "qwen3")
    assert {"rope_theta", "mrope_section"} <= read.text_config.rope_parameters.keys()
    assert config.speculative_config.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids == [2]
    assert KVConnectorFactory.get_connector_class(config.kv_transfer_config) is shim("states").StateConnector
    model, _ = config.model_config.registry.resolve_model_cls([vllm_shim.ARCHITECTURE], config.model_config)
    assert model is shim("model").EmbeddedThinker
    assert interfaces.supports_mrope(model) and interfaces.supports_eagle3(model)

    script = Pictured(width, Job(0, None, SamplingParams(seed=1, logprobs=20, min_tokens=2)))
    sequence = Sequence(script, runner._shape, 256, 0)
    sequence.pull()
    sampling = shim("settings").sampling_parameters(sequence, thinker, {"order": [1]})
    request = InputProcessor(config).process_inputs(
        "0", shim("prompt").engine_input(sequence, width), sampling, supported_tasks=("generate",)
    )
    assert request.sampling_params.extra_args == {"order": [1]}
    assert request.mm_features[0].data["rows"].data[:, 0].tolist() == [2, 3]
    positions, shift = model.get_mrope_input_positions(None, request.prompt_token_ids, request.mm_features)
    assert (positions.T.tolist(), shift) == (script.prompt.positions.tolist(), -1)


def demand(folder, ranks, is_gpu=False):
    """Of a text model with 12 heads and 3 KV heads."""
    sizes = {"hidden_size": 384, "num_attention_heads": 12, "num_key_value_heads": 3, "num_hidden_layers": 2}
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **sizes).save_pretrained(folder)
    options = StageOptions(load_format="dummy", tensor_parallel_size=ranks)
    context = StageContext("thinker", options, Device("thinker", "cpu", options))
    context.device.is_gpu = is_gpu
    thinker = vllm_shim.Thinker(folder=folder, seconds_per_token=1)
    return shim("runner").VllmRunner(context, thinker, None).load()


@pytest.mark.parametrize("ranks", [2, 5, 24])
def test_ranks_that_cannot_share_the_heads_are_refused_before_any_starts(ranks, tmp_path):
    with pytest.raises(ConfigError, match=r"12 attention heads and 3 KV heads .* Use one of 1, 3, 6, 12\."):
        demand(tmp_path, ranks)


def test_the_memory_plan_counts_every_rank_on_a_cpu_and_one_on_a_gpu(tmp_path):
    one, cpu, gpu = demand(tmp_path, 1), demand(tmp_path, 3), demand(tmp_path, 3, is_gpu=True)
    assert (cpu.weights, cpu.block_bytes, cpu.working) == (one.weights, one.block_bytes, 3 * one.working)
    assert (3 * gpu.weights, 3 * gpu.block_bytes, gpu.working) == (one.weights, one.block_bytes, one.working)


def test_a_trainer_packs_its_weights_as_they_are_unpacked(monkeypatch):
    import vllm
    from vllm.distributed.weight_transfer.packed_tensor import packed_nccl_broadcast_producer

    host_nccl.without_streams(monkeypatch)
    draw, sent = random.Random(0), []
    group = SimpleNamespace(device=torch.device("cpu"), broadcast=lambda data, **_: sent.append(data.clone()))
    packing = "cut" if vllm.__version_tuple__[:2] >= FIRST_TO_CUT else "whole"
    for _ in range(50):
        sizes, room = [draw.choice([32, draw.randrange(1, 90)]) for _ in range(6)], draw.randrange(90, 150)
        tensors = [torch.randint(256, (size,), dtype=torch.uint8) for size in sizes]
        sent.clear()
        packed_nccl_broadcast_producer(enumerate(tensors), group, 0, lambda pair: pair[1], room)
        starts, spans = lay_out(sizes, packing, room)
        stream = torch.zeros(spans[-1][1], dtype=torch.uint8)
        for (first, end), data in zip(spans, sent, strict=True):
            assert len(data) == end - first
            stream[first:end] = data
        assert all(
            torch.equal(stream[at : at + len(own)], own) for at, own in zip(starts, tensors, strict=True)
        )

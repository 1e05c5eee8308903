import pytest

from omni_core import ConfigError, Deployment, StageOptions
from omni_entrypoints.config.options import translate


def test_no_keywords_give_the_default_deployment():
    assert translate({})[0] == Deployment()


@pytest.mark.parametrize(
    "overrides",
    [
        {0: {"max_num_seqs": 2}, "code2wav": {"devices": "cpu"}},
        '{"0": {"max_num_seqs": 2}, "code2wav": {"device": "cpu"}}',
    ],
)
def test_overrides_win_over_keywords_and_keep_the_rest(overrides):
    keywords = {"max_num_seqs": 8, "devices": "1", "dtype": "half", "init_timeout": 5, "log_stats": True}
    deployment, front = translate({**keywords, "stage_overrides": overrides})
    assert deployment.options("talker", 0) == StageOptions(max_num_seqs=2, device="gpu:1", dtype="float16")
    assert deployment.options("code2wav", 1) == StageOptions(max_num_seqs=8, device="cpu", dtype="float16")
    assert (deployment.init_timeout, front.log_stats) == (5, True)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_num_seq": 1}, "'max_num_seq'.*'max_num_seqs'"),
        ({"stage_overrides": {"0": {"dtpye": "auto"}}}, "stage_overrides.0.dtpye.*'dtype'"),
        ({"stage_overrides": {"0": {"max_num_seqs": 0}}}, "stage_overrides.0.max_num_seqs.*>= 1"),
        ({"stage_overrides": {"0": {"init_timeout": 5}}}, "outside stage_overrides"),
        ({"stage_overrides": "{"}, "stage_overrides must look like"),
        ({"stage_overrides": {"max_num_seqs": 8}}, "stage_overrides must look like"),
        ({"gpu_memory_utilization": 2}, "gpu_memory_utilization"),
        ({"dtype": "int4"}, "int4.*dtype"),
        ({"devices": "0", "device": "cpu"}, "not both"),
        ({"stages": [{"stage_id": 0}], "deploy_config": "a.yaml"}, "only one of deploy_config and stages"),
        ({"stage_configs_path": "a.yaml"}, "a.yaml does not exist"),
        ({"worker_backend": "threads"}, "'multi_process' or 'ray'"),
        ({"chat_template": "a.jinja"}, "a.jinja.*neither Jinja text nor a file"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size is refused"),
        ({"limit_mm_per_prompt": "image=2"}, "limit_mm_per_prompt must be a JSON object"),
        ({"limit_mm_per_prompt": {"images": 2}}, "images.*limit_mm_per_prompt"),
        ({"speech_only": True}, "Unknown keyword"),
        ({"max_model_len": 2**64}, "max_model_len is refused"),
        ({"max_num_seqs": "8"}, "Expected `int"),
        ({"default_sampling_params": {"top_k": 1}}, 'must look like {"0"'),
        ({"silence_ban_frames": 1}, "a stage's own"),
        ({"stage_overrides": {0: {}, "thinker": {}}}, "the same stage"),
        ({"lora_backend": "x"}, "lora_modules"),
        ({"lora_scale": 2}, "one adapter as lora_path"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(keywords, message):
    with pytest.raises(ConfigError, match=message):
        translate(keywords)


def test_values_that_ask_for_nothing_pass():
    keywords = {"tensor_parallel_size": 1, "quantization": None, "enable_sleep_mode": False, "dtype": None}
    assert translate(keywords)[0] == Deployment()


@pytest.mark.parametrize("overrides", [{}, {0: {"max_num_seqs": 2}}, {"thinker": {"max_num_seqs": 2}}])
def test_vllms_settings_go_to_the_thinker_alone(overrides):
    settings = {"engine": "vllm", "tensor_parallel_size": 2, "quantization": "fp8", "kv_cache_dtype": "fp8"}
    deployment, _ = translate({**settings, "dtype": "half", "stage_overrides": overrides})
    expected = StageOptions(**settings, dtype="float16", max_num_seqs=2 if overrides else None)
    assert deployment.options("thinker", 0) == expected and len(deployment.stages) == 1
    assert deployment.options("talker", 1) == StageOptions(dtype="float16")


def test_flags_give_lists_and_dicts_as_text():
    flags = {"output_modalities": "text", "limit_mm_per_prompt": '{"image": 2}'}
    assert translate(flags)[0] == Deployment(output_modalities=("text",), limit_mm_per_prompt={"image": 2})


def test_an_ignored_key_warns_once(caplog):
    internals = {"worker_cls": "x"}
    translate({"worker_backend": "multi_process", "stage_overrides": {0: internals, 1: internals}})
    assert [message.split()[0] for message in caplog.messages] == ["worker_backend", "worker_cls"]


def test_none_and_a_feature_that_is_off_count_as_left_out(caplog):
    unset = dict.fromkeys(("log_file", "quantization_config", "worker_cls", "never_heard_of"))
    off = {"enable_lora": False, "ulysses_degree": 1, "tokenizer_mode": "auto", "cpu_offload_gb": 0}
    assert translate(unset | off)[0] == Deployment() and not caplog.messages
    assert not translate({"log_stats": True, "disable_log_stats": True})[1].log_stats


def test_one_error_names_every_wrong_keyword_and_suggests_only_what_is_near():
    with pytest.raises(ConfigError) as caught:
        translate({"max_num_seq": 1, "colour": "red", "lora_backend": "x", "dtype": "int4", "seed": 1})
    message = str(caught.value)
    assert "'max_num_seq' (did you mean 'max_num_seqs'?), 'colour'." in message
    assert "lora_backend is refused" in message and "'int4' for dtype" in message

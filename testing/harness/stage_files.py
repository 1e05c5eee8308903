"""Deployment files in both dialects, with every kind of key that vLLM-Omni's own have."""

OLD = """\
async_chunk: false
stage_args:
  - stage_id: 0
    stage_type: llm
    runtime: {devices: "0", max_batch_size: 3}
    engine_args:
      model_stage: thinker
      worker_type: ar
      max_num_seqs: 7
      max_model_len: 896
      gpu_memory_utilization: 0.7
      distributed_executor_backend: "mp"
      trust_remote_code: true
      mm_processor_cache_gb: 0
      tensor_parallel_size: 1
    is_comprehension: true
    final_output: true
    final_output_type: text
    default_sampling_params: {temperature: 0.0, top_k: -1, max_tokens: 5, ignore_eos: True}

  - stage_id: 1
    runtime: {devices: "1", max_batch_size: 2}
    engine_args:
      model_stage: talker
      worker_type: ar
      hf_overrides: {architectures: [Talker]}
      gpu_memory_utilization: 0.5
    engine_input_source: [0]
    custom_process_input_func: vllm_omni.some.thinker2talker
    default_sampling_params: {max_tokens: 12, min_tokens: 12, detokenize: False}

  - stage_id: 2
    runtime: {devices: "0"}
    engine_args: {model_stage: code2wav, gpu_memory_utilization: 0.2, max_num_batched_tokens: 1000000}
    engine_input_source: [1]
    final_output: true
    final_output_type: audio
runtime:
  enabled: true
  defaults: {window_size: -1, max_inflight: 1}
  edges:
    - {from: 0, to: 1, window_size: -1}
    - {from: 1, to: 2}
"""

NEW = """\
# Qwen3-TTS, tuned by Zoë.
pipeline: qwen3_tts
session_mode: turn
async_chunk: true
enable_prefix_caching: false
connectors:
  link:
    name: SharedMemoryConnector
    extra:
      codec_streaming: true
      codec_chunk_frames: 4
      initial_codec_chunk_frames: 2
      codec_left_context_frames: 72
      decode_batch_max_size: 5
      shm_threshold_bytes: 128

stages:
  - stage_id: 0
    devices: "0"
    max_num_seqs: 16
    max_model_len: 512
    gpu_memory_utilization: 0.3
    env: {OMNI_EXAMPLE: 7}
    output_connectors: {to_stage_1: link}
    default_sampling_params: {temperature: 0.5, max_tokens: 10, min_tokens: 10, seed: 1}
    subtalker_sampling_params: {do_sample: false, top_k: 20}
    silence_ban_frames: 0
  - stage_id: 1
    devices: "0"
    max_num_seqs: 16
    input_connectors: {from_stage_0: link}
    tts_args: {max_instructions_length: 40}
platforms:
  npu:
    stages: [{stage_id: 0, a_key_of_its_own: 1}]
  cuda:
    stages: [{stage_id: 1, enforce_eager: true}]
"""


def write(folder, text, name="deploy.yaml"):
    (path := folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return path

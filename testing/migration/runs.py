"""How each example is run, and what it must make. A pattern covers every release that has the file."""

import ast
from fnmatch import fnmatch
from typing import NamedTuple

from checkpoints import BASE, CUSTOM_VOICE, QWEN2_5, QWEN3, VOICE_DESIGN
from releases import DEPLOYMENT_FILES, EXAMPLES, RELEASES


class Run(NamedTuple):
    example: str
    model: str
    arguments: str = ""
    """`{media}` is the folder of sample files."""
    sounds: int = 1
    """Answers saved as audio."""
    replies: int = 1
    """Answers printed or saved as text."""
    in_chunks: bool = False
    """Whether each chunk of audio is a file of its own."""
    quick: bool = False

    def __str__(self):
        return f"{self.example.replace('/examples', '')} {self.arguments}".strip()


def matching(pattern):
    found = [name for name in EXAMPLES if fnmatch(name, pattern)]
    assert found, pattern
    return found


def runs(pattern, *settings, **more):
    return [Run(name, *settings, **more) for name in matching(pattern)]


def every_query_type(pattern, model):
    """A run for each key of the script's own `query_map`."""
    for name in matching(pattern):
        statements = ast.parse((RELEASES / name).read_text()).body
        [table] = (
            s.value
            for s in statements
            if isinstance(s, ast.Assign) and ast.unparse(s.targets[0]) == "query_map"
        )
        for key in table.keys:
            yield Run(name, model, f"--query-type {key.value}", quick=key.value == "use_audio_in_video")


TTS, OMNI3, OMNI2_5 = (f"*/offline_inference/*{name}" for name in ("qwen3_tts", "qwen3_omni", "qwen2_5_omni"))
SPEECH = {"replies": 0}
OFFLINE = [
    *runs(f"{TTS}/end2end.py", CUSTOM_VOICE, **SPEECH),
    *runs(f"{TTS}/end2end.py", CUSTOM_VOICE, "--streaming", quick=True, **SPEECH),
    *runs(
        f"{TTS}/end2end.py",
        CUSTOM_VOICE,
        "--txt-prompts benchmark_prompts.txt --batch-size 4 --log-stats",
        12,
        0,
    ),
    *runs(f"{TTS}/end2end.py", VOICE_DESIGN, "--query-type VoiceDesign --use-batch-sample", 2, 0),
    *runs(f"{TTS}/end2end.py", BASE, "--query-type Base --use-batch-sample --batch-size 2", 2, 0),
    *runs(f"{TTS}/end2end.py", BASE, "--query-type Base --mode-tag xvec_only --streaming", **SPEECH),
    *every_query_type(f"{OMNI3}/end2end.py", QWEN3),
    *runs(f"{OMNI3}/end2end.py", QWEN3, "-q text --modalities text --num-prompts 2 --log-stats", 0, 2),
    *runs(f"0.20*{OMNI3}/end2end.py", QWEN3, "-q use_audio --audio_path {media}/sample.wav --dtype float32"),
    *runs(f"{OMNI3}/run_single_prompt.sh", QWEN3),
    *runs(f"{OMNI3}/run_single_prompt_tp.sh", QWEN3),
    *runs(f"{OMNI3}/run_multiple_prompts.sh", QWEN3, "", 10, 10),
    *every_query_type(f"{OMNI3}/end2end_async_chunk.py", QWEN3),
    *runs(f"{OMNI3}/run_single_prompt_async_chunk.sh", QWEN3, "--stream-audio-to-disk", quick=True),
    *runs(f"{OMNI3}/run_multiple_prompts_async_chunk.sh", QWEN3, "", 10, 10),
    *every_query_type(f"{OMNI2_5}/end2end.py", QWEN2_5),
    *runs(
        f"{OMNI2_5}/end2end.py", QWEN2_5, "-q use_video --video-path {media}/sample.mp4 --modalities text", 0
    ),
    *runs(f"{OMNI2_5}/run_single_prompt.sh", QWEN2_5),
    *runs(f"{OMNI2_5}/run_multiple_prompts.sh", QWEN2_5, "", 10, 10),
]

CHAT, CURL = "openai_chat_completion_client_for_multimodal_generation.py", "run_curl_multimodal_generation.sh"
CLONE = "--task-type Base --ref-audio {media}/sample.wav"
CLIENTS = [
    *every_query_type(f"0.16*/qwen2_5_omni/{CHAT}", QWEN2_5),
    *runs(f"0.16*/qwen2_5_omni/{CHAT}", QWEN2_5, "-q text --stream", in_chunks=True),
    *every_query_type(f"0.16*/qwen3_omni/{CHAT}", QWEN3),
    *runs(f"0.16*/qwen3_omni/{CHAT}", QWEN3, "-q text --stream", in_chunks=True),
    *runs(f"0.16*/qwen3_omni/{CHAT}", QWEN3, "-q use_image -i {media}/sample.jpg --modalities text", 0),
    *every_query_type(f"0.20*/online_serving/{CHAT}", QWEN3),
    *runs(f"0.20*/online_serving/{CHAT}", QWEN3, "-q text --stream", in_chunks=True),
    *runs(
        f"0.20*/online_serving/{CHAT}",
        QWEN3,
        "-q text --num-concurrent-requests 2 --speakers chelsie,Aiden",
        2,
        2,
    ),
    *runs(f"0.20*/online_serving/{CHAT}", QWEN2_5, f"-m {QWEN2_5} -q use_audio -a {{media}}/sample.ogg"),
    *(
        run
        for query in ("text", "mixed_modalities", "use_audio_in_video", "multi_audios")
        for run in runs(f"*/qwen2_5_omni/{CURL}", QWEN2_5, query, 0)
    ),
    *(
        run
        for query in ("text", "use_audio", "use_image", """use_video '["text"]'""")
        for run in runs(f"*/qwen3_omni/{CURL}", QWEN3, query, 0)
    ),
    *runs("*/openai_realtime_client.py", QWEN3, "--input-wav {media}/sample.wav", replies=2, quick=True),
    *runs("*/qwen3_tts/openai_speech_client.py", CUSTOM_VOICE, "--text Hello. --instructions Calm", **SPEECH),
    *runs(
        "*/qwen3_tts/openai_speech_client.py",
        VOICE_DESIGN,
        f"-m {VOICE_DESIGN} -t VoiceDesign --text Hello. --instructions Calm",
        quick=True,
        **SPEECH,
    ),
    *runs(
        "*/qwen3_tts/openai_speech_client.py",
        BASE,
        f"-m {BASE} {CLONE} --ref-text Hi. --text Hello.",
        quick=True,
        **SPEECH,
    ),
    *runs(
        "*/qwen3_tts/openai_speech_client.py",
        BASE,
        f"-m {BASE} {CLONE} --x-vector-only --text Hello.",
        **SPEECH,
    ),
    *runs("*/batch_speech_client.py", CUSTOM_VOICE, "--texts One. Two. --response-format flac", 2, 0),
    *runs("*/batch_speech_client.py", BASE, f"{CLONE} --ref-text Hi. --texts One. Two.", 2, 0),
    *runs("*/streaming_speech_client.py", CUSTOM_VOICE, "--text 'Hello there.' --simulate-stt", **SPEECH),
    *runs(
        "*/streaming_speech_client.py",
        CUSTOM_VOICE,
        "--text Hello. --stream-audio --response-format pcm",
        **SPEECH,
    ),
    *runs(
        "*/streaming_speech_client.py",
        VOICE_DESIGN,
        "--text Hello. --task-type VoiceDesign --instructions Calm",
        **SPEECH,
    ),
    *runs(
        "*/streaming_speech_client.py",
        BASE,
        "--text Hello. --task-type Base --ref-audio {media_url}/sample.wav --ref-text Hi.",
        **SPEECH,
    ),
    *runs(
        "*/speaker_embedding_interpolation.py",
        BASE,
        "pipeline --audio-a {media}/sample.wav --audio-b {media}/sample.ogg --ratios 0 0.5 --text Hello.",
        2,
        0,
        quick=True,
    ),
]

PROMPT_EXTRACTORS = matching("*/extract_prompts.py")
SERVER_LAUNCHERS = matching("*/qwen3_tts/run_server.sh")
OMNI_DEMOS = runs("*/qwen3_omni/run_gradio_demo.sh", QWEN3) + runs(
    "*/qwen2_5_omni/run_gradio_demo.sh", QWEN2_5
)
[SPEECH_DEMO] = matching("*/qwen3_tts/run_gradio_demo.sh")
STARTED_BY_DEMOS = matching("*/qwen*/gradio_demo.py") + matching("*/tts_common.py")

[VIDEO_CLIENT] = matching("*/streaming_video_client.py")
DIFFUSION = matching("*_to_image/*")
CUSTOM_PIPELINES = matching("*/custom_pipeline/*")
CACHE_LAUNCHERS = matching("*/run_qwen_image_edit_2511.sh")
REFUSED_FILES = {
    "*_multiconnector.yaml": "Omni has no Mooncake transport",
    "*_mori_intranode.yaml": "Omni has no Mori transport",
    "*_duplex.yaml": "Duplex sessions are not supported",
    "*_forced_aligner.yaml": "Name the model as forced_aligner",
}
SPLIT_FILES = [
    name
    for name in DEPLOYMENT_FILES
    for pattern in ("*_thinking.yaml", "*/[nx]pu/*/qwen3_omni_moe.yaml")
    if fnmatch(name, pattern)
]
"""They split the thinker over several ranks of vLLM, so `nox -s tensor_parallel` runs them."""


def refusal(file):
    """What the error for a deployment file must say, or None if it must run."""
    return next((message for pattern, message in REFUSED_FILES.items() if fnmatch(file, pattern)), None)

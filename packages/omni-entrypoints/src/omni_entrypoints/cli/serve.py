"""`omni serve`."""

import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from omni_core import ConfigError
from omni_entrypoints.cli.flags import with_engine_flags
from omni_entrypoints.cli.logs import log_for_server
from omni_entrypoints.config.options import DEFAULT_MODEL


@with_engine_flags
def serve(
    model: Annotated[str | None, Argument(help=f"A hub name or a folder. Default: {DEFAULT_MODEL}.")] = None,
    *,
    host: Annotated[str, Option(help="0.0.0.0 opens the server to other machines.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free port.")] = 8000,
    api_key: Annotated[
        list[str] | None, Option(metavar="KEY", help="A key that clients must send. Repeatable.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None, Option(help="The model's name for clients. Repeatable.")
    ] = None,
    allowed_local_media_path: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="The folder that file:// URLs may name.")
    ] = None,
    allowed_media_domains: Annotated[
        list[str] | None,
        Option(help="The only hosts that media URLs may name, private or not. Repeat it, or use commas."),
    ] = None,
    allow_private_media: Annotated[
        bool, Option("--allow-private-media", help="Let media URLs reach private and loopback addresses.")
    ] = False,
    allowed_origins: Annotated[
        list[str] | None,
        Option(help="Origins whose web pages may use the server, or *. Repeat it, or give a JSON list."),
    ] = None,
    ssl_certfile: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="A PEM certificate: serve HTTPS.")
    ] = None,
    ssl_keyfile: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="Its key, if that is a file of its own.")
    ] = None,
    api_server_count: Annotated[
        int | None,
        Option(min=1, max=64, help="Processes that speak HTTP and encode audio. Default: from the cores."),
    ] = None,
    drain_timeout: Annotated[
        float, Option(min=0, help="Seconds that SIGTERM leaves requests in flight to finish.")
    ] = 25,
    max_upload_mib: Annotated[int, Option(min=1, help="The size limit of a recording to transcribe.")] = 4096,
    speech_stream_default: Annotated[
        Literal["sse", "audio"] | None,
        Option(help="What `stream: true` means without a stream_format.", show_default="sse"),
    ] = None,
    socket_idle_timeout: Annotated[
        float, Option(min=0.1, max=86400, help="Seconds after which an idle WebSocket is closed.")
    ] = 30,
    turn_model: Annotated[
        Path | None,
        Option(
            exists=True,
            dir_okay=False,
            help="Smart Turn v3's ONNX file, for semantic_vad.",
            show_default="from the hub",
        ),
    ] = None,
    voices_format: Annotated[
        Literal["names", "objects"], Option(help="What /v1/audio/voices lists: objects for Open WebUI.")
    ] = "names",
    weight_transfer_config: Annotated[
        str | None,
        Option(help='Take a trainer\'s weights over NCCL: \'{"backend": "nccl", "vllm_version": "0.35"}\'.'),
    ] = None,
    log_file: Annotated[Path | None, Option(dir_okay=False, help="Write the log here too.")] = None,
    tool_call_parser: Annotated[
        str | None, Option(help="hermes. Tools work without it; with it, a model that has none cannot start.")
    ] = None,
    reasoning_parser: Annotated[
        Literal["qwen3", "deepseek_r1"] | None, Option(help="Reasoning in <think> tags is parsed without it.")
    ] = None,
    enable_auto_tool_choice: Annotated[bool, Option("--enable-auto-tool-choice", hidden=True)] = False,
    uvicorn_log_level: Annotated[
        Literal["trace", "debug", "info", "warning", "error", "critical"],
        Option(help="warning drops the access log."),
    ] = "info",
    model_flag: Annotated[str | None, Option("--model", hidden=True)] = None,
    omni: Annotated[bool, Option("--omni", hidden=True)] = False,
    enable_scale_out: Annotated[bool, Option("--enable-scale-out", hidden=True)] = False,
    disable_log_stats: Annotated[bool, Option("--disable-log-stats", hidden=True)] = False,
    disable_uvicorn_access_log: Annotated[bool, Option("--disable-uvicorn-access-log", hidden=True)] = False,
    keywords: dict[str, Any],
) -> None:
    """Serve a model over HTTP, in the style of OpenAI's API."""
    from omni_entrypoints.inputs.media.sources import Access
    from omni_entrypoints.server import run
    from omni_entrypoints.server.http.auth import read_origins
    from omni_entrypoints.server.settings import Settings, WeightTransfer
    from omni_models.processing.smart_turn import SmartTurn

    if model and model_flag and model != model_flag:
        raise ConfigError("Name the model once: as MODEL or with --model.")
    model = model or model_flag or DEFAULT_MODEL
    domains = tuple(
        name.strip().lower() for entry in allowed_media_domains or () for name in entry.split(",")
    )
    if not api_key and (key := os.environ.get("VLLM_API_KEY")):  # A server that vLLM kept closed stays so.
        api_key = [key]
    # An unset shell variable must not leave the server open.
    if "" in (*(api_key or ()), *domains):
        raise ConfigError("--api-key and --allowed-media-domains must not be empty.")
    if not math.isfinite(drain_timeout):
        raise ConfigError("--drain-timeout must be a finite number of seconds.")
    if tool_call_parser not in (None, "hermes"):
        raise ConfigError(f"Unknown --tool-call-parser {tool_call_parser!r:.80}. The only one is hermes.")
    if turn_model:
        SmartTurn(turn_model)  # A wrong file fails the start. Each frontend loads its own.
    if disable_log_stats:
        keywords["log_stats"] = False
    if disable_uvicorn_access_log and uvicorn_log_level in ("trace", "debug", "info"):
        uvicorn_log_level = "warning"
    folder = allowed_local_media_path and allowed_local_media_path.resolve()
    settings = Settings(
        model=model,
        names=tuple(served_model_name or [model]),
        api_keys=tuple(api_key or ()),
        access=Access(folder, domains, allow_private_media),
        api_server_count=api_server_count,
        dev_mode=os.environ.get("VLLM_SERVER_DEV_MODE") == "1",
        weight_transfer=WeightTransfer.parse(weight_transfer_config) if weight_transfer_config else None,
        lora_updates=os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").lower() in ("1", "true"),
        drain_timeout=drain_timeout,
        max_upload_mib=max_upload_mib,
        stream_default=speech_stream_default,
        socket_idle_timeout=socket_idle_timeout,
        turn_model=turn_model,
        voices_format=voices_format,
        allowed_origins=read_origins(allowed_origins or ()),
        tls=run.read_certificate(ssl_certfile, ssl_keyfile),
        needs_tools=enable_auto_tool_choice or tool_call_parser is not None,
    )
    log_for_server(log_file)
    run.serve(settings, keywords, host, port, uvicorn_log_level)

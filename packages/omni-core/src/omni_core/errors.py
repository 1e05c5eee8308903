"""The errors a caller can get. Each knows the HTTP status and OpenAI error type it maps to."""

__all__ = [
    "ConfigError",
    "EngineDeadError",
    "InvalidRequestError",
    "ListenerStalledError",
    "OmniError",
    "OverloadedError",
    "RequestTimeoutError",
    "StageError",
    "StartupError",
    "UnavailableError",
    "UpstreamError",
    "WorkerDiedError",
]


class OmniError(Exception):
    """Base of all of Omni's errors. `param` names the field at fault, where there is one."""

    status_code = 500
    error_type = "server_error"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(_encodable(message))
        self.param = param and _encodable(param)


class InvalidRequestError(OmniError, ValueError):
    """The request cannot be served as it stands."""

    status_code = 400
    error_type = "invalid_request_error"


class ConfigError(OmniError, ValueError):
    """The model or an option cannot be used."""


class FetchError(ConfigError):
    """A model's files could not be fetched. `model` is the name or path that was tried."""

    def __init__(self, message: str, model: str = "") -> None:
        super().__init__(message)
        self.model = model


class TooLittleMemoryError(ConfigError):
    """The stages on a device need more memory than they may use."""


class NotNativeError(ConfigError):
    """The native engine cannot run stage 0, named `stage`. With `engine="auto"`, vLLM is tried next."""

    def __init__(self, message: str, stage: str = "0") -> None:
        super().__init__(message)
        self.stage = stage


class StartupError(OmniError, RuntimeError):
    """A stage failed, died or ran out of time before the engine was ready."""


class StageError(OmniError, RuntimeError):
    """A stage failed on this request alone."""


class UpstreamError(StageError):
    """Another server, which a stage asks for its answers, failed on this request."""

    status_code = 502


class EngineDeadError(OmniError, RuntimeError):
    """The engine was closed, or has a stage that could not be restarted."""

    status_code = 503
    error_type = "service_unavailable"


class WorkerDiedError(EngineDeadError):
    """A worker died with this request on it. The engine restarts the worker and serves on."""


class UnavailableError(OmniError, RuntimeError):
    """The engine is asleep, or its weights are incomplete."""

    status_code = 503
    error_type = "service_unavailable"


class OverloadedError(OmniError, RuntimeError):
    """A request found no room within `max_queue_wait` and never started, or met another server's limit."""

    status_code = 429
    error_type = "rate_limit_error"


class RequestTimeoutError(OmniError, TimeoutError):
    """The request ran for longer than `request_timeout`, or waited too long for another server."""

    status_code = 504
    error_type = "timeout_error"


class ListenerStalledError(OmniError, TimeoutError):
    """The caller left output unread for longer than `stall_timeout`."""

    status_code = 408
    error_type = "timeout_error"


def _encodable(text: str) -> str:
    """Escape a caller's lone surrogates, which could be neither printed nor sent."""
    return text.encode(errors="backslashreplace").decode()


def shown(value: object) -> str:
    """A caller's value, short enough to stand inside an error."""
    try:
        return f"{value!r:.80}"
    except ValueError:  # Python writes no integer of over 4,300 digits.
        return "a huge number"


def first_line(error: BaseException) -> str:
    """A library's error, short enough to stand inside one of ours."""
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line:.200}"

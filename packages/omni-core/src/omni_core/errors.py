"""The errors a caller can get. Each knows the HTTP status and OpenAI error type it maps to."""

__all__ = [
    "ConfigError",
    "EngineDeadError",
    "InvalidRequestError",
    "ListenerStalledError",
    "OmniError",
    "RequestTimeoutError",
    "StageError",
    "StartupError",
    "UnavailableError",
    "WorkerDiedError",
]


class OmniError(Exception):
    """Base of all of Omni's errors. `param` names the field at fault, where there is one."""

    status_code = 500
    error_type = "server_error"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class InvalidRequestError(OmniError, ValueError):
    """The request cannot be served as it stands."""

    status_code = 400
    error_type = "invalid_request_error"


class ConfigError(OmniError, ValueError):
    """The model or an option cannot be used."""


class StartupError(OmniError, RuntimeError):
    """A stage failed, died or ran out of time before the engine was ready."""


class StageError(OmniError, RuntimeError):
    """A stage failed on this request alone."""


class EngineDeadError(OmniError, RuntimeError):
    """The engine was closed, or has a stage that could not be restarted."""

    status_code = 503
    error_type = "service_unavailable"


class WorkerDiedError(EngineDeadError):
    """A worker died with this request on it. The engine restarts the worker and serves on."""


class UnavailableError(OmniError, RuntimeError):
    """The engine is asleep, or its weights are not whole."""

    status_code = 503
    error_type = "service_unavailable"


class RequestTimeoutError(OmniError, TimeoutError):
    """The request ran for longer than `request_timeout`."""

    status_code = 504
    error_type = "timeout_error"


class ListenerStalledError(OmniError, TimeoutError):
    """The caller left output unread for longer than `stall_timeout`."""

    status_code = 408
    error_type = "timeout_error"

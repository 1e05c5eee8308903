"""The errors a connector raises."""


class ConnectorError(Exception):
    """Base of all connector errors."""


class ConnectorConfigError(ConnectorError, ValueError):
    """The connector's name or one of its options cannot be used."""


class ConnectorClosedError(ConnectorError):
    """The connector was used after `close`."""


class PayloadError(ConnectorError, ValueError):
    """The data cannot be sent, or what arrived is truncated or was not written by a connector."""


class BufferFullError(ConnectorError):
    """There is no room for this payload. Those put earlier are unharmed."""


class PeerError(ConnectorError):
    """The other end has closed, has died or cannot be reached."""

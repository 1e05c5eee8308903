"""The connector that needs only a socket."""

from omni_connectors.channel.connector import NetworkConnector


class ZmqConnector(NetworkConnector):
    """The side channel carries the content too."""

    name = "zmq"
    reaches_cuda = False

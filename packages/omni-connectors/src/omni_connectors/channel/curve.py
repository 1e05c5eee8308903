"""A shared secret on ZMQ sockets, which also encrypts their traffic.

Both ends derive one CURVE key pair from the secret. A client cannot begin the handshake without the
server's public key, which here is as private as the secret, and nothing else can pose as the server.
"""

import functools
import hashlib
from typing import Any

import zmq
from zmq.utils import z85


def require_secret(socket: zmq.Socket[Any], secret: str) -> None:
    """Accept only clients that know the secret. Call it before `bind`."""
    socket.curve_secretkey, socket.curve_server = _key(secret), True


def present_secret(socket: zmq.Socket[Any], secret: str) -> None:
    """Authenticate with the secret. Call it before `connect`."""
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_serverkey = zmq.curve_public(_key(secret))


@functools.lru_cache(16)
def _key(secret: str) -> bytes:
    return z85.encode(hashlib.scrypt(secret.encode(), salt=b"omni-connectors", n=2**14, r=8, p=1, dklen=32))

"""Holds the port while the model loads, so that a clash shows at once."""

import socket

from srt.errors import LaunchError


def claim_port(host: str, port: int) -> socket.socket:
    """A bound socket that refuses connections until `open_port`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio sets TCP_NODELAY only if the protocol is named. Without it, a write can wait 40 ms.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        try:
            # Without reuse, no later server can bind over us while we are not yet listening.
            listener.bind((host, port))
        except OSError:  # perhaps only an earlier server's closing connections are in the way
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))
    except (OSError, TypeError) as error:  # TypeError: a host name that cannot be encoded
        listener.close()
        raise LaunchError(
            f"Cannot listen on {host} port {port}: {error}. Choose another --port or --host."
        ) from error
    return listener


def open_port(listener: socket.socket) -> str:
    """Start to accept connections, and return the URL."""
    host, port = listener.getsockname()[:2]
    # Connections inherit this, so that the next server can bind while they close.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        raise LaunchError(f"Cannot listen on {host} port {port}: {error}.") from error
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

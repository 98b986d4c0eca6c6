"""Clients that an HTTP library will not be: slow to send, slow to read or quick to hang up."""

import json
import socket
from contextlib import contextmanager
from http.client import HTTPConnection


@contextmanager
def connected(server):
    connection = HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.connect()
    # Otherwise the kernel would read megabytes on the client's behalf.
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    try:
        yield connection
    finally:
        connection.close()


@contextmanager
def unread(server, path, body):
    """A request whose answer nobody reads, and which is hung up on when the block ends."""
    with connected(server) as connection:
        connection.request("POST", path, json.dumps(body))
        yield connection

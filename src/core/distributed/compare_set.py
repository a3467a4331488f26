"""Sends the store's `compare_set` request over a socket, for versions of torch whose own method is not safe.

In torch 2.3, `Store.compare_set` builds its result without holding the GIL. That corrupts the heap when another thread
is running, and on Python 3.12 it crashes (pytorch#125990). torch 2.4 is untested, so it is treated alike.
"""

import socket
import struct
import weakref

_VALIDATE = struct.pack("=BI", 0, 0x3C85F7CE)
_COMPARE_SET = b"\x02"
_SIZE = struct.Struct("=Q")


class CompareSet:
    """A connection that can make only that request."""

    def __init__(self, host: str, port: int, prefix: str, timeout_s: float) -> None:
        self._prefix = prefix
        self._socket = socket.create_connection((host, port), timeout_s)
        weakref.finalize(self, self._socket.close).atexit = False
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._socket.sendall(_VALIDATE)

    def __call__(self, key: str, old: str, new: str, /) -> bytes:
        fields = (text.encode() for text in (f"/{self._prefix}/{key}", old, new))
        self._socket.sendall(_COMPARE_SET + b"".join(_SIZE.pack(len(field)) + field for field in fields))
        return self._receive(*_SIZE.unpack(self._receive(_SIZE.size)))

    def _receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (part := self._socket.recv(min(size - len(data), 1 << 16))):
                raise ConnectionResetError("the store closed the connection")
            data += part
        return data

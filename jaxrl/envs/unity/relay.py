"""Passing the connections of one socket on to another address."""

import socket
from contextlib import suppress
from threading import Event, Thread

_POLL_SECONDS = 0.1  # closing a socket does not wake a thread that waits on it
_CHUNK = 1 << 20


class Relay:
    def __init__(self, front: socket.socket, target: tuple[str, int]) -> None:
        self._front, self._target, self._closed = front, target, Event()
        front.settimeout(_POLL_SECONDS)
        self._thread = Thread(target=self._accept, name="jaxrl-relay", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._front.close()

    def _accept(self) -> None:
        while not self._closed.is_set():
            with suppress(OSError):
                Thread(target=self._serve, args=self._front.accept()[:1], daemon=True).start()

    def _serve(self, caller: socket.socket) -> None:
        with suppress(OSError), caller, socket.create_connection(self._target) as server:
            back = Thread(target=_copy, args=(server, caller), daemon=True)
            back.start()
            _copy(caller, server)
            back.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(_CHUNK):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)

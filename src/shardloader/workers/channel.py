"""A private ZeroMQ line between the training process and one worker.

Messages are pickled, so nobody else may get in. The line is a Unix socket in a 0700 folder that
exists only until the workers have connected, or else loopback TCP under a secret CURVE key.
"""

from __future__ import annotations

import os
import pickle
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import zmq

POLL_SECONDS = 0.05
_MAX_FOLDER_BYTES = 60  # A socket's whole path must fit in about 100.
_NOBLOCK = int(zmq.NOBLOCK)


class Address(NamedTuple):
    endpoint: str
    folder: str | None = None
    server_key: bytes | None = None


@contextmanager
def meeting_place() -> Iterator[str | None]:
    """A folder for Unix sockets, or None where ZeroMQ has none. Connections outlive it."""
    if not zmq.has("ipc"):
        yield None
        return
    parent = tempfile.gettempdir()
    short = len(os.fsencode(parent)) <= _MAX_FOLDER_BYTES
    folder = tempfile.mkdtemp(prefix="shardloader-", dir=parent if short else "/tmp")
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class Switchboard:
    """One process's ZeroMQ context. Never use one across a fork."""

    def __init__(self) -> None:
        self._context = zmq.Context()

    def listen(self, folder: str | None, name: str) -> tuple[Channel, Address]:
        socket = self._socket()
        socket.rcvtimeo = int(POLL_SECONDS * 1000)
        if folder:
            address = Address(f"ipc://{folder}/{name}", folder)
            socket.bind(address.endpoint)
        else:
            key, socket.curve_secretkey = zmq.curve_keypair()
            socket.curve_server = True
            socket.bind("tcp://127.0.0.1:*")
            address = Address(socket.getsockopt_string(zmq.LAST_ENDPOINT), server_key=key)
        return Channel(socket), address

    def connect(self, address: Address) -> Channel:
        socket = self._socket()
        socket.reconnect_ivl = -1  # Whoever takes the address later is a stranger.
        if address.server_key:
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.curve_serverkey = address.server_key
        socket.connect(address.endpoint)
        return Channel(socket)

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _socket(self) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = self._context.socket(zmq.DEALER)
        socket.linger = 0
        socket.sndhwm = socket.rcvhwm = 0  # The prefetch depth bounds the queues.
        return socket


class Channel:
    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self._socket = socket

    def send(self, message: object) -> None:
        """Never blocks. A message to a dead peer is dropped; the pool notices and resends."""
        with suppress(zmq.Again):
            self._socket.send(pickle.dumps(message, pickle.HIGHEST_PROTOCOL), _NOBLOCK)

    def receive(self) -> Any:
        """On the listening side, raises TimeoutError after POLL_SECONDS of silence."""
        try:
            data = self._socket.recv()
        except zmq.Again:
            raise TimeoutError from None
        return pickle.loads(data)

    def has_message(self) -> bool:
        return bool(self._socket.poll(0))

    def close(self) -> None:
        self._socket.close()

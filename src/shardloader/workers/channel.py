"""A private ZeroMQ line between the training process and one worker.

Messages are pickled, so nobody else may get in. The line is a Unix socket in a 0700 folder that
exists only until the workers have connected, or else loopback TCP under a secret CURVE key.
"""

from __future__ import annotations

import logging
import os
import pickle
import shutil
import socket as sockets
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import zmq

POLL_SECONDS = 0.05
CONNECT_SECONDS = 60.0
_TRIAL_THREADS = 4  # ZeroMQ starts two, and a joined thread may count for a moment longer.
_NOBLOCK = int(zmq.NOBLOCK)
_log = logging.getLogger("shardloader")


class Address(NamedTuple):
    endpoint: str
    folder: str | None = None
    server_key: bytes | None = None


@contextmanager
def socket_folder() -> Iterator[str | None]:
    """A folder for Unix sockets, or None if there can be none. Connections outlive it."""
    folder = _make_socket_folder() if zmq.has("ipc") else None
    try:
        yield folder
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


def _make_socket_folder() -> str | None:
    for parent in (None, "/tmp"):  # None is the user's temporary folder.
        try:
            folder = tempfile.mkdtemp(prefix="shardloader-", dir=parent)
        except OSError:
            continue
        if _can_hold_sockets(folder):
            return folder
        shutil.rmtree(folder, ignore_errors=True)
    _log.info("No temporary folder can hold a socket, so workers connect over loopback TCP.")
    return None


def _can_hold_sockets(folder: str) -> bool:
    """A socket's path must fit in about 100 bytes, and some file systems have no sockets."""
    if sys.platform == "win32":
        return False
    try:
        with sockets.socket(sockets.AF_UNIX) as trial:
            trial.bind(os.path.join(folder, "a-trial"))
    except OSError:
        return False
    return True


class ChannelFactory:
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
            try:
                socket.bind("tcp://127.0.0.1:*")
            except zmq.ZMQError as error:
                raise OSError(f"neither TMPDIR nor 127.0.0.1 takes a socket: {error}") from None
            address = Address(socket.getsockopt_string(zmq.LAST_ENDPOINT), server_key=key)
        return Channel(socket), address

    def connect(self, address: Address) -> Channel:
        socket = self._socket()
        socket.reconnect_ivl = -1  # Whoever takes the address later is a stranger.
        socket.immediate = True  # So that `greet` waits for the connection, and notices failure.
        socket.sndtimeo = int(CONNECT_SECONDS * 1000)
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
        socket.handshake_ivl = 0  # A job may be suspended in mid-handshake for any time.
        socket.sndhwm = socket.rcvhwm = 0  # The prefetch depth bounds the queues.
        return socket


def check_that_threads_start() -> None:
    """ZeroMQ aborts the whole process if it cannot start its threads. This raises instead.

    Workers skip this check. If one is aborted, the pool's error lists the limits in force.
    """
    done = threading.Event()
    started = []
    try:
        for _ in range(_TRIAL_THREADS):
            thread = threading.Thread(target=done.wait, daemon=True)
            thread.start()
            started.append(thread)
    except RuntimeError as error:
        raise OSError(str(error)) from None
    finally:
        done.set()
        for thread in started:
            thread.join()


class Channel:
    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self.socket = socket

    def greet(self, message: object) -> None:
        """Send the first message of the connecting side, once the connection stands."""
        try:
            self.socket.send(pickle.dumps(message))
        except zmq.Again:
            raise ConnectionError(
                f"Could not reach the training process in {CONNECT_SECONDS:g} seconds."
            ) from None

    def send(self, message: object) -> None:
        """Never blocks. A message to a dead peer is dropped; the pool notices and resends."""
        with suppress(zmq.Again):
            self.socket.send(pickle.dumps(message, pickle.HIGHEST_PROTOCOL), _NOBLOCK)

    def receive(self) -> Any:
        """On the listening side, raises TimeoutError after POLL_SECONDS of silence."""
        try:
            data = self.socket.recv()
        except zmq.Again:
            raise TimeoutError from None
        return pickle.loads(data)

    def has_message(self) -> bool:
        return bool(self.socket.poll(0))

    def close(self) -> None:
        self.socket.close()


def wait_for_message(channels: Sequence[Channel]) -> list[Channel]:
    """Those that have a message, as soon as one has; none after POLL_SECONDS."""
    ready, _, _ = zmq.select([channel.socket for channel in channels], [], [], POLL_SECONDS)
    return [channel for channel in channels if channel.socket in ready]

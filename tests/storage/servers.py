"""moto's S3 server on loopback, behind a proxy that adds latency and faults and keeps count."""

import http.client
import logging
import os
import socket
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

KEY, SECRET, TOKEN = "dummy-key-id", "dummy-secret-key", "dummy-session-token"
BUCKET = "bucket"
# Keeps every client away from the user's own configuration, and from instance metadata.
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


def options_for(port):
    return {
        "endpoint_url": f"http://127.0.0.1:{port}",
        "key": KEY,
        "secret": SECRET,
        "token": TOKEN,
        "client_kwargs": {"region_name": "us-east-1"},
    }


@contextmanager
def moto_server():
    """Yields the port of a server that has one empty bucket."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        port = server.get_host_and_port()[1]
        put(port, "", b"")
        yield port
    finally:
        server.stop()


def put(port, key, data):
    status, _, body = request(port, "PUT", f"/{BUCKET}/{key}".rstrip("/"), data)
    assert status == 200, body


def put_folder(port, folder, prefix):
    for path in Path(folder).iterdir():
        put(port, f"{prefix}/{path.name}", path.read_bytes())
    return f"s3://{BUCKET}/{prefix}"


def request(port, method, path, body=None, headers=None):
    scope = f"Credential={KEY}/20260101/us-east-1/s3/aws4_request"
    plain = {"Authorization": f"AWS4-HMAC-SHA256 {scope}", "Content-Type": "binary/octet-stream"}
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        connection.request(method, path, body, headers or plain)
        response = connection.getresponse()
        return response.status, response.getheaders(), response.read()
    finally:
        connection.close()


class Seen(NamedTuple):
    method: str
    path: str
    range: str | None
    nbytes: int


class Proxy(ThreadingHTTPServer):
    """The next requests whose path has `faulty` in it meet `faults`, and then `lasting_fault`.

    A fault is an HTTP status, "drop", "stall", "cut" (half a body) or "flip" (a wrong byte).
    """

    request_queue_size = 256

    def __init__(self, upstream_port, latency=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.upstream_port, self.latency = self.server_address[1], upstream_port, latency
        self.options = options_for(self.port)
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        self.seen, self.faults, self.lasting_fault, self.faulty = [], deque(), None, ""

    def fetched(self, suffix=".arrow"):
        """The GET requests for files with this suffix."""
        return [one for one in self.seen if one.method == "GET" and one.path.endswith(suffix)]

    def answer(self, method, path, body, headers):
        return request(self.upstream_port, method, path, body, headers)

    def handle_error(self, request, client_address):
        """Clients that are killed hang up."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        proxy, fault = self.server, None
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(proxy.latency)
        if proxy.faulty in self.path:
            fault = proxy.lasting_fault
            with suppress(IndexError):
                fault = proxy.faults.popleft()
        if fault in ("drop", "stall"):
            if fault == "stall":
                self.rfile.read(1)  # Until the client gives up.
            return self._hang_up()
        if isinstance(fault, int):
            code = {403: "AccessDenied", 503: "SlowDown"}.get(fault, "InternalError")
            # Servers do quote the request in their errors.
            quoted = f"{self.headers['X-Amz-Security-Token']} {self.headers['Authorization']}"
            error = f"<Error><Code>{code}</Code><Message>{quoted}</Message></Error>".encode()
            return self._send(fault, [("Content-Length", len(error))], error)
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        status, headers, data = proxy.answer(self.command, self.path, body, headers)
        proxy.seen.append(Seen(self.command, self.path, self.headers["Range"], len(data)))
        if fault == "flip":
            data = data[:-1] + bytes([data[-1] ^ 1])
        self._send(status, headers, data[: len(data) // 2] if fault == "cut" else data)
        if fault == "cut":
            self._hang_up()

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _send(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() != "connection":
                self.send_header(name, value)
        if status != 204 and "content-length" not in [name.lower() for name, _ in headers]:
            self.send_header("Content-Length", len(data))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def _hang_up(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def log_message(self, *_):
        pass

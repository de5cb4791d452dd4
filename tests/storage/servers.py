"""S3 servers on loopback, and a proxy before them that adds latency and faults and keeps count."""

import http.client
import json
import logging
import os
import shutil
import socket
import subprocess
import threading
import time
from collections import deque
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

KEY, SECRET, TOKEN = "dummy-key-id", "dummy-secret-key", "dummy-session-token"
BUCKET = "bucket"
REASON = "The token of this request is not welcome"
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


@contextmanager
def seaweed_server(folder):
    """Yields the port of a real S3 server, which checks signatures. It has one empty bucket."""
    import boto3

    users = [{"name": "me", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}]
    (folder / "s3.json").write_text(
        json.dumps({"identities": [{**users[0], "actions": ["Admin"]}]})
    )
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
        ports = {name: one.getsockname()[1] for name, one in zip(names, sockets, strict=True)}
    command = [
        *(shutil.which("weed"), "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
        *("-master.volumeSizeLimitMB=1000", "-volume.max=32", "-master.raftHashicorp"),
        *(f"-filer.localSocket={folder}/f", f"-s3.localSocket={folder}/s"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        while server.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
                break
            time.sleep(0.1)
        assert server.poll() is None, (folder / "log").read_text()
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        endpoint = options_for(ports["s3.port"])["endpoint_url"]
        boto3.client("s3", "us-east-1", endpoint_url=endpoint, **keys).create_bucket(Bucket=BUCKET)
        yield ports["s3.port"]
    finally:
        server.kill()
        server.wait()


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
    sent: int


class Proxy(ThreadingHTTPServer):
    """The next requests whose path has `faulty` in it meet `faults`, and then `lasting_fault`.

    A fault is an HTTP status, "drop", "stall", "cut" (half a body), "flip" (a wrong byte), "slow"
    (a body in ten parts, 0.1 s apart) or "deaf" (the request's body is never read).
    """

    request_queue_size = 256

    def __init__(self, upstream_port, latency=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.upstream_port, self.latency = self.server_address[1], upstream_port, latency
        self.options = options_for(self.port)
        self.was_reset = threading.Event()
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        self.seen, self.faults, self.lasting_fault, self.faulty = [], deque(), None, ""
        self.requests = []  # The paths of all, and not only of those that were answered.
        self.was_reset.set()
        self.was_reset = threading.Event()

    def fetched(self, suffix=".arrow"):
        """The GET requests for files with this suffix."""
        return [one for one in self.seen if one.method == "GET" and one.path.endswith(suffix)]

    def answer(self, method, path, body, headers):
        return request(self.upstream_port, method, path, body, headers)

    def error(self, status, words):
        """The headers and body of a refusal."""
        code = {401: "Unauthorized", 403: "AccessDenied", 503: "SlowDown"}.get(status, "Other")
        return [], f"<Error><Code>{code}</Code><Message>{words}</Message></Error>".encode()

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
        time.sleep(proxy.latency)
        if proxy.faulty in self.path:
            fault = proxy.lasting_fault
            with suppress(IndexError):
                fault = proxy.faults.popleft()
        if fault == "deaf":
            proxy.was_reset.wait()
            return self._hang_up()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append(self.path)
        if fault in ("drop", "stall"):
            if fault == "stall":
                self.rfile.read(1)  # Until the client gives up.
            return self._hang_up()
        if isinstance(fault, int):
            # Servers do quote the request in their errors.
            quoted = f"{self.headers['X-Amz-Security-Token']} {self.headers['Authorization']}"
            return self._send(fault, *proxy.error(fault, f"{REASON} {quoted}"), phrase=REASON)
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        path = urlsplit(self.path)._replace(scheme="", netloc="").geturl()  # As http_proxy gets it.
        status, headers, data = proxy.answer(self.command, path, body, headers)
        proxy.seen.append(Seen(self.command, path, self.headers["Range"], len(data), len(body)))
        if fault == "slow":
            return self._send(status, headers, data, parts=10)
        if fault == "flip":
            data = data[:-1] + bytes([data[-1] ^ 1])
        self._send(status, headers, data[: len(data) // 2] if fault == "cut" else data)
        if fault == "cut":
            self._hang_up()

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _send(self, status, headers, data, phrase=None, parts=1):
        self.send_response_only(status, phrase)
        for name, value in headers:
            if name.lower() != "connection":
                self.send_header(name, value)
        if status != 204 and "content-length" not in [name.lower() for name, _ in headers]:
            self.send_header("Content-Length", len(data))
        self.end_headers()
        if self.command != "HEAD":
            for part in range(parts):
                time.sleep(0.1 * bool(part))
                self.wfile.write(data[len(data) * part // parts : len(data) * (part + 1) // parts])

    def _hang_up(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def log_message(self, *_):
        pass

"""Just enough of a web server, GCS, Azure and the Hugging Face Hub, on loopback, without keys."""

import json
import re
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from tests.storage.servers import BUCKET, Proxy


class WebServer(Proxy):
    """Serves `objects`, which are named FOLDER/FILE."""

    def __init__(self):
        super().__init__(None)
        self.objects, self.options = {}, self.options_at(self.port)

    def url(self, prefix, port=None):
        return f"http://127.0.0.1:{port or self.port}/{prefix}"

    def options_at(self, port):
        return {}

    def put_folder(self, folder, prefix):
        self.objects |= {
            f"{prefix}/{file.name}": file.read_bytes() for file in Path(folder).iterdir()
        }

    def answer(self, method, path, body, headers):
        return self.serve("/".join(unquote(urlsplit(path).path).split("/")[-2:]), headers)

    def serve(self, name, headers):
        if name not in self.objects:
            return 404, *self.error(404, "There is none.")
        data, asked = self.objects[name], {key.lower(): value for key, value in headers.items()}
        facts = [("ETag", '"1"'), ("x-ms-blob-type", "BlockBlob")]
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", asked.get("x-ms-range") or asked.get("range", ""))
        if not span:
            return 200, facts, data
        start = int(span[1])
        part = data[start : int(span[2] or len(data)) + 1]
        if not part:
            return 416, *self.error(416, "It ends before.")
        where = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return 206, [*facts, ("Content-Range", where)], part


class Gcs(WebServer):
    def url(self, prefix, port=None):
        return f"gs://{BUCKET}/{prefix}"

    def options_at(self, port):
        return {"token": "anon", "project": "none", "endpoint_url": f"http://127.0.0.1:{port}"}

    def error(self, status, words):
        return [], json.dumps({"error": {"code": status, "message": words}}).encode()

    def answer(self, method, path, body, headers):
        if "uploadType=resumable" in path:
            self._uploading, self._parts = json.loads(body)["name"], b""
            return 200, [("Location", f"http://127.0.0.1:{self.port}/part")], b""
        if path.startswith("/part"):
            self._parts += body
            if len(self._parts) < int(headers["Content-Range"].rpartition("/")[2]):
                return 308, [("Range", f"bytes=0-{len(self._parts) - 1}")], b""
            self.objects[self._uploading] = self._parts
            return 200, [], json.dumps({"name": self._uploading, "size": len(self._parts)}).encode()
        return super().answer(method, path, body, headers)


class Azure(WebServer):
    def url(self, prefix, port=None):
        return f"az://{BUCKET}/{prefix}"

    def options_at(self, port):
        return {"anon": True, "connection_string": f"BlobEndpoint=http://127.0.0.1:{port}/nobody"}

    def error(self, status, words):
        code = {403: "AuthorizationFailure", 404: "BlobNotFound"}.get(status, "Other")
        text = f"<Error><Code>{code}</Code><Message>{words}</Message></Error>"
        return [("Content-Type", "application/xml"), ("x-ms-error-code", code)], text.encode()


class Hub(WebServer):
    def url(self, prefix, port=None):
        return f"hf://datasets/lab/scans/{prefix}"

    def options_at(self, port):
        return {"endpoint": f"http://127.0.0.1:{port}", "token": False}

    def answer(self, method, path, body, headers):
        if "/resolve/" in path:
            return super().answer(method, path, body, headers)
        rows = [
            {"type": "file", "path": name, "size": len(data), "oid": "0"}
            for name, data in self.objects.items()
        ]
        if "/paths-info/" in path:
            rows = [row for row in rows if row["path"] in parse_qs(body.decode())["paths"]]
        is_listing = "/tree/" in path or "/paths-info/" in path
        return 200, [], json.dumps(rows if is_listing else {"id": "lab/scans"}).encode()

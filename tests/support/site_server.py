"""A site with downloads on the loopback interface. Its API is Civitai's, and it redirects to a second host's files."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

TOKEN = "0123456789abcdef" * 2


class Site:
    def __init__(self):
        handler = type("Handler", (_Handler,), {"site": self})
        self.servers = [ThreadingHTTPServer(("127.0.0.1", 0), handler) for _ in range(2)]
        self.url, self.storage = (f"http://127.0.0.1:{server.server_port}" for server in self.servers)
        self.versions, self.files, self.requests = {}, {}, []
        self.needs_token, self.takes_ranges, self.headers = False, True, {}
        self.withheld = None
        """What Civitai answers, with a 403, in place of any download."""
        self.cuts, self.refusals = [], []
        """For the next downloads: the bytes after which each breaks off, and the status that each gets."""
        for server in self.servers:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def publish(self, version, files, kind="Checkpoint"):
        """A version of model 7. `files` has (content, metadata) by name; the first is the primary one."""
        listed = []
        for name, (content, metadata) in files.items():
            self.files[name], is_primary = content, not listed
            form = "SafeTensor" if name.endswith(".safetensors") else "PickleTensor"
            query = "" if is_primary else "?" + "&".join(f"{key}={value}" for key, value in metadata.items())
            listed.append(
                {"id": len(self.files), "name": name, "type": "Model", "metadata": {"format": form, **metadata}}
                | {"hashes": {"SHA256": hashlib.sha256(content).hexdigest().upper()}, "primary": is_primary}
                | {"downloadUrl": f"{self.url}/api/download/models/{version}{query}"}
            )
        about = {"id": version, "modelId": 7, "name": f"v{version}", "model": {"name": "Mix", "type": kind}}
        self.versions[version] = about | {"files": listed}

    def sent(self, where):
        return [headers for url, headers in self.requests if url.startswith(where)]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, body=b"", cut=None, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        try:
            self.wfile.write(data[:cut])
        except ConnectionError:  # it wanted only the header
            self.close_connection = True

    def do_GET(self):
        site, path = self.site, urlsplit(self.path).path
        here = f"http://127.0.0.1:{self.server.server_port}"
        site.requests.append((here + path, dict(self.headers)))
        if here == site.storage:
            return self.send_file(path[1:])
        if path == "/api/v1/models/7":
            return self.answer(200, {"modelVersions": list(reversed(site.versions.values()))})
        if path == "/login":
            return self.answer(200, b"<!DOCTYPE html><title>Sign in</title>")
        number = re.fullmatch(r"/api/(?:v1/model-versions|download/models)/(\d+)", path)
        version = site.versions.get(int(number[1])) if number else None
        if version and "download" not in path:
            return self.answer(200, version)
        if not version and path[1:] not in site.files:
            return self.answer(404, {"error": "Not found"})
        if site.withheld:
            return self.answer(403, site.withheld)
        if site.needs_token and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer(401) if "Authorization" in self.headers else self.answer(307, Location="/login?from=x")
        wanted = {key: value for key, value in parse_qsl(urlsplit(self.path).query) if key != "type"}.items()
        name = (
            next(one["name"] for one in version["files"] if wanted <= one["metadata"].items()) if version else path[1:]
        )
        return self.answer(307, Location=f"{site.storage}/{name}?signature=secret")

    def send_file(self, name):
        site = self.site
        if site.refusals:
            return self.answer(site.refusals.pop(0), Retry_After="0")
        data, cut = site.files[name], site.cuts.pop(0) if site.cuts else None
        headers = {"ETag": f'"{hashlib.md5(data).hexdigest()}"', **site.headers}
        span = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        if span and site.takes_ranges and self.headers.get("If-Range", headers["ETag"]) == headers["ETag"]:
            rest = f"bytes {span[1]}-{len(data) - 1}/{len(data)}"
            return self.answer(206, data[int(span[1]) :], cut, Content_Range=rest, **headers)
        return self.answer(200, data, cut, **headers)

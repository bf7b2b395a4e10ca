"""A stand-in for the Hugging Face Hub, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

COMMIT = "c0ffee" + "0" * 34


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        path = unquote(urlsplit(self.path).path)
        listing = re.fullmatch(r"/api/models/(\w+/\w+)(?:/revision/(.+))?", path)
        name, revision, *file = (listing or re.fullmatch(r"/(\w+/\w+)/resolve/([^/]+)/(.+)", path)).groups()
        if server.outage == "hang up":
            self.close_connection = True
        elif server.outage:
            self.answer(server.outage)
        elif name == "org/gated":
            self.answer(403, X_Error_Code="GatedRepo")
        elif name != "org/repo":
            self.answer(404, X_Error_Code="RepoNotFound")
        elif revision not in (None, "main", "v1", COMMIT):
            self.answer(404, X_Error_Code="RevisionNotFound")
        elif listing:
            siblings = [{"rfilename": each} for each in server.files]
            self.answer(200, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode())
        elif (content := server.files[file[0]]) is None:
            self.answer(403)
        else:
            self.send_file(file[0], content)

    do_HEAD = do_GET

    def send_file(self, name, content):
        headers = {"X_Repo_Commit": COMMIT, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        start = int(re.sub(r"\D", "", self.headers.get("Range", "0")))
        headers["Content_Length"] = len(content) - start
        if self.command == "GET":
            self.server.fetched.append(f"{name} from {start}" if start else name)
            content = self.server.in_transit(name, content)
        self.answer(206 if start else 200, content[start:], **headers)

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def stand_in_hub(monkeypatch, tmp_path):
    """Serves its `files` as org/repo, to this process and to its children."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.fetched, server.outage = {}, [], None
        server.in_transit = lambda name, content: content
        origin = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": origin,
            "HUGGINGFACE_CO_URL_TEMPLATE": origin + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_ASSETS_CACHE": str(tmp_path / "assets"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for name in ("HF_HUB_CACHE", "HF_ASSETS_CACHE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
            monkeypatch.setenv(name, str(settings[name]))
        monkeypatch.setenv("HF_ENDPOINT", origin)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()

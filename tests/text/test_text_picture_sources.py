"""Where a chat's pictures may come from, and their limits."""

import asyncio
import base64
import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tensorgate.config.server import Media, parse_domains
from tensorgate.errors import ConfigError, InvalidArgument
from tensorgate.protocols.openai import pictures
from tests.support.server import serve

FILE = b"\x89PNG and so on"
DATA_URL = "data:image/png;base64," + base64.b64encode(FILE).decode()
HERE = Media(("127.0.0.1",))


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.headers["host"].partition(":")[0], self.path))
        port = self.server.server_port
        moves = {"/moved": "/a.png", "/loop": "/loop", "/away": f"http://localhost:{port}/a.png"}
        moves["/disk"] = "file:///a.png"
        self.send_response(302 if self.path in moves else 404 if self.path == "/absent" else 200)
        if self.path in moves:
            self.send_header("location", moves[self.path])
        if self.path == "/announced":
            self.send_header("content-length", str(2**40))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(FILE)
            while self.path == "/endless":
                self.wfile.write(bytes(2**20))
            if self.path == "/stalled":
                self.rfile.read()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def folder(tmp_path):
    (allowed := tmp_path / "pictures").mkdir()
    (tmp_path / "pictures-private").mkdir()
    for name in ("pictures/a b.png", "pictures-private/a.png"):
        (tmp_path / name).write_bytes(FILE)
    (allowed / "inside").symlink_to("a b.png")
    (allowed / "outside").symlink_to(tmp_path / "pictures-private")
    os.mkfifo(allowed / "pipe")
    with (allowed / "huge").open("wb") as file:
        file.truncate(pictures.MAX_PICTURE_BYTES + 1)
    return allowed


def load(media, *urls):
    return asyncio.run(pictures.load(urls, media, "messages"))


def test_pictures_come_in_order_from_every_allowed_source(site, folder):
    paths = [str(folder / "a b.png"), (folder / "a b.png").as_uri(), "inside"]
    urls = [f"{site.url}/a.png", f"{site.url}/moved", *paths, DATA_URL, "data:;base64,AA"]
    assert load(Media(HERE.domains, folder), *urls) == [FILE] * 6 + [b"\0"]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/away", "'localhost', which is not in --allowed-media-domains"),
        ("/disk", "not in --allowed-media-domains"),
        ("/loop", "redirected more than 3 times"),
        ("/absent", "answered 404"),
        ("/announced", "over the limit of 20971520 bytes"),
        ("/endless", "over the limit of 20971520 bytes"),
    ],
)
def test_a_download_that_goes_wrong_is_refused(site, path, words):
    with pytest.raises(InvalidArgument, match=f"picture 2 .*{words}"):
        load(HERE, DATA_URL, site.url + path)
    assert "localhost" not in dict(site.asked)


def test_a_download_that_stalls_is_given_up(site, monkeypatch):
    monkeypatch.setattr(pictures, "DOWNLOAD_S", 0.2)
    with pytest.raises(InvalidArgument, match="did not arrive"):
        load(HERE, f"{site.url}/stalled")


@pytest.mark.parametrize(
    ("domains", "user", "words"),
    [
        ((), "", "has no --allowed-media-domains"),
        (("localhost",), "localhost@", "not in --allowed-media-domains"),
        (("all",), "", "a private host"),
    ],
)
def test_a_host_that_is_not_allowed_is_never_called(site, domains, user, words):
    with pytest.raises(InvalidArgument, match=words):
        load(Media(domains), f"http://{user}127.0.0.1:{site.server_port}/never")
    assert ("127.0.0.1", "/never") not in site.asked


def test_under_all_the_address_that_was_checked_is_the_one_called(site, monkeypatch):
    async def checked(host):
        return "127.0.0.1"

    monkeypatch.setattr(pictures, "_public_address", checked)
    assert load(Media(("all",)), f"http://pictures.invalid:{site.server_port}/a.png") == [FILE]
    assert ("pictures.invalid", "/a.png") in site.asked


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("{}/../pictures-private/a.png", "is outside"),
        ("{}-private/a.png", "is outside"),
        ("{}-private/absent.png", "is outside"),
        ("file://{}/%2e%2e/pictures-private/a.png", "is outside"),
        ("outside/a.png", "is outside"),
        ("pipe", "not a file"),
        ("{}", "not a file"),
        ("absent.png", "No such file"),
        ("a\0.png", "cannot be read"),
        ("huge", "over the limit"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/png,raw", "neither an address nor a data URL"),
    ],
)
def test_only_files_inside_the_allowed_folder_are_read(folder, path, words):
    with pytest.raises(InvalidArgument, match=words):
        load(Media(folder=folder), path.format(folder))


def test_a_requests_pictures_are_limited_together(folder):
    os.truncate(folder / "huge", pictures.MAX_PICTURE_BYTES)
    with pytest.raises(InvalidArgument, match="over the limit of 50331648 bytes"):
        load(Media(folder=folder), *["huge"] * 3)
    with pytest.raises(InvalidArgument, match="65 pictures; the limit is 64"):
        load(Media(), *[DATA_URL] * 65)


def test_hosts_are_named_as_urls_spell_them():
    assert parse_domains("Bücher.Example, [::1] all") == ("xn--bcher-kva.example", "::1", "all")
    with pytest.raises(ConfigError, match="is not a host"):
        parse_domains("https://img.example")


def test_the_flags_reach_both_routes(site, folder, tmp_path_factory):
    """Pictures are fetched before the model is looked for, so a request that passes gets a 404."""
    flags = ("--allowed-media-domains", "127.0.0.1", "--allowed-local-media-path", folder)
    with serve(tmp_path_factory.mktemp("empty"), *flags) as server:
        for url, status in {f"{site.url}/a.png": 404, "inside": 404, "outside/a.png": 400, None: 400}.items():
            for route, field, part in (
                ("chat/completions/", "messages", {"type": "image_url", "image_url": url and {"url": url}}),
                ("responses/", "input", {"type": "input_image", "image_url": url}),
            ):
                body = {"model": "absent", field: [{"role": "user", "content": [part]}]}
                reply = server.http.post(f"/v1/{route}", json=body)
                assert (reply.status_code, "picture" in reply.text) == (status, status == 400)

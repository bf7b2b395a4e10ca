"""A page of another site can neither drive the server nor read from it, and everything else gets through."""

import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from playwright.sync_api import expect, sync_playwright

from tensorgate.config.server import Cors, Listener, Tls, parse_origins
from tensorgate.errors import ConfigError, PermissionDenied
from tensorgate.server.origins import OriginPolicy
from tests.console.conftest import QUIET
from tests.support import models
from tests.support.ovms import ovms
from tests.support.ports import reserved_port
from tests.support.server import PATIENCE_S, eventually, serve
from tests.support.tfserving import tfserving

UNLOAD = "/v2/repository/models/m/unload"
LANGUAGE = "accept-language=en"


def admit(request, policy=None):
    """`request` is a method, a host, and `name=value` for each other header."""
    method, host, *fields = request.split()
    headers = dict(field.encode().split(b"=", 1) for field in (f"host={host}", *fields))
    return dict((policy or OriginPolicy(Cors())).admit(method, headers))


@pytest.mark.parametrize(
    "sent",
    [
        "POST models.example.com",
        "GET tensorgate.default:8000 user-agent=kube-probe/1.31",
        "GET models.example.com accept-language=* sec-fetch-mode=cors user-agent=node",
        f"POST models.example.com {LANGUAGE} user-agent=Mozilla/5.0",
        "POST localhost:8000 origin=http://localhost:8000 sec-fetch-site=same-origin",
        "POST 10.0.0.5:8000 origin=http://10.0.0.5:8000",
        "POST [fd00::5]:8000 origin=http://[fd00::5]:8000",
        "POST gpu-box:8000 origin=http://gpu-box:8000",
        "POST tensorgate.ml.svc:8000 origin=http://tensorgate.ml.svc:8000",
        f"GET tensorgate.ml.svc.cluster.local.:8000 {LANGUAGE}",
        "GET localhost:8000 sec-fetch-site=cross-site sec-fetch-dest=document referer=https://wiki.example/",
        "GET 10.0.0.5:8000 upgrade-insecure-requests=1 referer=http://wiki.example/",
        "POST 127.0.0.1:8000 origin=https://ml.example sec-fetch-site=same-origin",
        "POST 127.0.0.1:8000 origin=http://gateway x-forwarded-host=gateway:80",
        "POST ml.example origin=https://ml.example x-forwarded-proto=https",
        "GET ml.example sec-fetch-site=same-origin x-forwarded-for=10.0.0.9",
        "GET ml.example sec-fetch-site=none accept-encoding=gzip,br",
    ],
)
def test_programs_proxies_and_our_own_pages_need_no_flag(sent):
    assert b"access-control-allow-origin" not in admit(sent)


@pytest.mark.parametrize(
    "sent",
    [
        "POST localhost:8000 origin=https://other.example",
        "POST localhost:8000 origin=null",
        "POST localhost:8000 origin=null sec-fetch-site=same-origin",
        "POST localhost:8000 origin=http://localhost:3000",
        "POST localhost:8000 origin=http://localhost",
        "POST localhost:443 origin=http://localhost",
        "POST localhost:8000 origin=http://localhost:3000 sec-fetch-site=same-site",
        "POST localhost:8000 sec-fetch-site=cross-site sec-fetch-dest=document",
        "OPTIONS localhost:8000 origin=https://other.example access-control-request-method=POST",
        "GET localhost:8000 sec-fetch-site=cross-site sec-fetch-dest=iframe upgrade-insecure-requests=1",
        "GET 10.0.0.5:8000 referer=http://other.example/page",
        "POST other.example:8000 origin=http://other.example:8000",
        "POST other.example:8000 origin=https://other.example:8000",
        "POST other.example:8000 origin=http://other.example:8000 x-forwarded-host=localhost",
        "POST 127.0.0.1:8000 origin=http://other.example x-forwarded-host=other.example",
        f"GET other.example:8000 {LANGUAGE} user-agent=curl/8 x-forwarded-proto=https",
        "GET other.example:8000 user-agent=Mozilla/5.0 upgrade-insecure-requests=1",
        f"HEAD localhost.other.example:8000 {LANGUAGE}",
        f"GET 127.0.0.1.other.example:8000 {LANGUAGE}",
        f"GET printer.local:8000 {LANGUAGE}",
        f"GET dotless.:8000 {LANGUAGE}",
    ],
)
def test_other_sites_are_refused_unless_every_page_is_allowed(sent):
    with pytest.raises(PermissionDenied, match="--allowed-origins"):
        admit(sent)
    assert admit(sent, OriginPolicy(Cors(("*",))))[b"access-control-allow-origin"] == b"*"


def test_a_name_is_the_servers_own_if_the_operator_or_a_certificate_says_so():
    for policy in (
        OriginPolicy(Cors(("http://ml.example:8000",))),
        OriginPolicy(Cors(), Listener(("ML.example:8000",))),
        OriginPolicy(Cors(), Listener(("0.0.0.0:8000",), Tls(b"", b""))),
    ):
        assert admit(f"GET ml.example:8000 {LANGUAGE}", policy)
    assert admit(f"GET {socket.gethostname()}.local:8000 {LANGUAGE}")


def test_each_allowed_origin_is_told_of_itself_alone():
    policy = OriginPolicy(Cors(parse_origins("HTTPS://A.example:443/, http://b.example:3000")))
    for origin in ("https://a.example", "http://b.example:3000"):
        fields = admit(
            f"OPTIONS ml.example origin={origin} access-control-request-headers=authorization", policy
        )
        assert fields[b"access-control-allow-origin"] == origin.encode()
        assert fields[b"access-control-allow-headers"] == b"authorization"
    for origin in ("http://a.example", "https://a.example.other.example", "http://b.example"):
        with pytest.raises(PermissionDenied, match=f"--allowed-origins '{origin}'"):
            admit(f"POST localhost origin={origin}", policy)


@pytest.mark.parametrize("text", ["app.example", "null", "https://app.example/page", "https://*.example"])
def test_what_is_not_an_origin_is_refused(text):
    with pytest.raises(ConfigError, match="SCHEME://HOST"):
        parse_origins(text)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("origins")
    models.write(folder / "m/1/model.onnx", models.add())
    return folder


COMMANDS = {
    "serve": lambda path, *flags: serve(path, *flags),
    "workers": lambda path, *flags: serve(path, "--workers", 2, *flags),
    "ovms": lambda path, *flags: ovms("--model_name=m", f"--model_path={path}", "--runtime=auto", *flags),
    "tfserving": lambda path, *flags: tfserving("--model_name=m", f"--model_base_path={path}", *flags),
}


@pytest.mark.system
@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_refuses_other_pages_on_every_port(folder, command):
    other, allowed = {"origin": "https://other.example"}, {"origin": "https://app.example"}
    rebound = {"host": "other.example", "accept-language": "en"}
    with COMMANDS[command](folder / "m", "--allowed-origins", "https://app.example") as server:
        for path in (UNLOAD, "/v1/config/reload", "/v1/models/m:predict", "/v1/embeddings", "/v3/graph"):
            assert server.http.post(path, headers=other).status_code == 403
        for path in ("/metrics", "/ui/", "/v1/models", "/v2/health/live", "/v2/models/m"):
            assert server.http.get(path, headers=rebound).status_code == 403
        assert "access-control-allow-origin" not in server.http.options(UNLOAD, headers=other).headers
        reply = server.http.get("/v2/models/m/ready", headers=allowed)
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, allowed["origin"])
        for address in (server.address, server.grpc_address):
            with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                live = channel.unary_unary("/inference.GRPCInferenceService/ServerLive")
                with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
                    live(b"", metadata=list(other.items()), timeout=PATIENCE_S)


@pytest.mark.system
def test_a_get_changes_no_setting(folder):
    """Over plain HTTP, another site's GET may look like that of our own page."""
    with serve(folder / "m") as server:
        for path, change in (("logging", {"log_info": False}), ("trace/setting", {"trace_rate": "7"})):
            before = server.http.get(f"/v2/{path}").json()
            assert server.http.request("GET", f"/v2/{path}", json=change).json() == before


class BlankPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()
        self.wfile.write(b"<body>")

    def log_message(self, *_):
        pass


NGINX = """
daemon off; master_process off; pid nginx.pid; events {}
http {
  access_log off;
  client_body_temp_path a; proxy_temp_path b; fastcgi_temp_path c; uwsgi_temp_path d; scgi_temp_path e;
  ssl_certificate proxy.pem; ssl_certificate_key proxy.pem;
  server { listen 127.0.0.1:%(port)d ssl; location / { proxy_pass http://%(server)s; %(settings)s } }
}
"""
ATTEMPTS = """async (url) => {
  const frame = document.body.appendChild(Object.assign(document.createElement("iframe"), { name: "sink" }));
  const form = Object.assign(document.createElement("form"), { action: url, method: "post", target: "sink" });
  await new Promise((resolve) => { frame.onload = resolve; document.body.appendChild(form).submit(); });
  const json = { "content-type": "application/json" };
  const unnamed = { mode: "no-cors", referrerPolicy: "no-referrer" };
  for (const more of [{}, { headers: json }, { mode: "no-cors" }, unnamed])
    await fetch(url, { method: "POST", body: "{}", ...more }).catch(() => {});
}"""
STATUS = "([url, options]) => fetch(url, options).then((reply) => reply.status, () => 'unreadable')"


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), BlankPage) as site:
        threading.Thread(target=site.serve_forever, args=[0.05]).start()
        yield site.server_port
        site.shutdown()


@pytest.fixture(scope="module")
def server(folder, site):
    with serve(folder / "m", "--allowed-origins", f"http://app.example:{site}") as running:
        running.port = running.address.rpartition(":")[2]
        yield running


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    flags = [*QUIET, "--no-proxy-server", "--host-resolver-rules=MAP * 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser):
    with browser.new_context(ignore_https_errors=True) as context:
        context.set_default_timeout(PATIENCE_S * 1000)
        yield context.new_page()


@pytest.mark.parametrize(
    ("name", "target"),
    [("other.example", "127.0.0.1"), ("other.example", "gpu-box"), ("localhost", "localhost")],
)
@pytest.mark.system
def test_another_origin_cannot_unload_or_read(page, server, site, name, target):
    page.goto(f"http://{name}:{site}/")
    page.evaluate(ATTEMPTS, f"http://{target}:{server.port}{UNLOAD}")
    assert page.evaluate(STATUS, [f"http://{target}:{server.port}/metrics", {}]) == "unreadable"
    assert server.http.get("/v2/models/m/ready").status_code == 200


@pytest.mark.system
def test_a_page_whose_name_now_leads_to_the_server_cannot_either(page, server):
    assert page.goto(f"http://other.example:{server.port}/v2").status == 403  # which gives it that origin
    page.evaluate(ATTEMPTS, UNLOAD)
    disguise = {"accept-language": "", "user-agent": "curl/8", "sec-fetch-mode": "cors"}
    proxy = {"x-forwarded-proto": "https", "x-forwarded-host": "localhost", "sec-fetch-site": "none"}
    for headers in ({}, disguise, disguise | proxy):
        options = {"headers": headers, "referrerPolicy": "no-referrer"}
        assert page.evaluate(STATUS, ["/metrics", options]) == 403
    assert server.http.get("/v2/models/m/ready").status_code == 200


@pytest.mark.system
def test_an_allowed_origin_can_call(page, server, site):
    page.goto(f"http://app.example:{site}/")
    headers = {"content-type": "application/json", "authorization": "Bearer any"}
    options = {"method": "POST", "headers": headers, "body": '{"instances": [[1]]}'}
    assert page.evaluate(STATUS, [f"http://{server.address}/v1/models/m:predict", options]) == 200


def assert_console_works(page, origin):
    page.goto(f"{origin}/ui#m")
    page.get_by_role("button", name="Run").click()
    expect(page.locator(".results pre")).to_have_text("2.0", timeout=PATIENCE_S * 1000)


@pytest.mark.system
def test_the_console_works_under_a_service_name(page, server):
    assert_console_works(page, f"http://tensorgate.ml.svc.cluster.local:{server.port}")


@pytest.mark.parametrize("settings", ["", "proxy_set_header Host $host;"])
@pytest.mark.system
def test_the_console_works_behind_an_https_proxy(page, server, tmp_path, settings):
    with https_proxy(tmp_path, server.address, settings) as port:
        assert_console_works(page, f"https://ml.example:{port}")


@contextmanager
def https_proxy(folder, server, settings):
    nginx = shutil.which("nginx") or pytest.skip("nginx is not installed")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=ml.example -keyout -"
    (folder / "proxy.pem").write_bytes(subprocess.check_output(["openssl", *request.split()]))
    port = reserved_port()
    (folder / "nginx.conf").write_text(NGINX % {"port": port, "server": server, "settings": settings})

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([nginx, "-p", f"{folder}/", "-c", "nginx.conf", "-e", "errors"]) as process:
        try:
            eventually(listens)
            yield port
        finally:
            process.terminate()

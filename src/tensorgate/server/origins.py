"""Which web pages may call the server: its own, and those of the origins that the operator allows.

Only browsers are held to this, and they are known by headers that a page cannot take away. A browser names
the page in `Origin` on every request but a GET or HEAD that is same-origin or cannot be read. To HTTPS and
to loopback it also says how the page is related to the server, in `Sec-Fetch-Site`.

Being same-origin is not enough, since a site can point its own name at this server (DNS rebinding). So the
name must also be one that no stranger can own, or one that a certificate has vouched for.
"""

import ipaddress
import re
import socket
from collections.abc import Mapping, Sequence

from tensorgate.config.server import Cors, Listener
from tensorgate.errors import PermissionDenied, brief

Headers = Mapping[bytes, bytes]
Fields = Sequence[tuple[bytes, bytes]]

_PRIVATE_SUFFIXES = (".localhost", ".internal", ".home.arpa", ".svc", ".cluster.local")
"""No public DNS has names under these."""
_FORWARDING = (b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto", b"x-real-ip")
_PORT = re.compile(r":\d*$")
_EXPOSED = b"inference-header-content-length, server-timing, x-request-id"
_NOT_EMBEDDABLE = ((b"cross-origin-resource-policy", b"same-origin"), (b"x-content-type-options", b"nosniff"))
"""For the GET of an image or a script that hides where it comes from, which looks like our own page's."""


class OriginPolicy:
    """Refuses the requests of other sites' pages, and gives the CORS headers for the allowed ones."""

    def __init__(self, cors: Cors, listener: Listener | None = None) -> None:
        self._cors = cors
        self._allows_all = "*" in cors.origins
        self._has_tls = bool(listener and listener.tls)
        own = socket.gethostname().lower()
        places = (own, f"{own}.local", *cors.origins, *(listener.addresses if listener else ()))
        self._names = {_name(place.lower()) for place in places}
        self._to_programs = self._cors_fields(cors.origins[0], {}) if len(cors.origins) == 1 else ()

    def admit(self, method: str, headers: Headers) -> Fields:
        """The headers to add to the reply. Raises if the request comes from a page that may not call."""
        if not (
            b"origin" in headers
            or b"sec-fetch-site" in headers
            or (method in ("GET", "HEAD") and _looks_like_browser(headers))
        ):
            return self._to_programs
        page = _text(headers, b"origin") or "/".join(_text(headers, b"referer").split("/")[:3])
        if self._allows_all or page in self._cors.origins:
            return (
                *self._cors_fields("*" if self._allows_all else page, headers),
                (b"access-control-expose-headers", _EXPOSED),
                (b"vary", b"origin"),
            )
        if method == "GET" and _is_navigation(headers):  # a link, whose page cannot see where it led
            self._check_names("", headers)
        else:
            self._check_same_origin(page, headers)
            self._check_names(page, headers)
        return _NOT_EMBEDDABLE

    def _check_same_origin(self, page: str, headers: Headers) -> None:
        if site := headers.get(b"sec-fetch-site"):  # which holds even if a proxy has changed `Host`
            is_own = site in (b"same-origin", b"none")
        else:
            scheme, _, place = page.partition("://")
            usual_port = ":443" if scheme == "https" else ":80"
            is_own = not page or place in (host.removesuffix(usual_port) for host in _hosts(headers))
        if not is_own or (page and not page.startswith(("http://", "https://"))):
            raise _refusal("a page of another origin may not call this server", page)

    def _check_names(self, page: str, headers: Headers) -> None:
        if self._has_tls or _came_by_https(page, headers):
            return
        for place in filter(None, (page, *_hosts(headers))):
            if not self._is_own(name := _name(place)):
                raise _refusal(
                    f"a browser may not call this server by the name {brief(name)}, "
                    "which another site could have pointed at it",
                    place if "://" in place else f"http://{place}",
                )

    def _is_own(self, name: str) -> bool:
        whole = name.removesuffix(".")
        if "." not in name or whole in self._names or whole.endswith(_PRIVATE_SUFFIXES):
            return True
        try:
            return bool(ipaddress.ip_address(name.strip("[]")))
        except ValueError:
            return False

    def _cors_fields(self, origin: str, headers: Headers) -> Fields:
        def granted(setting: str, asked: bytes) -> bytes:
            """To a browser, `*` covers neither `Authorization` nor a request with credentials."""
            return headers.get(asked, b"*") if setting == "*" else setting.encode()

        fields = {
            b"origin": origin.encode(),
            b"methods": granted(self._cors.methods, b"access-control-request-method"),
            b"headers": granted(self._cors.headers, b"access-control-request-headers"),
            b"credentials": b"true" if self._cors.credentials else b"",
        }
        return [(b"access-control-allow-" + name, value) for name, value in fields.items() if value]


def _looks_like_browser(headers: Headers) -> bool:
    """For a GET over plain HTTP. A page can change the values of these headers, but one is always there."""
    agent = headers.get(b"user-agent", b"")
    return (
        (b"accept-language" in headers and b"sec-fetch-mode" not in headers)  # Node's fetch sends both
        or (agent.startswith(b"Mozilla/") and b"PowerShell" not in agent)
        or b"referer" in headers
    )


def _came_by_https(page: str, headers: Headers) -> bool:
    """Whether the browser reached a proxy that has a certificate for the name. That takes two signs.

    Over plain HTTP a page can show only one: either it is same-origin, and can forge a proxy's headers, or it
    came by HTTPS itself. It cannot forge `Sec-Fetch-Site` or the offer of Brotli, which are kept for HTTPS.
    """
    is_proxied = any(name in headers for name in _FORWARDING) or b"br" in headers.get(b"accept-encoding", b"")
    signs = (page.startswith("https://"), b"sec-fetch-site" in headers, is_proxied)
    return sum(signs) > 1 and not page.startswith("http://")


def _is_navigation(headers: Headers) -> bool:
    if b"sec-fetch-site" in headers:
        return headers.get(b"sec-fetch-dest") == b"document" and b"origin" not in headers
    return b"upgrade-insecure-requests" in headers and b"origin" not in headers


def _hosts(headers: Headers) -> list[str]:
    """Where the request was sent. Another origin's page needs our leave to add `X-Forwarded-Host` itself."""
    places = (_text(headers, b"host"), *_text(headers, b"x-forwarded-host").split(","))
    return [place.strip() for place in places if place]


def _name(place: str) -> str:
    """The host of an origin, or of `HOST:PORT`."""
    return _PORT.sub("", place.rpartition("://")[2])


def _text(headers: Headers, name: bytes) -> str:
    return headers.get(name, b"").decode("latin-1").lower()


def _refusal(reason: str, origin: str) -> PermissionDenied:
    shown = brief(origin, 300) if "://" in origin else "and the page's origin"
    return PermissionDenied(f"{reason}; to allow it, start the server with --allowed-origins {shown}")

"""Which calls need which key."""

from collections.abc import Mapping
from hashlib import sha256
from hmac import compare_digest

from tensorgate.config.server import Api, Cors, HeaderRules, Keys
from tensorgate.core.metrics.request_ids import HEADER, as_word
from tensorgate.core.servable import RESERVED_PARAMETERS, Call
from tensorgate.errors import PermissionDenied, Unauthenticated
from tensorgate.protocols.endpoints import NEEDS_ADMIN_KEY, Access
from tensorgate.server.origins import OriginPolicy

_ADMIN = Access.ADMIN


class Guard:
    """Who may call. Every call of every protocol passes `origins` and `admit` before its body is read."""

    def __init__(
        self, keys: Keys, origins: OriginPolicy | None = None, rules: HeaderRules | None = None
    ) -> None:
        self.origins = origins or OriginPolicy(Cors())
        self._keys = keys
        self._api = _digest(keys.api.encode()) if keys.api else None
        self._admin = _digest(keys.admin.encode()) if keys.admin else None
        unguarded = {Access.USE, Access.RELOAD} if keys.api_guards == "generation" else set()
        self._need_api_key = set(Access) - {Access.OPEN} - unguarded if keys.api else set()
        self._has_keys = bool(keys.api or keys.admin)
        self._rules = rules if rules and (rules.restricted or rules.forwarded) else None

    def admit(self, access: Access, headers: Mapping[bytes, bytes], api: Api | None = None) -> Call:
        """The call that a request's headers describe, if its key lets it in."""
        call = named_call(headers) if HEADER in headers else Call()
        if self._rules:
            self._apply(self._rules, access, api, headers, call)
        if self._has_keys or access is _ADMIN:
            call.admin |= self._check(access, headers.get(b"authorization"), call.admin)
        if b"traceparent" in headers and (trace := headers[b"traceparent"]):
            call.trace = (trace.decode("latin-1"), headers.get(b"tracestate", b"").decode("latin-1"))
        return call

    def _apply(
        self, rules: HeaderRules, access: Access, api: Api | None, headers: Mapping[bytes, bytes], call: Call
    ) -> None:
        """The header of a restricted group is that group's admin key, unless the server has a real one."""
        api = api or ("health" if access is Access.OPEN else None)
        for group, (name, value) in rules.restricted.items():
            if api in (group, None):
                if not compare_digest(_digest(headers.get(name.encode(), b"")), _digest(value.encode())):
                    raise PermissionDenied(f"This API is restricted, expecting header {name!r}")
                call.admin = api is not None and not self._admin
        if rules.forwarded and api == "inference":
            kept = {*RESERVED_PARAMETERS, *(name for name, _ in rules.restricted.values())}
            kept |= {"authorization"} if self._has_keys else set()
            call.parameters = {
                name: value.decode(errors="replace")
                for key, value in headers.items()
                if (name := key.decode("latin-1")) not in kept and not name.startswith((":", "triton_"))
                if rules.forwarded.search(name)
            }

    def _check(self, access: Access, authorization: bytes | None, trusted: bool) -> bool:
        """Raise unless the call may go ahead. Returns whether it carries the admin key."""
        scheme, _, key = (authorization or b"").partition(b" ")
        shown = _digest(key.strip()) if scheme.lower() == b"bearer" else b""
        is_user = self._api is not None and compare_digest(shown, self._api)
        if self._admin is not None and compare_digest(shown, self._admin):
            return True
        if access in (Access.ADMIN, Access.RELOAD) and self._admin:
            refusal = PermissionDenied if is_user else Unauthenticated
            raise refusal("this call needs the admin key, as 'Authorization: Bearer KEY'")
        if access in self._need_api_key and not is_user:
            raise Unauthenticated("this call needs the API key, as 'Authorization: Bearer KEY'")
        if access is Access.ADMIN and not (trusted or self._keys.open_admin):
            raise PermissionDenied(NEEDS_ADMIN_KEY)
        return False


def named_call(headers: Mapping[bytes, bytes]) -> Call:
    """With the id that its client gave it, if any. A call that is refused needs one too."""
    call = Call()
    call.request_id = as_word(headers.get(HEADER, b""))
    return call


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them reveals nothing about the key's."""
    return sha256(key).digest()

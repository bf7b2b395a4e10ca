"""Which calls need which key."""

from collections.abc import Mapping
from hashlib import sha256
from hmac import compare_digest

from tensorgate.config.server import Cors, Keys
from tensorgate.core.servable import Call
from tensorgate.errors import PermissionDenied, Unauthenticated
from tensorgate.protocols.endpoints import Access
from tensorgate.server.origins import OriginPolicy

_ADMIN = Access.ADMIN


class Guard:
    """Who may call. Every call of every protocol passes `origins` and `admit` before its body is read."""

    def __init__(self, keys: Keys, origins: OriginPolicy | None = None) -> None:
        self.origins = origins or OriginPolicy(Cors())
        self._keys = keys
        self._api = _digest(keys.api.encode()) if keys.api else None
        self._admin = _digest(keys.admin.encode()) if keys.admin else None
        unguarded = {Access.USE, Access.RELOAD} if keys.api_guards == "generation" else set()
        self._need_api_key = set(Access) - {Access.OPEN} - unguarded if keys.api else set()
        self._has_keys = bool(keys.api or keys.admin)

    def admit(self, access: Access, headers: Mapping[bytes, bytes]) -> Call:
        """The call that a request's headers describe, if its key lets it in."""
        call = Call()
        if self._has_keys or access is _ADMIN:
            call.admin = self._check(access, headers.get(b"authorization"))
        if trace := headers.get(b"traceparent"):
            call.trace = (trace.decode("latin-1"), headers.get(b"tracestate", b"").decode("latin-1"))
        return call

    def _check(self, access: Access, authorization: bytes | None) -> bool:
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
        if access is Access.ADMIN and not self._keys.open_admin:
            raise PermissionDenied(
                "other hosts can reach this server, so this call needs an admin key; "
                "start it with --admin-key-file"
            )
        return False


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them reveals nothing about the key's."""
    return sha256(key).digest()

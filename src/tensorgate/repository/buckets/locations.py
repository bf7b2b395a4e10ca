"""What a bucket URL names."""

import re
from typing import NamedTuple

from tensorgate.errors import ConfigError, brief

FORMS = {
    "s3": "s3://bucket/path or s3://host:port/bucket/path",
    "gs": "gs://bucket/path",
    "az": "az://container/path",
}
_REFUSED = {
    "azfs": "Azure Files is not supported; mount the share, or use blobs with az://",
    "azure": f"write {FORMS['az']}",
    "gcs": f"write {FORMS['gs']}",
    "file": "write the path alone",
    "hf": "the Hugging Face Hub works only as a SOURCE of `tensorgate serve`, in lower case",
}
_ADDRESS = re.compile(
    r"(?:(?P<host>(?:[\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5})/)?(?P<bucket>[\w$][\w.-]*)(?:/(?P<key>.*))?",
    re.ASCII,
)

Key = tuple[str, ...]
"""The names that lead from the top of a bucket to a file or a folder."""


class BucketAddress(NamedTuple):
    scheme: str
    host: str | None
    bucket: str

    def url(self, key: Key = ()) -> str:
        return f"{self.scheme}://" + "/".join(filter(None, (self.host, self.bucket, *key)))


def parse(location: str) -> tuple[BucketAddress, Key]:
    scheme, _, rest = location.partition("://")
    scheme = scheme.lower()
    if scheme not in FORMS:
        advice = _REFUSED.get(scheme, "use a local path, s3://, gs:// or az://")
        raise ConfigError(f"models cannot be read from {brief(scheme + '://')}: {advice}")
    if re.search(r"^[^/]*@|:[^@]*@|\?.*=", rest):  # not quoted, since it seems to hold a secret
        raise ConfigError(f"{scheme}:// takes no user, password or query; put credentials in the environment")
    match = _ADDRESS.fullmatch(rest)
    if not match or (match["host"] and scheme != "s3"):
        raise ConfigError(f"{brief(location, 200)} is malformed; expected {FORMS[scheme]}")
    key = tuple(filter(None, (match["key"] or "").split("/")))
    if not all(map(is_plain, key)):
        raise ConfigError(f"{brief(location, 200)} has '.', '..' or a control character in its path")
    return BucketAddress(scheme, match["host"], match["bucket"]), key


def is_plain(name: str) -> bool:
    """Whether joining this name to a folder gives something directly inside that folder."""
    return name not in ("", ".", "..") and not re.search(r"[/\x00-\x1f\x7f]", name)

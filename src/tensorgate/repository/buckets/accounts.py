"""Turns the environment's credentials into a client for one bucket.

Left to itself, obstore asks a metadata service when it finds no credentials. So every client made here is
told what to sign with, or not to sign.
"""

import os
import re
from datetime import UTC, datetime, timedelta
from importlib import import_module
from typing import Any, NoReturn

from tensorgate.errors import ConfigError, Unavailable
from tensorgate.repository.buckets.locations import Address

CONNECT_TIMEOUT = timedelta(seconds=3)
SILENCE_TIMEOUT = timedelta(seconds=5)
REQUEST_TIMEOUT = timedelta(minutes=5)
"""For one page of a listing, or one part of a file, while bytes keep coming."""
RETRIES = {
    "max_retries": 3,
    "retry_timeout": timedelta(seconds=4),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=1), "base": 2},
}

_AWS_ROLE_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_AZURE = "AZURE_STORAGE_CONNECTION_STRING"
_ENDPOINT = re.compile(r"https?://(?:[\w.-]+|\[[0-9a-f:]+\])(?::\d{1,5})?(?:/[\w./-]*)?", re.ASCII | re.I)

Options = dict[str, Any]


def connect(address: Address) -> Any:
    """An obstore store. Nothing is sent to the bucket yet."""
    kind, settings = _KINDS[address.scheme]
    store = getattr(_library("obstore.store"), kind)
    options = settings(address)
    endpoint = options.get("endpoint") or options.get("base_url") or ""
    client: Options = {
        "allow_http": endpoint.lower().startswith("http://"),
        "connect_timeout": CONNECT_TIMEOUT,
        "read_timeout": SILENCE_TIMEOUT,
        "timeout": REQUEST_TIMEOUT,
    }
    if proxy := _variable("https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY"):
        client |= {"proxy_url": proxy, "proxy_excludes": _variable("no_proxy", "NO_PROXY")}
    try:
        return store(address.bucket, client_options=client, retry_config=RETRIES, **options)
    except Exception:  # the library's words may quote a key
        raise ConfigError(f"cannot use the settings for {address.url()!r}; {HINTS[address.scheme]}") from None


def s3_options(address: Address) -> Options:
    key, secret = _variable("AWS_ACCESS_KEY_ID"), _variable("AWS_SECRET_ACCESS_KEY")
    profile = _variable("AWS_PROFILE")
    instance_role = _variable("AWS_EC2_METADATA_DISABLED").lower() == "false"
    configured: Options = {}
    if (key or secret) and not profile:
        if not (key and secret):
            raise ConfigError("set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither")
        keys = _aws_keys(key, secret, _variable("AWS_SESSION_TOKEN"), expires_at=None)
        options: Options = {"credential_provider": lambda: keys}
    elif profile or instance_role or _variable(*_AWS_ROLE_VARIABLES):
        options, configured = _aws_chain(profile, instance_role)
    else:
        options = _anonymous()
    options["region"] = _variable("AWS_REGION", "AWS_DEFAULT_REGION") or configured.get("region", "us-east-1")
    if endpoint := (
        _variable("S3_ENDPOINT")
        or address.host
        or _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        or configured.get("endpoint_url")
    ):
        # Both, or obstore would let AWS_ENDPOINT_URL_S3 win.
        options["endpoint"] = options["aws_endpoint_url_s3"] = _endpoint(endpoint, "the S3 endpoint")
    return options


def gcs_options(_: Address) -> Options:
    file = _variable("GOOGLE_APPLICATION_CREDENTIALS")
    options = {"application_credentials": file} if file else _anonymous()
    if endpoint := _variable("STORAGE_EMULATOR_HOST"):
        options["base_url"] = _endpoint(endpoint, "STORAGE_EMULATOR_HOST")
    return options


def azure_options(_: Address) -> Options:
    pairs = (part.partition("=") for part in _variable(_AZURE).strip("\"'").split(";"))
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs}
    if fields.get("usedevelopmentstorage", "").lower() == "true":
        return {"use_emulator": True, "endpoint": "http://127.0.0.1:10000/devstoreaccount1"}
    account, endpoint = fields.get("accountname"), fields.get("blobendpoint")
    key, signature = fields.get("accountkey"), fields.get("sharedaccesssignature")
    if not account and (key or not endpoint):
        raise ConfigError(f"az:// needs {_AZURE}, with AccountName=... or with BlobEndpoint=... and no key")
    protocol = fields.get("defaultendpointsprotocol", "https")
    endpoint = endpoint or f"{protocol}://{account}.blob.{fields.get('endpointsuffix', 'core.windows.net')}"
    options = {"account_name": account or "unnamed", "endpoint": _endpoint(endpoint, f"{_AZURE}'s endpoint")}
    if not (key or signature):
        return options | _anonymous()
    secret = {"access_key": key} if key else {"sas_token": (signature or "").removeprefix("?")}
    return options | {"credential_provider": lambda: {**secret, "expires_at": None}}


_KINDS = {"s3": ("S3Store", s3_options), "gs": ("GCSStore", gcs_options), "az": ("AzureStore", azure_options)}
HINTS = {
    "s3": "check AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and AWS_REGION",
    "gs": "check that GOOGLE_APPLICATION_CREDENTIALS names the JSON key of a service account or a user",
    "az": f"check {_AZURE}",
}


def _aws_chain(profile: str, instance_role: bool) -> tuple[Options, Options]:
    """Credentials as the AWS SDK finds and renews them, and the profile's other settings."""
    session = _library("botocore.session").Session(profile=profile or None)
    who = f"AWS_PROFILE {profile!r}" if profile else "the AWS role"
    try:
        if not instance_role:
            session.get_component("credential_provider").remove("iam-role")
        credentials, configured = session.get_credentials(), session.get_scoped_config()
        if credentials:
            credentials.get_frozen_credentials()  # a role is assumed here, where a failure can be explained
    except Exception as error:  # its words may quote the output of a credential process
        raise Unavailable(f"cannot get credentials for {who} ({type(error).__name__})") from None
    if not credentials:
        raise Unavailable(
            f"{who} has no credentials; add them, or set AWS_EC2_METADATA_DISABLED=false for an instance role"
        )

    def current() -> Options:
        keys = credentials.get_frozen_credentials()
        # The SDK renews keys that have under 10 minutes left.
        return _aws_keys(
            keys.access_key, keys.secret_key, keys.token, datetime.now(UTC) + timedelta(minutes=9)
        )

    return {"credential_provider": current}, configured


def _aws_keys(key: str, secret: str, token: str | None, expires_at: datetime | None) -> Options:
    if not re.fullmatch(r"[ -~]*", key + (token or "")):  # they go into headers
        raise ConfigError("the AWS access key or session token holds a line break or a non-ASCII character")
    return {
        "access_key_id": key,
        "secret_access_key": secret,
        "token": token or None,
        "expires_at": expires_at,
    }


def _anonymous() -> Options:
    def refuse() -> NoReturn:
        raise ConfigError("an anonymous client has no credentials")

    return {"skip_signature": True, "credential_provider": refuse}


def _endpoint(text: str, source: str) -> str:
    url = text if "://" in text else f"http://{text}"
    if not _ENDPOINT.fullmatch(url):
        raise ConfigError(f"{source} is malformed; expected host:port, http://host:port or https://host")
    return url.rstrip("/")


def _variable(*names: str) -> str:
    """The first that is set. A secret made from a file often ends in a line break."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise ConfigError("buckets need the cloud extra: pip install 'tensorgate[cloud]'") from None

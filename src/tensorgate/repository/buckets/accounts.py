"""Makes a client for one bucket, from the credentials and settings that its cloud's own SDK would use.

Left to itself, obstore asks a metadata service when it finds no credentials. So every client made here is
told what to sign with, or not to sign.
"""

import os
import re
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from tensorgate.config.files import plain_copy, read_text
from tensorgate.errors import ConfigError, Unavailable
from tensorgate.repository.buckets.locations import BucketAddress

CONNECT_TIMEOUT = timedelta(seconds=3)
SILENCE_TIMEOUT = timedelta(seconds=5)
REQUEST_TIMEOUT = timedelta(minutes=5)
"""For one page of a listing, or one part of a file, while bytes keep coming."""
RETRIES = {
    "max_retries": 3,
    "retry_timeout": timedelta(seconds=4),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=1), "base": 2},
}

_AZURE = "AZURE_STORAGE_CONNECTION_STRING"
_ENDPOINT = re.compile(r"https?://(?:[\w.-]+|\[[0-9a-f:]+\])(?::\d{1,5})?(?:/[\w./-]*)?", re.ASCII | re.I)

Options = dict[str, Any]


def connect(address: BucketAddress) -> Any:
    """An obstore store. Nothing is sent to the bucket yet."""
    kind, settings = _KINDS[address.scheme]
    store = getattr(_library("obstore.store"), kind)
    with ExitStack() as copies:
        options = settings(address, copies)
        plain = (options.get("endpoint") or options.get("base_url") or "").lower().startswith("http://")
        client = _client_options(plain, options.pop("ca_bundle", None))
        try:
            return store(address.bucket, client_options=client, retry_config=RETRIES, **options)
        except Exception:  # the library's words may quote a key
            hint = HINTS[address.scheme]
            raise ConfigError(f"cannot use the settings for {address.url()!r}; {hint}") from None


def _client_options(plain_http: bool, ca_bundle: str | None) -> Options:
    client: Options = {
        "allow_http": plain_http,
        "connect_timeout": CONNECT_TIMEOUT,
        "read_timeout": SILENCE_TIMEOUT,
        "timeout": REQUEST_TIMEOUT,
    }
    secure, plain = _variable("https_proxy", "HTTPS_PROXY"), _variable("http_proxy", "HTTP_PROXY")
    if proxy := (plain_http and plain) or secure or plain:
        client |= {"proxy_url": proxy, "proxy_excludes": _variable("no_proxy", "NO_PROXY")}
    if not plain_http and (name := ca_bundle or _variable("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")):
        files = Path(name).glob("*.[0-9]") if Path(name).is_dir() else [Path(name)]  # as OpenSSL names them
        client["root_certificate"] = "\n".join(read_text(file, errors="ignore") for file in files)
        if "CERTIFICATE-----" not in client["root_certificate"]:
            raise ConfigError(f"the CA bundle {name!r} holds no certificate in PEM form")
    return client


def _s3_options(address: BucketAddress, copies: ExitStack) -> Options:
    if bool(_variable("AWS_ACCESS_KEY_ID")) != bool(_variable("AWS_SECRET_ACCESS_KEY")):
        raise ConfigError("set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither")
    session = _library("botocore.session").Session()
    profile = _variable("AWS_DEFAULT_PROFILE", "AWS_PROFILE")
    who = f"AWS_PROFILE {profile!r}" if profile else "the default AWS profile or role"
    instance_role = _variable("AWS_EC2_METADATA_DISABLED").lower() == "false"
    # A profile that is given to the session itself would win over keys in the environment.
    settings = session.get_component("config_store")
    settings.set_config_variable("profile", profile or None)
    for name in ("config_file", "credentials_file"):
        if file := _readable(session.get_config_variable(name)):
            settings.set_config_variable(name, copies.enter_context(plain_copy(file)))
    try:
        region = _variable("AWS_REGION", "AWS_DEFAULT_REGION") or session.get_config_variable("region")
        settings.set_config_variable("region", region or "us-east-1")
        if not instance_role:
            session.get_component("credential_provider").remove("iam-role")
        if credentials := session.get_credentials():
            credentials.get_frozen_credentials()  # a role is assumed here, where a failure can be explained
    except Exception as error:  # its words may quote the output of a credential process
        raise Unavailable(f"cannot get credentials for {who} ({type(error).__name__})") from None
    if not credentials and (profile or instance_role):
        raise Unavailable(
            f"{who} has no credentials; add them, or set AWS_EC2_METADATA_DISABLED=false for an instance role"
        )
    options = _aws_signing(credentials) if credentials else _anonymous()
    return options | _s3_endpoint(session, address) | {"ca_bundle": session.get_config_variable("ca_bundle")}


def _s3_endpoint(session: Any, address: BucketAddress) -> Options:
    setting = session.get_config_variable
    named = _variable("S3_ENDPOINT") or address.host
    if not named and not setting("ignore_configured_endpoint_urls"):
        named = _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")  # the SDK would refuse a bare host:port
    try:
        url = named or session.create_client("s3").meta.endpoint_url
    except Exception as error:  # its words may quote a password in the URL
        raise ConfigError(f"the AWS region or endpoint is malformed ({type(error).__name__})") from None
    url = _endpoint(url, "the S3 endpoint")
    options: Options = {"region": setting("region")}
    if (setting("s3") or {}).get("addressing_style") == "virtual" or (
        setting("use_fips_endpoint") and not named
    ):
        url, options["virtual_hosted_style_request"] = url.replace("://", f"://{address.bucket}.", 1), True
    return options | {"endpoint": url, "aws_endpoint_url_s3": url}  # or obstore lets AWS_ENDPOINT_URL_S3 win


def _aws_signing(credentials: Any) -> Options:
    def current() -> Options:
        frozen = credentials.get_frozen_credentials()
        key, secret, token = (
            (text or "").strip() for text in (frozen.access_key, frozen.secret_key, frozen.token)
        )
        if not re.fullmatch(r"[ -~]*", key + token):  # they go into headers
            raise ConfigError(
                "the AWS access key or session token holds a line break or a non-ASCII character"
            )
        renewal = datetime.now(UTC) + timedelta(minutes=9)  # the SDK renews keys with under 10 minutes left
        return {
            "access_key_id": key,
            "secret_access_key": secret,
            "token": token or None,
            "expires_at": renewal,
        }

    current()  # later, obstore would hide the reason for a refusal
    return {"credential_provider": current}


def _gcs_options(_: BucketAddress, copies: ExitStack) -> Options:
    emulator, file = _variable("STORAGE_EMULATOR_HOST"), _variable("GOOGLE_APPLICATION_CREDENTIALS")
    login = f"{_variable('CLOUDSDK_CONFIG') or '~/.config/gcloud'}/application_default_credentials.json"
    key = Path(file) if file else None if emulator else _readable(login)
    options = {"application_credentials": copies.enter_context(plain_copy(key))} if key else _anonymous()
    if emulator:
        options["base_url"] = _endpoint(emulator, "STORAGE_EMULATOR_HOST")
    return options


def _azure_options(_address: BucketAddress, _copies: ExitStack) -> Options:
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


_KINDS = {
    "s3": ("S3Store", _s3_options),
    "gs": ("GCSStore", _gcs_options),
    "az": ("AzureStore", _azure_options),
}
HINTS = {
    "s3": "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the AWS profile, and AWS_REGION",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or gcloud's login, must be the key of a service account or a user",
    "az": f"check {_AZURE}",
}


def _readable(name: str) -> Path | None:
    """A file of settings that the user may not have. Some users have no home, which pathlib raises for."""
    path = os.path.expanduser(os.path.expandvars(name))  # noqa: PTH111
    return Path(path) if os.access(path, os.R_OK) else None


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

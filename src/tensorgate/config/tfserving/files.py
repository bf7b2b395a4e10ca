"""Reading TensorFlow Serving's files, and the two that concern the server itself."""

from pathlib import Path
from typing import Any

from tensorgate.config import pbtxt
from tensorgate.config.files import MAX_PBTXT_BYTES, read_at_most
from tensorgate.config.server import MetricsSettings, Tls
from tensorgate.core.protos import schema
from tensorgate.errors import ConfigError, brief

METRICS_PATH = "/monitoring/prometheus/metrics"

_UNSUPPORTED = {
    "custom_model_config": "list the models in model_config_list",
    "log_collector_config": "requests are not logged, so remove logging_config",
    "sampling_config": "requests are not logged, so remove logging_config",
}


def read_bytes(file: Path) -> bytes:
    try:
        return read_at_most(file, MAX_PBTXT_BYTES)
    except OSError as error:
        raise ConfigError(f"cannot read {str(file)!r}: {error.strerror}") from None


def read_message(kind: str, file: Path) -> Any:
    return pbtxt.parse(getattr(schema("tfserving"), kind), read_bytes(file), str(file), _UNSUPPORTED)


def read_monitoring(file: Path) -> MetricsSettings:
    prometheus = read_message("MonitoringConfig", file).prometheus_config
    path = prometheus.path or METRICS_PATH
    if not path.startswith("/"):
        raise ConfigError(f"{str(file)!r}: the path {brief(path)} must begin with a slash")
    return MetricsSettings(path if prometheus.enable else None, tfserving=True)


def read_ssl(file: Path) -> Tls:
    config = read_message("SSLConfig", file)
    for field in ("server_key", "server_cert", *(["custom_ca"] if config.client_verify else [])):
        if "-----BEGIN" not in getattr(config, field):
            raise ConfigError(f"{str(file)!r}: {field} must hold the text of a PEM file, not its path")
    client_ca = config.custom_ca.encode() if config.client_verify else None
    return Tls(config.server_cert.encode(), config.server_key.encode(), client_ca)

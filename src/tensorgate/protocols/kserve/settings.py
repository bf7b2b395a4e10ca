"""Triton's log and trace settings, as plain documents for both transports."""

import logging
from collections.abc import Mapping
from typing import Any

import msgspec

from tensorgate.config.server import ServerSettings
from tensorgate.core import logs
from tensorgate.core.metrics.sampling import Sampler, Sampling, TraceFile
from tensorgate.core.servable import Call
from tensorgate.engine import ServerCore
from tensorgate.errors import FailedPrecondition, InvalidArgument, PermissionDenied, Unimplemented, brief
from tensorgate.isolation.supervisor import share_log_levels
from tensorgate.protocols.endpoints import NEEDS_ADMIN_KEY

log = logging.getLogger(__name__)

Document = dict[str, Any]

_NUMBERS = {"trace_rate": ("rate", 1), "trace_count": ("left", -1), "log_frequency": ("per_file", 0)}
"""The field of `Sampling` that each stands for, and its lowest value."""


class Settings:
    """Each call makes its changes, if it has any, and answers with the settings as they then are.

    To read them is a client's call, and to change them an admin call.
    """

    def __init__(self, engine: ServerCore, settings: ServerSettings) -> None:
        self._engine = engine
        self._settings = settings

    def logging(self, changes: Mapping[str, Any], call: Call) -> Document:
        if changes:
            self._check_may_change(changes, "log_file", call)
            try:
                wanted = msgspec.convert(
                    msgspec.structs.asdict(logs.current()) | dict(changes), logs.LogSettings
                )
            except msgspec.ValidationError as error:
                raise InvalidArgument(f"the log settings are not valid: {brief(str(error), 200)}") from None
            log.warning("a client changes the log settings: %s", dict(changes))
            logs.apply(wanted)
            share_log_levels()
        return {"log_file": logs.file_name(), **msgspec.structs.asdict(logs.current())}

    def tracing(self, model: str, changes: Mapping[str, Any], call: Call) -> Document:
        """For one model, or with no name for the server. A value of None undoes an earlier change."""
        if model and model not in self._engine.catalog.entries:
            raise InvalidArgument(f"Request for unknown model : {brief(model)}")
        sampler = self._engine.observer if isinstance(self._engine.observer, Sampler) else None
        if changes:
            self._check_may_change(changes, "trace_file", call)
            fields = dict(_field(key, value) for key, value in changes.items())
            if sampler:
                sampler.update(model, fields)
            elif any(value for field, value in fields.items() if field == "on" or "on" not in fields):
                raise FailedPrecondition(
                    "traces have nowhere to go; start the server with OTEL_EXPORTER_OTLP_ENDPOINT set, "
                    "or `tensorgate triton` with --trace-config triton,file=FILE"
                )
        now = sampler.settings(model) if sampler else Sampling()
        file = sampler.sink.path if sampler and isinstance(sampler.sink, TraceFile) else ""
        return {
            "trace_level": ["TIMESTAMPS" if now.on else "OFF"],
            **{key: str(getattr(now, field)) for key, (field, _) in _NUMBERS.items()},
            "trace_file": str(file),
            "trace_mode": "opentelemetry" if sampler and not file else "triton",
        }

    def _check_may_change(self, changes: Mapping[str, Any], file_key: str, call: Call) -> None:
        keys = self._settings.keys
        if not (call.admin or (keys.open_admin and not keys.admin)):
            with_key = "changing a setting needs the admin key, as 'Authorization: Bearer KEY'"
            raise PermissionDenied(with_key if keys.admin else NEEDS_ADMIN_KEY)
        if file_key in changes:
            raise Unimplemented(
                f"{file_key.replace('_', ' ')} location can not be updated through network protocol; "
                "give it on the command line"
            )
        if self._settings.one_of_several:
            raise Unimplemented(
                "under --workers a call would change only one worker; restart with the setting"
            )


def _field(key: str, value: Any) -> tuple[str, int | None]:
    if key == "trace_level":
        if value not in (None, ["OFF"], ["TIMESTAMPS"]):
            raise InvalidArgument(f"trace_level is {brief(value)}; expected ['OFF'] or ['TIMESTAMPS']")
        return "on", value and value == ["TIMESTAMPS"]
    if key not in _NUMBERS:
        raise InvalidArgument(f"{brief(key)} cannot be set; expected one of {['trace_level', *_NUMBERS]}")
    field, low = _NUMBERS[key]
    if value is None:
        return field, None
    text = str(value)
    if not (len(text) <= 10 and text.isascii() and text.removeprefix("-").isdecimal() and int(text) >= low):
        raise InvalidArgument(f"{key} is {brief(value)}; expected a whole number, {low} or more")
    return field, int(text)

"""What a request's version text and parameters ask for, whichever transport brought them."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from tensorgate.core.servable import Call, Parameter, SequenceStep
from tensorgate.errors import InvalidArgument, brief

T = TypeVar("T", bool, int, str)
Parameters = Mapping[str, Parameter]

_VERSION = re.compile(r"-?[0-9]{1,19}")
_KINDS = {bool: "true or false", int: "an integer from 0 to 2^64-1", str: "a string"}


def parse_version(text: str) -> int | str | None:
    """A number, or a label."""
    if not text:
        return None
    if text[0].isalpha():
        return text
    if not _VERSION.fullmatch(text) or int(text) >= 2**63:
        raise InvalidArgument(f"version {brief(text)} is not a 64-bit integer; leave it empty for the latest")
    return int(text)


def option(parameters: Mapping[str, Any], key: str, default: T) -> T:
    """A parameter, which must have the type of its default."""
    value = parameters.get(key, default)
    if type(value) is not type(default) or (type(value) is int and not 0 <= value < 2**64):
        raise InvalidArgument(f"parameter {key!r} is {brief(value)}; expected {_KINDS[type(default)]}")
    return value


def apply_parameters(parameters: Parameters, call: Call) -> None:
    call.parameters = parameters
    call.priority = option(parameters, "priority", 0)
    call.signature = option(parameters, "signature_name", call.signature)
    if microseconds := option(parameters, "timeout", 0):
        deadline = call.began + microseconds / 1e6
        call.deadline = min(deadline, call.deadline or deadline)

    sequence_id: int | str
    if isinstance(parameters.get("sequence_id"), str):
        sequence_id = option(parameters, "sequence_id", "")
    else:
        sequence_id = option(parameters, "sequence_id", 0)
    start, end = option(parameters, "sequence_start", False), option(parameters, "sequence_end", False)
    if sequence_id or start or end:
        call.sequence = SequenceStep(sequence_id or 0, start, end)

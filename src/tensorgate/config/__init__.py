"""Files and flags in, frozen settings out."""

from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

S = TypeVar("S", bound=Struct)


def overlaid(usual: S, /, **given: Any) -> S:
    """`usual`, but for the values that are given. None stands for a key that a file leaves out."""
    return replace(usual, **{key: value for key, value in given.items() if value is not None})

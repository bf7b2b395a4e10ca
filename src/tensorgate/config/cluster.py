"""How a servable runs on a Ray cluster."""

from typing import Annotated, Self

from msgspec import Meta, Struct
from msgspec.structs import asdict

from tensorgate.config import overlaid

MAX_REPLICAS = 10_000
MAX_RETRIES = 10

_Amount = Annotated[float, Meta(ge=0, le=1e6)]
_Seconds = Annotated[float, Meta(ge=0, le=1e6)]


class Placement(Struct, frozen=True, kw_only=True):
    """Replicas, resources and autoscaling. Read only with --ray. Flags stand in for keys that are absent."""

    replicas: Annotated[int, Meta(ge=0, le=MAX_REPLICAS)] | None = None
    """With `max_replicas`, the fewest."""
    max_replicas: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)] | None = None
    target_ongoing: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    """The calls for each replica that autoscaling aims at."""
    upscale_seconds: _Seconds | None = None
    downscale_seconds: _Seconds | None = None
    max_ongoing: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    """The calls and streams that one replica takes at once."""
    max_per_node: Annotated[int, Meta(ge=1, le=100)] | None = None
    cpus: _Amount | None = None
    gpus: _Amount | None = None
    memory_bytes: Annotated[int, Meta(ge=1, le=2**50)] | None = None
    resources: dict[str, _Amount] | None = None
    retries: Annotated[int, Meta(ge=0, le=MAX_RETRIES)] | None = None
    """How often a call is sent again when its replica dies."""
    in_front: bool | None = None
    """Run it in the process that takes the requests, with no replicas."""

    def over(self, usual: Self) -> Self:
        """`usual`, but for what this one states."""
        return overlaid(usual, **asdict(self))

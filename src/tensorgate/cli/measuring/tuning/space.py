"""The settings that are tried."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

MAX_DIVISIONS = 4


@dataclass(frozen=True, slots=True)
class Settings:
    """Changes to a model's entry in config.json. With none, it is the default."""

    runtime: str | None = None
    slots: int | None = None
    threads: int | None = None
    max_rows: int | None = None
    """1 turns batching off."""
    lower_precision: bool = False

    def keys(self) -> dict[str, Any]:
        keys = {
            "runtime": self.runtime,
            "nireq": self.slots,
            "threads": self.threads,
            "batching": "off" if self.max_rows == 1 else self.max_rows and {"max_size": self.max_rows},
            "full_precision": False if self.lower_precision else None,
        }
        return {key: value for key, value in keys.items() if value is not None}

    def __str__(self) -> str:
        words = [f"{self.runtime} {self.slots} x {self.threads}" if self.runtime else "default"]
        if self.max_rows:
            words.append("unbatched" if self.max_rows == 1 else f"up to {self.max_rows} rows")
        return ", ".join(words + ["lower precision"] * self.lower_precision)


DEFAULT = Settings()


def layouts(runtimes: Sequence[str], cores: int, lower_precision: bool) -> list[Settings]:
    """The default, then each runtime with each division of the cores into runs at once and threads a run."""
    divisors = [threads for threads in range(1, cores + 1) if cores % threads == 0]
    spread = (round(step * (len(divisors) - 1) / (MAX_DIVISIONS - 1)) for step in range(MAX_DIVISIONS))
    counts = sorted({divisors[index] for index in spread})
    found = [Settings(runtime, cores // threads, threads) for runtime in runtimes for threads in counts]
    if lower_precision:
        found += [replace(each, lower_precision=True) for each in found if each.runtime == "openvino"]
    return [DEFAULT, *found]


def batch_limits(layout: Settings, in_flight: int, rows: int) -> list[Settings]:
    """No batching, a slot's whole share of the calls in flight, and a quarter of that. A call has `rows`."""
    share = in_flight // (layout.slots or 1)
    calls = sorted({count for count in (share // 4, share) if count > 1})
    return [replace(layout, max_rows=limit) for limit in (1, *(count * rows for count in calls))]

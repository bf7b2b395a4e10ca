"""One soak from start to end: mixed load under every fault at once, then overload, then restarts."""

import asyncio
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

from soak.faults import Faults
from soak.ledger import Ledger, Outcome
from soak.load import mixed_load
from soak.overload import Overload, measure_overload
from soak.rude import RudeClients
from soak.server import Usage, serving
from soak.site import Site
from soak.store import Store
from tests.support.hub_models import SMOLLM2, pulled

LEAST_RATE = 1000
"""The mixed load goes on until it has its answers, unless they come slower than this many a second."""
RESTARTED_S = 3.0
"""Of load on a restarted server, whose ledger would show a version that was rolled back or held."""

Fault = Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class Plan:
    seconds: float = 240
    """Of mixed load, at least. It also goes on until every fault has happened."""
    requests: int = 1_000_000
    peak_s: float = 10
    flood_s: float = 20
    text: bool = True
    """Whether to serve a language model too, which has to be downloaded and converted once."""
    measures: bool = True
    """Whether to judge rates and resources, which takes a quiet machine."""
    server_flags: Sequence[str] = ()


SHORT = Plan(seconds=10, requests=1000, peak_s=1, flood_s=1.5, text=False, measures=False)


@dataclass
class Record:
    ledger: Ledger = field(default_factory=Ledger)
    faults: Counter[str] = field(default_factory=Counter)
    """How often each was seen through to its end."""
    mishaps: list[str] = field(default_factory=list)
    """Faults that the server did not show or did not recover from."""
    usage: list[Usage | None] = field(default_factory=list)
    """Once a second, under mixed load."""
    overload: Overload | None = None
    mixed_s: float = 0.0
    small_disk: bool = False
    log: list[str] = field(default_factory=list)
    exit_code: int | None = None


async def soak(plan: Plan, folder: Path) -> Record:
    record, store = Record(), Store()
    async with await store.start():
        site = Site(folder, store, pulled(SMOLLM2) if plan.text else None)
        async with serving(site, plan.server_flags) as server:
            record.small_disk, faults = bool(server.small_disk), Faults(site, server, record.ledger)
            async with mixed_load(server, record.ledger):
                await _under_faults(plan, faults, record)
                if not record.mishaps:
                    await faults.roll_back_and_hold()
            if server.process.returncode is None:
                record.overload = await measure_overload(
                    server.port, record.ledger, plan.peak_s, plan.flood_s
                )
        record.log, record.exit_code = server.log, server.process.returncode
        for ending in ("SIGTERM", "SIGKILL") if not record.mishaps else ():
            async with serving(site, plan.server_flags) as server:
                async with mixed_load(server, record.ledger):
                    await asyncio.sleep(RESTARTED_S)
                server.process.kill()
            record.log += server.log
            record.faults[f"restart after {ending}"] += 1
    return record


def _cycles(faults: Faults, rude: RudeClients) -> list[tuple[float, list[Fault]]]:
    """The cycles run side by side. Each has its faults in turn, with this pause after each round."""
    versions = [
        faults.swap_version,
        faults.publish_a_version_that_gives_nan,
        faults.copy_half_a_version,
        faults.publish_a_corrupt_version,
        faults.corrupt_the_serving_version,
        faults.delete_the_serving_version,
    ]
    deadly = [
        rude.send_a_request_that_traps,
        rude.send_a_request_that_never_ends,
        rude.send_a_request_that_takes_all_memory,
        rude.send_a_request_that_crashes_code,
    ]
    return [
        (2, versions),
        (4, [faults.break_the_config]),
        (20, [faults.kill_a_runner, faults.swap_isolated_version]),
        (30, deadly),
        (20, [rude.cancel_in_a_storm]),
        (4, [faults.fill_the_cache_disk, faults.take_the_store_away]),
        (3, [rude.vanish_while_sending, rude.vanish_while_waiting, rude.cancel_grpc_calls]),
        (0, [rude.stall_while_sending, rude.stall_while_reading, rude.trickle_bytes]),
    ]


async def _under_faults(plan: Plan, faults: Faults, record: Record) -> None:
    began, enough, server = monotonic(), asyncio.Event(), faults.server

    async def cycle(pause_s: float, kinds: list[Fault]) -> None:
        names = [fault.__name__.replace("_", " ") for fault in kinds]
        record.faults.update(dict.fromkeys(names, 0))
        while True:
            for name, fault in zip(names, kinds, strict=True):
                if enough.is_set() and record.faults[name]:
                    return
                try:
                    await fault()
                except Exception as error:
                    record.mishaps.append(f"{name}: {error!r}")
                    return
                record.faults[name] += 1
            await asyncio.wait([stopping], timeout=pause_s)

    def done() -> bool:
        elapsed = monotonic() - began
        sent_all = (
            record.ledger.total(Outcome.RIGHT) >= plan.requests
            or elapsed > plan.seconds + plan.requests / LEAST_RATE
        )
        return elapsed >= plan.seconds and sent_all

    async with asyncio.TaskGroup() as tasks:
        stopping = tasks.create_task(enough.wait())
        for pause_s, kinds in _cycles(faults, RudeClients(server, record.ledger)):
            tasks.create_task(cycle(pause_s, kinds))
        await asyncio.sleep(1)
        while not (done() or record.mishaps or server.process.returncode is not None):
            record.usage.append(server.usage())
            if len(record.usage) % 60 == 0:
                print(f"{record.ledger.total(Outcome.RIGHT):,} right answers so far", file=sys.stderr)
            await asyncio.sleep(1)
        enough.set()
    record.mixed_s = monotonic() - began

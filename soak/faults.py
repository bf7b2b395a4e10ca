"""Faults of files, processes and the store. Each returns once the server has shown it, and has recovered."""

import asyncio
import errno
import itertools
import random
import re
import shutil
from collections.abc import Callable
from time import monotonic

from soak import models
from soak.ledger import PATIENCE_S, Ledger
from soak.server import POLL_S, Server
from soak.site import PADDING, Site

AGREEING_PER_WORKER = 20

Index = dict[int, dict[str, str]]


class Faults:
    def __init__(self, site: Site, server: Server, ledger: Ledger) -> None:
        self._site = site
        self.server = server
        self._ledger = ledger
        self._versions = itertools.count(2)
        self._good = {"swapped": [1], "isolated": [1]}
        """The sound versions on disk."""
        self._optional = False

    async def swap_version(self, model: str = "swapped") -> None:
        version = next(self._versions)
        self._ledger.allow(model, version)
        self._site.publish(model, version, models.adder(model, version))
        await self._adopt(model, version)

    async def swap_isolated_version(self) -> None:
        await self.swap_version("isolated")

    async def copy_half_a_version(self) -> None:
        version = next(self._versions)
        content = models.adder("swapped", version, PADDING)
        self._site.publish("swapped", version, content[: len(content) // 2])
        await self._refused("swapped", version)
        self._ledger.allow("swapped", version)
        with self._site.file("swapped", version).open("ab") as file:
            file.write(content[len(content) // 2 :])
        await self._adopt("swapped", version)

    async def publish_a_corrupt_version(self) -> None:
        await self._offer_bad(random.Random(0).randbytes(4096))

    async def publish_a_version_that_gives_nan(self) -> None:
        await self._offer_bad(models.spoiled(), "held back")

    async def corrupt_the_serving_version(self) -> None:
        version = self._good["swapped"][-1]
        file = self._site.file("swapped", version)
        content = file.read_bytes()
        file.write_bytes(content[::-1])
        await self._until("swapped", lambda index: index[version]["reason"])
        file.write_bytes(content)
        await self._until("swapped", lambda index: not index[version]["reason"])

    async def delete_the_serving_version(self) -> None:
        below, top = self._good["swapped"]
        self._ledger.allow("swapped", below)
        self._delete("swapped", top)
        self._good["swapped"].pop()
        await self._serving("swapped", below)

    async def break_the_config(self) -> None:
        """The mended file adds or drops a model, which shows that it was read."""
        config, seen = self._site.config, len(self.server.log)
        config.write_bytes(config.read_bytes()[:-40])
        await self.server.logged(f"ERROR.*{re.escape(config.name)}", seen)
        self._optional = not self._optional
        self._site.configure(self._optional)
        await self._until("optional", lambda index: bool(_ready(index)) == self._optional)

    async def kill_a_runner(self) -> None:
        """Its calls are run again, so none may fail."""
        started = r"model 'isolated' is running in process (\d+)"
        pid, seen = int(re.findall(started, "".join(self.server.log))[-1]), len(self.server.log)
        [child] = [child for child in self.server.children() if child.pid == pid]
        child.kill()
        await self.server.logged(started, seen)
        await self._until("isolated", _ready)

    async def roll_back_and_hold(self) -> None:
        """Leaves two versions on disk above the serving one. Neither may answer again, whatever happens."""
        good, bad = self._good["swapped"][-1], next(self._versions)
        self._ledger.allow("swapped", bad)
        self._site.publish("swapped", bad, models.adder("swapped", bad))
        await self._serving("swapped", bad)
        self._ledger.allow("swapped", good)
        await self.server.post("/v2/rollouts/swapped/rollback", to=good)
        await self._serving("swapped", good)
        self._site.publish("swapped", held := next(self._versions), models.spoiled())
        await self._refused("swapped", held, "held back")

    async def take_the_store_away(self) -> None:
        self._site.store.away = True
        await self._until(
            "remote", lambda index: any("cannot reach" in row["reason"] for row in index.values())
        )
        version = self._upload()
        self._site.store.away = False
        await self._serving("remote", version)

    async def fill_the_cache_disk(self) -> None:
        """Where no small disk can be mounted, the store lists a version too large for the real one."""
        await self._serving("remote", self._upload())  # so that no copy that retires makes room enough
        store, disk, version = self._site.store, self.server.small_disk, self._upload(8 * PADDING)
        if disk:
            try:
                (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free + 2 * PADDING))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
        else:
            store.listed_sizes[self._site.key(version)] = 2**60
        await self._refused("remote", version, "make room|No space")
        if disk:
            (disk / "filler").unlink()
        store.listed_sizes.clear()
        await self._serving("remote", version)

    def _upload(self, size: int = PADDING) -> int:
        version = next(self._versions)
        self._ledger.allow("remote", version)
        self._site.store.objects = {self._site.key(version): models.adder("remote", version, size)}
        return version

    async def _offer_bad(self, content: bytes, reason: str = ".") -> None:
        version = next(self._versions)
        self._site.publish("swapped", version, content)
        await self._refused("swapped", version, reason)
        self._delete("swapped", version)

    async def _adopt(self, model: str, version: int) -> None:
        await self._serving(model, version)
        *older, previous = self._good[model]
        for old in older:
            self._delete(model, old)
        self._good[model] = [previous, version]

    def _delete(self, model: str, version: int) -> None:
        shutil.rmtree(self._site.file(model, version).parent)

    async def _serving(self, model: str, version: int) -> None:
        await self._until(model, lambda index: _ready(index) == [version])
        self._ledger.allow_only(model, version)

    async def _refused(self, model: str, version: int, reason: str = ".") -> None:
        def refused(index: Index) -> object:
            row = index.get(version)
            return row and row["state"] == "UNAVAILABLE" and re.search(reason, row["reason"])

        await self._until(model, refused)

    async def _until(self, model: str, condition: Callable[[Index], object]) -> None:
        """Workers change one by one, so enough new connections to have reached them all must agree."""
        give_up, agreeing = monotonic() + PATIENCE_S, 0
        while agreeing < 1 + AGREEING_PER_WORKER * (self.server.workers - 1):
            if condition(index := await self.server.index(model)):
                agreeing += 1
            elif monotonic() > give_up:
                raise TimeoutError(f"the index ends with {list(index.values())[-3:]}")
            else:
                agreeing = 0
                await asyncio.sleep(POLL_S)


def _ready(index: Index) -> list[int]:
    return [version for version, row in index.items() if row["state"] == "READY"]

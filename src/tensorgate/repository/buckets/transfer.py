"""Copies objects into a local folder, several parts at a time."""

import shutil
from collections import deque
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tensorgate.errors import Unavailable
from tensorgate.repository.buckets.bucket import Bucket, Object
from tensorgate.repository.buckets.locations import Key

PART_BYTES = 8 << 20
PARTS_AT_ONCE = 8


def download(bucket: Bucket, objects: Collection[Object], base: Key, folder: Path) -> None:
    """`folder` takes the place of `base` in each key. Raises unless every byte is as it was listed."""
    needed, free = sum(item.size for item in objects), shutil.disk_usage(folder).free
    if needed > free:
        raise Unavailable(
            f"{bucket.address.url(base)!r} needs {needed:,} bytes, and {str(folder.parent)!r} has "
            f"{free:,} free; make room, or set TMPDIR"
        )

    def copy(item: Object, start: int, path: Path) -> None:
        with path.open("r+b") as file:
            file.seek(start)
            file.writelines(bucket.read(item, start, min(start + PART_BYTES, item.size)))

    # Nothing queues behind the running parts, so a failure or an exit waits only for those.
    running: deque[Future[None]] = deque()
    with ThreadPoolExecutor(PARTS_AT_ONCE, "tensorgate-download") as pool:
        for item in objects:
            path = folder.joinpath(*item.key[len(base) :])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(exist_ok=False)  # on a disk that ignores case, two keys may name one file
            for start in range(0, item.size, PART_BYTES):
                if len(running) == PARTS_AT_ONCE:
                    running.popleft().result()
                running.append(pool.submit(copy, item, start, path))
        for future in running:
            future.result()

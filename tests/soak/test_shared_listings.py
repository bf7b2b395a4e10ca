"""Workers, and loads that overlap, ask for one bucket's listing from several threads."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tensorgate.repository.buckets import listings
from tensorgate.repository.buckets.bucket import Object
from tensorgate.repository.buckets.locations import parse
from tests.support.server import PATIENCE_S

MODEL = Object(("m", "model.onnx"), 1, "etag", None)


class HeldBucket:
    address = parse("s3://bucket")[0]

    def __init__(self):
        self.listings = 0
        self.answer = threading.Event()

    def below(self, key):
        self.listings += 1
        assert self.answer.wait(PATIENCE_S)
        return [MODEL]


@pytest.mark.parametrize("expires", [False, True])
def test_everyone_who_asks_during_the_first_listing_gets_it(monkeypatch, expires):
    bucket, waiting = HeldBucket(), threading.Semaphore(0)
    monkeypatch.setattr(listings, "wait", lambda *given: waiting.release() or wait(*given))
    watch = listings.CachedListing(bucket, ("m",))
    with ThreadPoolExecutor(4) as pool:
        tops = [pool.submit(watch.top) for _ in range(4)]
        assert all(waiting.acquire(timeout=PATIENCE_S) for _ in tops)
        if expires:
            watch.expire()
        bucket.answer.set()
        assert [top.result() for top in tops] == [{"m": {"model.onnx": MODEL}}] * 4
    assert bucket.listings == 1 + expires

import asyncio
import gc
import os
import subprocess
import sys
from contextlib import aclosing, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorgate import errors
from tensorgate.core.tensors import BYTES, DTYPES
from tensorgate.isolation.link import SMALL_ITEM_BYTES, SMALL_ITEMS_AS_ONE, WINDOW
from tensorgate.isolation.supervisor import Backoff, Supervisor
from tests.support.residents import Echo, Parent
from tests.support.server import eventually


@pytest.fixture(scope="module")
def link():
    reports = []
    supervisor = Supervisor(
        "echo", partial(Echo, "hello"), 60, partial(nullcontext, Parent()), reports.append
    )
    assert reports[0] == "hello"
    yield supervisor.link
    supervisor.close()


@st.composite
def arrays(draw):
    dtype = draw(st.sampled_from(list(DTYPES.values())))
    size = draw(st.sampled_from([0, 1, 1000, 16383, 16384, 40_001]))
    numbers = np.random.default_rng(draw(st.integers(0, 9))).integers(0, 100, (size, 2))
    array = numbers.astype("S").astype(BYTES) if dtype == BYTES else numbers.astype(dtype)
    return draw(st.sampled_from([lambda a: a, lambda a: a.T, lambda a: a[::2]]))(array)


@settings(max_examples=40)
@given(st.lists(st.lists(arrays(), max_size=3), max_size=4))
def test_concurrent_calls_of_any_size_each_get_their_own_arrays(link, calls):
    async def everything():
        return await asyncio.gather(*(link.call(Echo.echo, call) for call in calls))

    for sent, received in zip(calls, asyncio.run(everything()), strict=True):
        for original, copy in zip(sent, received, strict=True):
            assert (copy.dtype, copy.shape, copy.flags.aligned) == (original.dtype, original.shape, True)
            assert np.array_equal(copy, original)


def test_a_burst_larger_than_the_sockets_buffer_arrives_whole(link):
    sent = [os.urandom(number * 37 % 40_000) for number in range(1500)]

    async def burst():
        return await asyncio.gather(*(link.call(Echo.echo, data) for data in sent))

    assert asyncio.run(burst()) == sent


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_shared_memory_takes_no_descriptors_and_goes_with_its_arrays(link):
    def mappings(pid):
        gc.collect()
        return Path(f"/proc/{pid}/maps").read_text().count("memfd:tensorgate")

    child, descriptors = link.call_blocking(Echo.pid), psutil.Process().num_fds()
    before = mappings("self")
    held = [link.call_blocking(Echo.echo, np.full(100_000, number)) for number in range(50)]
    assert mappings("self") == before + 50
    assert psutil.Process().num_fds() <= descriptors + 2
    assert [array[-1] for array in held] == list(range(50))
    del held
    eventually(lambda: (mappings("self"), mappings(child)) == (before, 0))


@pytest.mark.parametrize("kind", errors.Error.__subclasses__())
def test_errors_keep_their_class(link, kind):
    with pytest.raises(kind, match=r"^why$") as raised:
        link.call_blocking(Echo.fail, kind("why"))
    assert raised.type is kind


def test_an_error_keeps_a_code_of_its_own(link):
    error = errors.Error("why")
    error.code = errors.Code.OUT_OF_RANGE
    with pytest.raises(errors.Error) as raised:
        link.call_blocking(Echo.fail, error)
    assert raised.value.code is errors.Code.OUT_OF_RANGE


def test_a_result_that_cannot_cross_fails_only_its_call(link):
    with pytest.raises(errors.Internal, match="local object"):
        link.call_blocking(Echo.unpicklable)
    assert link.call_blocking(Echo.ask_parent, 21) == 42


def test_a_method_may_be_given_by_its_name(link):
    async def source():
        yield 2

    async def both():
        return await link.call("echo", 1), [item async for item in link.stream("relay", source())]

    assert asyncio.run(both()) == (1, [2])


def test_cancelling_a_call_cancels_it_in_the_child(link):
    async def cancel():
        call = asyncio.create_task(link.call(Echo.forever))
        await link.call(Echo.until, "waiting")
        call.cancel()
        await link.call(Echo.until, "cancelled")
        assert call.cancelled()

    asyncio.run(cancel())


@pytest.mark.parametrize(("size", "window"), [(1, WINDOW * SMALL_ITEMS_AS_ONE), (SMALL_ITEM_BYTES, WINDOW)])
def test_a_slow_reader_holds_back_the_source_of_a_two_way_stream(link, size, window):
    made, sent = [], [number.to_bytes(size) for number in range(250)]

    async def source():
        for number, item in enumerate(sent):
            made.append(number)
            yield errors.InvalidArgument("one bad message") if number == 5 else item

    async def read():
        items = []
        async with aclosing(link.stream(Echo.relay, source())) as stream:
            async for item in stream:
                items.append(item)
                await link.call(Echo.echo, None)
                assert len(made) <= len(items) + 2 * window + 1
        return items

    items = asyncio.run(read())
    assert isinstance(items.pop(5), errors.InvalidArgument)
    assert items == sent[:5] + sent[6:]


def test_restarts_back_off_to_a_limit():
    backoff = Backoff()
    assert [backoff.after(1) for _ in range(9)] == [0, 0.5, 1, 2, 4, 8, 16, 30, 30]
    assert [backoff.after(served_s) for served_s in (61, 1)] == [0, 0.5]


def test_writing_to_a_dead_peer_spares_a_host_that_does_not_ignore_sigpipe():
    program = """if True:
        import signal, socket, threading
        from tensorgate.isolation.frames import Frame, FrameSocket
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        for size in (1, 100_000):
            ours, theirs = socket.socketpair()
            theirs.close()
            frames = FrameSocket(ours)
            frames.send(Frame(0, 0, [memoryview(bytes(size))]))
        for thread in set(threading.enumerate()) - {threading.main_thread()}:
            thread.join()
    """
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


def test_a_child_cannot_prompt_on_its_parents_terminal():
    code = (
        "import os, sys; from functools import partial; from tests.support.residents import Echo;"
        "from tensorgate.isolation.supervisor import Supervisor;"
        "os.login_tty(os.openpty()[1]); open('/dev/tty').close();"
        "child = Supervisor('echo', partial(Echo, ''), 60);"
        "os._exit(7 + child.link.call_blocking(Echo.has_terminal))"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 7


def test_a_pickle_that_lasts_until_the_exit_prints_nothing():
    """`-X dev` shows on every Python what 3.13 always shows."""
    command = [sys.executable, "-X", "dev", "-c", "import tensorgate.isolation.link"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""

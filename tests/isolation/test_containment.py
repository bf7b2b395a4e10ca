"""With no flags, a request that traps, spins or swells ends only itself."""

import asyncio
import itertools
import math
import os
import re
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from onnx import TensorProto, helper
from tritonclient.utils import InferenceServerException

from tensorgate.config.specs import ModelSpec
from tensorgate.core import footprint
from tensorgate.core.servable import Call, Runner
from tensorgate.engine import ServerCore
from tensorgate.engine.lease import run_unrecorded
from tensorgate.errors import Internal, Unavailable
from tensorgate.isolation import runner_host
from tensorgate.isolation.pipe import Pipe
from tests.isolation.test_graphs import GRAPH, HANDLER
from tests.support import models
from tests.support.handlers import handler, ints, streamed, text
from tests.support.models import FLOAT, onnx_model, write
from tests.support.ovms import ovms
from tests.support.server import PATIENCE_S, eventually, infer, serve, triton_inputs
from tests.support.tfserving import tfserving
from tests.support.toy_encoders import toy_embedder

INT64, INT32 = TensorProto.INT64, TensorProto.INT32
MIB = 2**20


def divide(kind=INT64):
    rows = (kind, ["n"])
    return onnx_model([helper.make_node("Div", ["a", "b"], ["y"])], {"a": rows, "b": rows}, {"y": rows})


def swell():
    """y = the largest of `count` copies of x"""
    nodes = [
        helper.make_node("Expand", ["x", "count"], ["copies"]),
        helper.make_node("ReduceMax", ["copies"], ["y"]),
    ]
    return onnx_model(nodes, {"x": (FLOAT, [1]), "count": (INT64, [1])}, {"y": (FLOAT, [1])})


def outer_sum():
    """Harmless on a few values, and the square of them in memory."""
    nodes = [helper.make_node("Add", ["x", "z"], ["all"]), helper.make_node("ReduceMax", ["all"], ["y"])]
    return onnx_model(nodes, {"x": (FLOAT, ["n", 1]), "z": (FLOAT, [1, "m"])}, {"y": (FLOAT, [1, 1])})


COUNTER = """
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    def predict(do: str, log: str = "") -> int:
        if log:
            with open(log, "a") as file: print(do, file=file)
        if do == "segfault": ctypes.string_at(0)
        while do == "spin": pass
        held = []
        while do == "swell": held.append(np.ones(2**21)); time.sleep(0.01)
        return os.getpid()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("contained")
    files = {"add": models.add(), "outer": outer_sum(), "swell": swell(), "slow": models.slow()}
    files |= {name: divide() for name in ("divide", "neighbour", "victim", "killed", "hasty")}
    for name, content in (files | {"divide32": divide(INT32)}).items():
        write(root / name / "1/model.onnx", content)
    handler(root / "code/1/model.py", COUNTER)
    with serve(root, "--threads", 2) as server:
        yield server


def call(server, model, **arrays):
    with server.client() as client:
        return infer(client, model, arrays).as_numpy("output" if model == "code" else "y")


def quotient(server, model, a, b):
    return int(call(server, model, a=ints(a), b=ints(b))[0])


def isolation(server, model):
    parameters = server.http.get(f"/v2/models/{model}/config").json()["parameters"]
    return parameters["isolation"]["string_value"]


def runners(server):
    return psutil.Process(server.process.pid).children()


def size(server):
    return sum(footprint.resident_bytes(each.pid) for each in runners(server))


def test_only_a_harmless_model_stays_in_the_server_and_the_others_share_a_process(server):
    assert isolation(server, "add").startswith("in the server")
    assert {isolation(server, name) for name in ("divide", "swell", "slow")} == {"a shared process"}
    assert isolation(server, "code") == "a process of its own"
    assert len(runners(server)) == 2


def test_a_harmless_model_leaves_the_server_for_a_request_that_makes_it_large(server):
    before = psutil.Process(server.process.pid).memory_info().rss
    for count in (3, 8000):
        values = np.arange(count, dtype=np.float32)
        assert call(server, "outer", x=values[:, None], z=values[None]) == 2 * (count - 1)
    assert psutil.Process(server.process.pid).memory_info().rss < before + 8000**2 * 4 / 2


@pytest.mark.parametrize(("model", "kind"), [("divide", np.int64), ("divide32", np.int32)])
def test_a_request_that_traps_is_refused_and_its_like_are_not_run_again(server, model, kind):
    deadly, lines = {"a": kind([np.iinfo(kind).min]), "b": kind([-1])}, len(server.lines)
    for _ in range(3):
        with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*crashes model.*signal 8"):
            call(server, model, **deadly)
    assert call(server, model, a=kind([42]), b=kind([-1])) == -42
    eventually(lambda: isolation(server, model) == "a process of its own")
    server.wait_for("such requests are refused", lines)
    assert sum("ERROR" in line for line in server.lines[lines:]) == 1


@pytest.mark.system
def test_nobody_else_fails_while_a_client_sends_one_deadly_request_after_another(server):
    done = threading.Event()

    def bystander(model, base):
        with server.client() as client:
            count = 0
            while not done.is_set():
                count += 1
                result = infer(client, model, {"a": ints(7 * (base + count)), "b": ints(7)})
                assert result.as_numpy("y") == base + count
            return count

    with ThreadPoolExecutor(6) as pool:
        counts = [
            pool.submit(bystander, model, n * 10**9) for n, model in enumerate(["victim", "neighbour"] * 3)
        ]
        try:
            for filler in range(2):
                with pytest.raises(InferenceServerException, match="crashes model 'victim'"):
                    call(server, "victim", a=ints(-(2**63), filler), b=ints(-1, 1))
        finally:
            done.set()
    assert all(count.result() for count in counts)


@pytest.mark.system
def test_a_deadly_client_that_waits_for_no_verdict_is_kept_from_the_neighbours_and_then_refused(server):
    def refused():
        with pytest.raises(InferenceServerException) as error:
            infer(client, "hasty", {"a": ints(-(2**63)), "b": ints(-1)}, client_timeout=next(waits))
        return "crashes model" in str(error.value)

    assert quotient(server, "hasty", 6, 3) == 2
    lines, waits = len(server.lines), (0.2 + n / 50 for n in itertools.count())
    with server.client() as client:
        eventually(refused)
    eventually(lambda: isolation(server, "hasty") == "a process of its own")
    server.wait_for("crashes model 'hasty'.*such requests are refused", lines)
    assert len(re.findall(r"ERROR.* and \d+ more died", "".join(server.lines[lines:]))) == 1


@pytest.mark.system
def test_a_text_that_crashes_an_encoder_fails_alone_and_moves_it_with_no_call_lost(tmp_path):
    trap = f"""
        table = Constant<value = int64[10] {{{"0, " * 9}{-(2**63)}}}>()
        minus = Constant<value = int64[1] {{-1}}>()
        picked = Gather(table, input_ids)
        quotient = Div(picked, minus)
        zeros = Cast<to = 1>(quotient)
        zero = Unsqueeze(zeros, last)
        vectors = Add(plain, zero)"""
    for name in ("victim", "neighbour"):
        toy_embedder(tmp_path / name, body=trap)
    done = threading.Event()

    def embed(model, words):
        return server.http.post("/v1/embeddings", json={"model": model, "input": words})

    def bystander(model):
        while not done.is_set():
            reply = embed(model, "a b")
            assert reply.json().get("data") == expected, f"{reply.text}\n{server.output}"

    with serve(tmp_path) as server, ThreadPoolExecutor(4) as pool:
        expected = embed("victim", "a b").json()["data"]
        bystanders = [pool.submit(bystander, model) for model in ["victim", "neighbour"] * 2]
        try:
            refusal = embed("victim", "f")
            eventually(lambda: isolation(server, "victim") == "a process of its own")
        finally:
            done.set()
        assert not any(each.result() for each in bystanders)
    assert refusal.status_code == 400
    assert "crashes model 'victim'" in refusal.text


def test_a_runner_that_is_killed_from_outside_costs_no_call(server):
    assert quotient(server, "killed", 6, 3) == 2
    for runner in runners(server):
        with suppress(psutil.NoSuchProcess):  # a quarantine may be ending
            if "onnxruntime models" in runner.cmdline():
                runner.kill()
    assert quotient(server, "killed", 6, 2) == 3
    assert isolation(server, "killed") == "a shared process"


def test_an_allocation_that_the_host_cannot_afford_is_refused(server):
    count = int(footprint.total_bytes() * 0.95) // 4
    with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
        call(server, "swell", x=np.float32([5]), count=ints(count))
    assert call(server, "swell", x=np.float32([5]), count=ints(3)) == 5
    side = np.zeros(math.isqrt(count), np.float32)
    with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
        call(server, "outer", x=side[:, None], z=side[None])
    assert call(server, "outer", x=side[:12000, None] + 1, z=side[None, :12000]) == 1


@pytest.mark.system
def test_the_memory_of_a_large_run_is_given_back(server):
    before = size(server)
    assert call(server, "swell", x=np.float32([5]), count=ints(200 * MIB)) == 5
    eventually(
        lambda: call(server, "swell", x=np.float32([1]), count=ints(3)) and size(server) < before + 200 * MIB
    )


def test_runs_that_nobody_waits_for_give_up_their_slots(server):
    def endless(_):
        with server.client() as client, pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            infer(client, "slow", {"x": np.float32([1]), "steps": np.int64(2**60)}, client_timeout=0.3)

    with ThreadPoolExecutor() as pool:
        list(pool.map(endless, range(2)))
    with server.client() as client:  # long before the limit on a run
        result = infer(client, "slow", {"x": np.float32([4]), "steps": np.int64(1)}, client_timeout=40)
    assert result.as_numpy("y") == 4


@pytest.mark.system
def test_code_that_nobody_waits_for_ends_with_its_process(server, tmp_path):
    before, log = call(server, "code", do=text("")), tmp_path / "log"
    with server.client() as client:
        inputs = triton_inputs(client, {"do": text("spin"), "log": text(str(log))})
        spinning = client.async_infer("code", inputs, lambda result, error: None)
        eventually(log.exists)
        spinning.cancel()
        assert infer(client, "code", {"do": text("")}, client_timeout=40).as_numpy("output") != before
    eventually(lambda: not psutil.pid_exists(int(before[0])))


@pytest.mark.system
def test_hosted_code_that_nobody_waits_for_ends_with_its_process_too(tmp_path):
    spin = 'def predict(do: str) -> %s:\n    while do == "spin": pass\n    %s os.getpid()'
    handler(tmp_path / "generator/1/model.py", spin % ("Iterator[int]", "yield"))
    handler(tmp_path / "coroutine/1/model.py", "async " + spin % ("int", "return"))
    write(tmp_path / "graph/graph.pbtxt", GRAPH)
    write(tmp_path / "graph/h.py", HANDLER)
    requests = {name: ({"do": text("")}, {"do": text("spin")}) for name in ("generator", "coroutine")}
    requests["graph"] = {"x": ints(1)}, {"x": ints(-1)}

    def pid(model):
        with streamed(server, model, requests[model][0]) as answer:
            return int(answer().as_numpy("y" if model == "graph" else "output")[-1])

    with serve(tmp_path) as server:
        before = {model: pid(model) for model in requests}
        for model, (_, endless) in requests.items():
            with server.client() as client:
                ended = threading.Event()
                client.start_stream(lambda result, error, ended=ended: ended.set(), stream_timeout=1)
                client.async_stream_infer(model, triton_inputs(client, endless))
                assert ended.wait(PATIENCE_S)
        eventually(lambda: not any(map(psutil.pid_exists, before.values())))
        assert all(pid(model) != before[model] for model in requests)
        assert server.output.count("to stop a run that nobody waits for") == len(requests)


def test_code_is_run_once_for_each_call_and_only_the_one_that_crashes_fails(server, tmp_path):
    log = text(str(tmp_path / "log"))

    def attempt(do):
        try:
            return call(server, "code", do=text(do), log=log) is not None
        except InferenceServerException as error:
            return str(error)

    wanted = [*map(str, range(150)), "segfault", *map(str, range(150, 200))]
    with ThreadPoolExecutor(16) as pool:
        failures = {
            do: said for do, said in zip(wanted, pool.map(attempt, wanted), strict=True) if said is not True
        }
    assert list(failures) == ["segfault"]
    assert "UNAVAILABLE" in failures["segfault"]
    assert sorted((tmp_path / "log").read_text().split()) == sorted(wanted)


@contextmanager
def embedded(tmp_path):
    """A function that calls `COUNTER`, in an engine in this process."""
    defaults = ModelSpec(name="", isolation="auto")
    with ServerCore(handler(tmp_path / "code.py", COUNTER), defaults=defaults) as core:

        def ask(do="", **fields):
            return run_unrecorded(core.catalog.find("code", None), {"do": text(do)}, Call(**fields))["output"]

        yield ask


def test_a_request_that_its_runner_cannot_read_fails_alone(tmp_path):
    class Unreadable:
        def __reduce__(self):
            return int, ("unreadable",)

    with embedded(tmp_path) as ask:
        before = ask()
        with pytest.raises(Internal, match="unreadable"):
            ask(parameters={"p": Unreadable()})
        assert ask() == before


def test_a_model_is_restarted_where_no_temporary_file_can_be_made(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tempfile, "tempdir", "/proc/nowhere")
    with embedded(tmp_path) as ask:
        before = ask()
        with pytest.raises(Unavailable, match="signal 11"):
            ask("segfault")
        assert ask() != before
    assert "only while its files stay as they are" in caplog.text


def test_a_runner_leaves_the_rest_of_a_slow_list_since_the_server_may_have_sent_it_elsewhere():
    class Slow(Runner):
        def run(self, request, call):
            time.sleep(2 * runner_host.MAX_LIST_S)
            return request

    ours, theirs = socket.socketpair()
    with ours, theirs:
        pipe = Pipe.connect(ours)
        assert list(runner_host._outcomes(Slow(), [(1, Call()), (2, Call())], pipe)) == [1]
        assert pipe.running.stop == 1


def test_the_kernel_would_kill_a_runner_before_the_server(server):
    def score(pid):
        return int(Path(f"/proc/{pid}/oom_score_adj").read_text())

    def ranked():
        with suppress(FileNotFoundError, ProcessLookupError):  # a runner may be starting or ending
            return score(server.process.pid) < min(score(each.pid) for each in runners(server))

    eventually(ranked)


def test_code_that_uses_up_the_hosts_memory_is_killed(tmp_path, monkeypatch):
    """The host is made to seem to have 256 MiB free."""
    with embedded(tmp_path) as ask:
        held = footprint.held()
        monkeypatch.setattr(footprint, "total_bytes", lambda: 1024 * MIB)
        monkeypatch.setattr(footprint, "available_bytes", lambda: 256 * MIB + held - footprint.held())

        with pytest.raises(Unavailable, match="ran out of memory"):
            ask("swell")
        assert ask() != os.getpid()


@pytest.mark.parametrize(("command", "path_flag"), [(ovms, "--model_path"), (tfserving, "--model_base_path")])
def test_the_replacement_commands_contain_faults_too(tmp_path, command, path_flag):
    handler(tmp_path / "1/model.py", COUNTER)
    with command("--model_name=code", f"{path_flag}={tmp_path}") as server:
        replies = [
            server.http.post("/v1/models/code:predict", json={"instances": [{"do": do}]})
            for do in ("segfault", "")
        ]
    assert [reply.status_code for reply in replies] == [503, 200]


def test_an_answer_does_not_wait_for_a_slow_request_that_crossed_with_it(tmp_path):
    code = "def predict(gate: str) -> int:\n    while not Path(gate).exists(): time.sleep(0.01)\n    return 1"
    defaults = ModelSpec(name="", isolation="auto")

    async def ask(gate):
        with core.lease("gated", None, Call()) as lease:
            return await lease.infer({"gate": text(str(tmp_path / gate))})

    async def main():
        for _ in range(200):  # which shows that its runs are short enough to cross in lists
            await ask("gated.py")
        first, quick, slow = [asyncio.create_task(ask(gate)) for gate in ("first", "gated.py", "last")]
        await asyncio.sleep(0)
        (tmp_path / "first").touch()
        assert (await asyncio.wait_for(asyncio.gather(first, quick), 30))[1]["output"] == 1
        assert not slow.done()
        (tmp_path / "last").touch()
        await slow

    with ServerCore(handler(tmp_path / "gated.py", code), defaults=defaults) as core:
        asyncio.run(main())

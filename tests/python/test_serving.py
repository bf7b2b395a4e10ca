"""Everything here holds with and without isolation."""

import asyncio
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tensorgate.config.specs import ModelSpec
from tensorgate.core.scheduling.settings import Batching, QueueLimits
from tensorgate.core.servable import Call
from tensorgate.core.tasks import TENSORS
from tensorgate.engine import ServerCore
from tensorgate.errors import DeadlineExceeded, NotFound, Overloaded
from tests.support import models
from tests.support.handlers import handler, ints, streamed, text
from tests.support.server import eventually, infer, serve

EXAMPLES = Path(__file__).parents[2] / "examples/python"
COUNTER = """
    def predict(note: str) -> Iterator[int]:
        try:
            for number in range(10**9):
                Path(note).write_text(str(number))
                yield number
        finally:
            Path(note).write_text(f"closed at {number} on {threading.current_thread().name}")
"""


@pytest.fixture(scope="module", params=["none", "process"])
def isolation(request):
    return request.param


@pytest.fixture(scope="module")
def root(tmp_path_factory, isolation):
    root = tmp_path_factory.mktemp("models")
    handler(
        root / "moody/1/model.py",
        """
        SLOTS = 2
        both = threading.Barrier(2)
        class Own(InvalidArgument): ...
        def predict(do: str, x: Floats | None = None) -> str:
            if do == "refuse": raise Own("not today")
            if do == "fail": raise KeyError("a secret")
            if do == "hoard": np.empty(2**60, np.uint8)
            if do == "exit": sys.exit(3)
            if do == "meet": both.wait(60)
            if do == "log": logging.getLogger("mine").warning("seen %d", 7)
            return repr(x)
        """,
    )
    handler(
        root / "gated/model.py",
        """
        def predict(gate: str) -> Iterator[int]:
            try:
                yield 1
                while not Path(gate).exists():
                    time.sleep(0.01)
                yield 2
                if Path(gate).read_text():
                    raise InvalidArgument("no more")
                while True:
                    time.sleep(0.01)
                    yield 3
            finally:
                Path(gate + ".closed").touch()
        """,
    )
    handler(root / "edited/model.py", "import helper\ndef predict() -> int: return helper.VALUE")
    models.write(root / "edited/helper.py", "VALUE = 1")
    return root


@pytest.fixture(scope="module")
def server(root, isolation):
    with serve(root, *EXAMPLES.glob("*.py"), "--isolation", isolation, "--threads", 1) as server:
        yield server


def test_the_examples_answer(client):
    weights = infer(client, "softmax", {"scores": np.log(np.float32([[1, 3]]))}).as_numpy("output")
    np.testing.assert_allclose(weights, [[0.25, 0.75]], rtol=1e-6)
    match = infer(client, "nearest", {"pixels": np.uint8([[250, 0, 0], [0, 3, 4]])})
    assert match.as_numpy("name").tolist() == [b"red", b"black"]
    assert match.as_numpy("distance").tolist() == [5, 5]


def test_the_streaming_example_answers_in_events(server):
    reply = server.http.post("/v2/models/words/generate_stream", json={"text": "a b c", "pause": 0})
    events = [json.loads(event) for event in re.findall("data: ({.*)", reply.text)]
    assert [event["output"] for event in events] == ["a", "b", "c"]


def test_metadata_comes_from_the_annotations(server):
    metadata = server.http.get("/v2/models/nearest").json()
    assert metadata["inputs"] == [{"name": "pixels", "datatype": "UINT8", "shape": [-1, 3]}]
    assert {y["name"]: y["datatype"] for y in metadata["outputs"]} == {"name": "BYTES", "distance": "FP32"}


def test_an_input_left_out_is_the_functions_own_default(client):
    assert infer(client, "moody", {"do": text("")}).as_numpy("output")[0] == b"None"
    assert b"array([]" in infer(client, "moody", {"do": text(""), "x": np.float32([])}).as_numpy("output")[0]


def test_a_handler_can_refuse_a_request(server):
    with server.client() as client, pytest.raises(InferenceServerException, match=r"INVALID_ARG.*not today"):
        infer(client, "moody", {"do": text("refuse")})


@pytest.mark.parametrize(("do", "line"), [("fail", "raise KeyError"), ("exit", r"sys.exit\(3\)")])
def test_an_exception_is_logged_in_full_and_fails_only_its_request(server, do, line):
    with server.client() as client:
        for _ in range(3):  # more than it has slots
            with pytest.raises(InferenceServerException, match="INTERNAL") as raised:
                infer(client, "moody", {"do": text(do)})
        assert "secret" not in str(raised.value)
        server.wait_for(line)
        assert infer(client, "moody", {"do": text("")}).as_numpy("output")[0] == b"None"


def test_a_handler_that_runs_out_of_memory_gives_413(server):
    inputs = [{"name": "do", "datatype": "BYTES", "shape": [1], "data": ["hoard"]}]
    reply = server.http.post("/v2/models/moody/infer", json={"inputs": inputs})
    assert (reply.status_code, "more memory" in reply.text) == (413, True)


def test_a_handlers_log_reaches_the_servers(server):
    with server.client() as client:
        infer(client, "moody", {"do": text("log")})
    server.wait_for("WARNING.* seen 7")


def test_waiting_handlers_run_side_by_side_on_a_budget_of_one_core(server):
    with server.client() as client, ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda do: infer(client, "moody", {"do": text(do)}), ["meet"] * 2))
    assert [result.as_numpy("output")[0] for result in results] == [b"None"] * 2


def test_an_edit_takes_over_and_a_broken_one_does_not(server, root):
    with server.client() as client:
        models.write(root / "edited/helper.py", "VALUE = 2")
        eventually(lambda: infer(client, "edited", {}).as_numpy("output")[0] == 2)
        models.write(root / "edited/helper.py", "\nVALUE = 1 / 0")
        server.wait_for(r"helper\.py, line 2: ZeroDivisionError")
        assert infer(client, "edited", {}).as_numpy("output")[0] == 2


def test_an_item_is_sent_before_the_next_is_made_and_survives_a_later_failure(server, tmp_path):
    with streamed(server, "gated", {"gate": text(str(tmp_path / "gate"))}) as answer:
        assert answer().as_numpy("output")[0] == 1
        models.write(tmp_path / "gate", "fail")
        assert answer().as_numpy("output")[0] == 2
        assert "no more" in str(answer())


def test_a_departed_client_closes_its_generator(server, tmp_path):
    (tmp_path / "gate").touch()
    with streamed(server, "gated", {"gate": text(str(tmp_path / "gate"))}) as answer:
        assert answer().as_numpy("output")[0] == 1
    eventually((tmp_path / "gate.closed").exists)


def test_a_unary_call_to_a_generator_is_told_how_to_stream(server):
    with server.client() as client, pytest.raises(InferenceServerException, match="ModelStreamInfer"):
        infer(client, "words", {"text": text("a b")})


def test_idle_streams_hold_no_thread_make_no_items_and_are_bounded(tmp_path, isolation):
    file = handler(tmp_path / "m/model.py", COUNTER)
    notes = [tmp_path / str(number) for number in range(100)]

    async def hold(engine):
        with engine.lease("model") as model:
            threads = threading.active_count()
            streams = [model.stream(TENSORS, {"note": text(str(note))}) for note in notes]
            assert [(await anext(stream))["output"][0] for stream in streams] == [0] * 100
            assert threading.active_count() < threads + 50  # far fewer than one for each stream
            with pytest.raises(Overloaded, match="100 open streams"):
                await anext(model.stream(TENSORS, {"note": text("unused")}))
            for stream in streams:
                await stream.aclose()
            await asyncio.to_thread(eventually, lambda: all("closed" in note.read_text() for note in notes))
            async with aclosing(model.stream(TENSORS, {"note": text(str(tmp_path / "again"))})) as stream:
                assert (await anext(stream))["output"][0] == 0

    defaults = ModelSpec(name="", isolation=isolation, queue=QueueLimits(requests=100))
    with ServerCore(file, defaults=defaults) as engine:
        asyncio.run(hold(engine))
    for note in notes:
        made, thread = re.fullmatch(r"closed at (\d+) on (.*)", note.read_text()).groups()
        assert int(made) < (1 if isolation == "none" else 8)
        assert thread == "tensorgate-pool"


def test_a_deadline_does_not_wait_for_a_stuck_step(root, tmp_path, isolation):
    async def read(engine):
        with engine.lease("gated", None, call := Call()) as model:
            stream = model.stream(TENSORS, {"gate": text(str(tmp_path / "gate"))})
            await anext(stream)
            call.deadline = asyncio.get_running_loop().time() + 0.05
            with pytest.raises(DeadlineExceeded):
                await anext(stream)
        (tmp_path / "gate").touch()
        await asyncio.to_thread(eventually, (tmp_path / "gate.closed").exists)

    with ServerCore(root / "gated", defaults=ModelSpec(name="", isolation=isolation)) as engine:
        asyncio.run(read(engine))


def test_configured_batching_joins_requests_and_nothing_probes(tmp_path, isolation):
    body = """
        calls = []
        def predict(x: list[int]) -> dict[str, list[int]]:
            calls.append(x)
            return {"y": [-v for v in x], "calls": [len(calls)] * len(x)}
    """

    async def ask(engine):
        async def one(x):
            with engine.lease("m") as model:
                outputs = await model.infer({"x": ints(x)})
            return outputs["y"][0], outputs["calls"][0]

        return await asyncio.gather(*map(one, range(4)))

    file = handler(tmp_path / "m.py", body)
    for batching, calls in [(Batching(max_size=4, max_wait_s=30), [1] * 4), ("auto", [1, 2, 3, 4])]:
        with ServerCore(file, defaults=ModelSpec(name="", isolation=isolation, batching=batching)) as engine:
            assert asyncio.run(ask(engine)) == list(zip([0, -1, -2, -3], calls, strict=True))


def test_a_class_is_closed_on_unload(tmp_path, isolation):
    body = f"""
        class Model:
            def predict(self) -> int: ...
            def close(self): Path({str(tmp_path / "closed")!r}).touch()
    """
    with ServerCore(handler(tmp_path / "m.py", body), defaults=ModelSpec(name="", isolation=isolation)):
        assert not (tmp_path / "closed").exists()
    assert (tmp_path / "closed").exists()


def test_stray_scripts_are_never_run(tmp_path):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for name in [
        "model.py",
        "train.py",
        "a/model.py",
        "a/train.py",
        "b/model.py",
        "b/1/model.py",
        "c/run.py",
    ]:
        models.write(tmp_path / "repository" / name, trap)
    for name in ["a/net.onnx", "b/1/model.onnx"]:
        models.write(tmp_path / "repository" / name, models.add())
    with ServerCore(tmp_path / "repository") as engine:
        assert [name for name, entry in engine.catalog.entries.items() if entry.serving] == ["a", "b"]
        with pytest.raises(NotFound):
            engine.lease("c")
    assert not (tmp_path / "ran").exists()

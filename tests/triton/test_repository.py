"""A Triton repository of ONNX models, through the server. The oracle tests have Python models."""

import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from tritonclient.grpc import InferRequestedOutput
from tritonclient.utils import InferenceServerException

from tests.support import models
from tests.support.repositories import control, ensemble, tensor
from tests.support.server import eventually, infer, run, serve, triton_inputs

FLOAT, INT = TensorProto.FLOAT, TensorProto.INT32
ONNX = 'platform: "onnxruntime_onnx" '
X, Y = tensor("input", "x", "FP32", [-1]), tensor("output", "y", "FP32", [-1])
ROWS = ["rows", 1]

ACCUMULATOR = models.onnx_model(
    [
        make_node("Add", ["x", "state"], ["next"]),
        make_node("Concat", ["next", "START", "END", "ID"], ["y"], axis=1),
    ],
    dict.fromkeys(["x", "state", "START", "END", "ID"], (INT, ROWS)),
    {"next": (INT, ROWS), "y": (INT, ["rows", 4])},
)
SEQUENCES = f"""{ONNX} max_batch_size: 2
{tensor("input", "x", "INT32", [1])} {tensor("output", "y", "INT32", [4])}
sequence_batching {{
  max_sequence_idle_microseconds: %d
  {control("START", "int32_false_true: [0, 1]")} {control("END", "int32_false_true: [5, 7]")}
  {control("ID", "data_type: TYPE_INT32", "CORRID")}
  state {{ input_name: "state" output_name: "next" data_type: TYPE_INT32 dims: -1
    initial_state {{ data_type: TYPE_INT32 dims: 1 data_file: "hundred" }} }}
}}"""
RAGGED = models.onnx_model(
    [
        make_node("Neg", ["x"], ["y"]),
        make_node("CumSum", ["x", "axis"], ["sums"]),
        make_node("Sub", ["ends", "one"], ["lasts"]),
        make_node("Gather", ["sums", "lasts"], ["through"]),
        make_node("Sub", ["ends", "counts"], ["firsts"]),
        make_node("Sub", ["sums", "x"], ["earlier"]),
        make_node("Gather", ["earlier", "firsts"], ["before"]),
        make_node("Sub", ["through", "before"], ["total"]),
    ],
    {"x": (FLOAT, ["all"]), "ends": (INT, ["rows"]), "counts": (INT, ["rows"])},
    {"y": (FLOAT, ["all"]), "total": (FLOAT, ["rows"])},
    {"axis": np.int32(0), "one": np.int32(1)},
)
KINDS = {
    "ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": ([0, 2, 6], [0, 4, 6]),
    "MAX_ELEMENT_COUNT_AS_SHAPE": ([0] * 4,) * 2,
    "ITEM_SHAPE": ([[1, 2], [2, 2]], [[2, 2], [1, 2]]),
    "ITEM_SHAPE_FLATTEN": ([1, 2, 2, 2], [2, 2, 1, 2]),
}
"""What each batch input is for a request of two elements and one of four, in either order."""


def describing(kind):
    """Each of two requests is answered with the whole batch input."""
    dims = ["n", "m"][: np.ndim(KINDS[kind][0])]
    nodes = [
        make_node("Unsqueeze", ["made", "zero"], ["row"]),
        make_node("Concat", ["row"] * 2, ["y"], axis=0),
    ]
    inputs = {"x": (FLOAT, ["all"]), "made": (INT, dims)}
    model = models.onnx_model(nodes, inputs, {"y": (INT, [2, *dims])}, {"zero": np.int64([0])})
    config = f"""{ONNX} max_batch_size: 2 dynamic_batching {{ max_queue_delay_microseconds: 60000000 }}
        {tensor("input", "x", "FP32", [-1, 2], "allow_ragged_batch: true")}
        {tensor("output", "y", "INT32", [-1] * len(dims))}
        batch_input {{ kind: BATCH_{kind} target_name: "made" data_type: TYPE_INT32 source_input: "x" }}"""
    return model, config


WARM_UP = """model_warmup {{ name: "first" batch_size: 2 count: 2
  inputs {{ key: "x" value {{ data_type: TYPE_FP32 dims: {} {} }} }} }}"""
REPOSITORY = {
    "bare": (models.add(1), None),
    "plain": (models.add(1), f"{ONNX} max_batch_size: 2 {X} {Y}"),
    "stale": (models.add(1), f"{ONNX} max_batch_size: 2 {tensor('input', 'old', 'FP32', [3])} {Y}"),
    "whole": (models.add(10, ["n"]), f"{ONNX} {X} {Y}"),
    "picture": (
        models.add(0, [1, 3, 1, 1]),
        ONNX
        + tensor("input", "x", "FP32", [3, 1, 1], "format: FORMAT_NCHW reshape { shape: [1, 3, 1, 1] }")
        + tensor("output", "y", "FP32", [3], 'reshape { shape: [1, 3, 1, 1] } label_filename: "labels.txt"'),
    ),
    "vector": (
        models.add(1, ["rows"]),
        f"{ONNX} max_batch_size: 4"
        + tensor("input", "x", "FP32", [1], "reshape {}")
        + tensor("output", "y", "FP32", [1], "reshape {}"),
    ),
    "ragged": (
        RAGGED,
        f"""{ONNX} max_batch_size: 3 dynamic_batching {{ max_queue_delay_microseconds: 60000000 }}
        {tensor("input", "x", "FP32", [-1], "allow_ragged_batch: true")} {Y}
        {tensor("output", "total", "FP32", [1], "reshape {}")}
        batch_input {{ kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "ends" data_type: TYPE_INT32
          source_input: "x" }}
        batch_input {{ kind: BATCH_ELEMENT_COUNT target_name: "counts" data_type: TYPE_INT32
          source_input: "x" }}
        batch_output {{ target_name: "y" source_input: "x" }}""",
    ),
    **{kind: describing(kind) for kind in KINDS},
    "named": (
        models.onnx_model(
            [make_node("Identity", ["ID"], ["y"])],
            {"x": (INT, ROWS), "ID": (TensorProto.STRING, ROWS)},
            {"y": (TensorProto.STRING, ROWS)},
        ),
        f"""{ONNX} max_batch_size: 2
        {tensor("input", "x", "INT32", [1])} {tensor("output", "y", "STRING", [1])}
        sequence_batching {{ {control("ID", "data_type: TYPE_STRING", "CORRID")} }}""",
    ),
    "preferred": (
        models.add(1),
        f"{ONNX} max_batch_size: 8 {X} {Y}"
        "dynamic_batching { preferred_batch_size: 2 max_queue_delay_microseconds: 60000000 }",
    ),
    "cached": (models.add(1), f"{ONNX} max_batch_size: 2 {X} {Y} response_cache {{ enable: true }}"),
    "warm": (
        models.add(1),
        f"{ONNX} max_batch_size: 2 {X} {Y}" + WARM_UP.format(1, 'input_data_file: "one"'),
    ),
    "cold": (
        models.add(1),
        f"{ONNX} max_batch_size: 2 {X} {Y}" + WARM_UP.format(2, 'input_data_file: "one"'),
    ),
    "misfit": (models.add(1), ONNX + tensor("input", "x", "INT32", [2], "reshape { shape: [1, 2] }") + Y),
    "sums": (ACCUMULATOR, SEQUENCES % 60_000_000),
    "brief": (ACCUMULATOR, SEQUENCES % 50_000),
    "chain": (None, ensemble(f"max_batch_size: 2 {X} {Y}", "plain x=x y=a", "whole x=a y=b", "bare x=b y=y")),
    "a_nest": (None, ensemble(f"max_batch_size: 2 {X} {Y}", "chain x=x y=a", "chain x=a y=y")),
    "labelled": (
        None,
        ensemble(
            tensor("input", "x", "FP32", [3], "reshape { shape: [3, 1, 1] }")
            + tensor("output", "y", "FP32", [3]),
            "picture x=x y=y",
        ),
    ),
    "stateful": (
        None,
        ensemble(
            "max_batch_size: 1" + tensor("input", "x", "INT32", [1]) + tensor("output", "y", "INT32", [4]),
            "sums x=x y=y",
        ),
    ),
    "clash": (None, ensemble(f"max_batch_size: 1 {X} {Y}", "sums x=x y=y")),
}


def write(root, name):
    model, config = REPOSITORY[name]
    if model:
        models.write(root / name / "1/model.onnx", model)
    if config:
        models.write(root / name / "config.pbtxt", config)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    for name in REPOSITORY:
        write(root, name)
    (root / "chain/1").mkdir()
    models.write(root / "picture/labels.txt", "cat\ndog\nfox\n")
    for name in ("warm", "cold"):
        models.write(root / name / "warmup/one", np.float32(1).tobytes())
    for name in ("sums", "brief"):
        models.write(root / name / "initial_state/hundred", np.int32(100).tobytes())
    with serve(root) as running:
        yield running


@pytest.fixture
def client(server):
    with server.client() as connected:
        yield connected


def answer(client, model, x, dtype=np.float32, **options):
    return infer(client, model, {"x": np.array(x, dtype)}, **options).as_numpy("y").tolist()


def step(client, model, sequence, x, start=False, end=False, **options):
    flags = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}
    return answer(client, model, [[x]], np.int32, **flags, **options)[0]


def statistics(server, model):
    return server.http.get(f"/v2/models/{model}/stats").json()["model_stats"][0]


def problem(server, model):
    return next(
        row["reason"] for row in server.http.post("/v2/repository/index").json() if row["name"] == model
    )


def test_a_model_with_no_config_gets_the_one_that_triton_would_make(client):
    config = client.get_model_config("bare").config
    assert (config.platform, config.backend) == ("onnxruntime_onnx", "onnxruntime")
    assert (config.max_batch_size, config.dynamic_batching.preferred_batch_size) == (4, [4])
    assert (config.input[0].dims, config.default_model_filename) == ([-1], "model.onnx")


def test_a_config_that_only_describes_a_model_is_shown_and_does_not_limit_it(client):
    assert client.get_model_config("plain").config.max_batch_size == 2
    assert answer(client, "plain", [[1], [2], [3]]) == [[2], [3], [4]]


def test_tensors_that_the_model_lacks_are_not_shown(server, client):
    assert [each.name for each in client.get_model_metadata("stale").inputs] == ["x"]
    assert "the model has no input 'old'" in server.output


def test_reshapes_come_between_the_client_and_the_model(client):
    config, metadata = client.get_model_config("picture").config, client.get_model_metadata("picture")
    assert config.input[0].format == config.input[0].FORMAT_NCHW
    assert (metadata.inputs[0].shape, metadata.outputs[0].shape) == ([3, 1, 1], [3])
    assert answer(client, "picture", [[[1]], [[3]], [[2]]]) == [1, 3, 2]
    assert answer(client, "vector", [[1], [2]]) == [[2], [3]]


@pytest.mark.parametrize(
    ("x", "complaint"), [([[1]] * 5, "batch-size must be <= 4"), ([1, 2], r"expected \[-1, 1\]")]
)
def test_a_binding_config_refuses_what_triton_refuses(client, x, complaint):
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{complaint}"):
        answer(client, "vector", x)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("misfit", "input 'x' is declared as INT32 [1, 2], but the model has FP32 [-1, -1]"),
        ("cold", "model_warmup 'first' failed: 'warmup/one' has 4 bytes"),
        ("clash", "is INT32 [-1, 1], but gets FP32 [-1, -1]"),
    ],
)
def test_a_config_that_cannot_hold_fails_the_load(server, model, reason):
    assert reason in problem(server, model)


def test_a_warm_up_is_not_counted(server, client):
    assert answer(client, "warm", [[1]]) == [[2]]
    assert statistics(server, "warm")["inference_count"] == 1


def test_ragged_requests_share_one_run(server, client):
    rows = [[1.0], [2.0, 3.0, 4.0], [5.0, 6.0]]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda row: infer(client, "ragged", {"x": np.float32([row])}), rows))
    for row, result in zip(rows, results, strict=True):
        assert result.as_numpy("y").tolist() == [[-value for value in row]]
        assert result.as_numpy("total").tolist() == [[sum(row)]]
    assert statistics(server, "ragged")["execution_count"] == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_input_describes_the_requests_of_its_run(client, kind):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda rows: answer(client, kind, np.zeros((1, rows, 2))), (1, 2))
    assert first == second
    assert first[0] in KINDS[kind]


def test_a_string_control_has_the_id_of_its_sequence(client):
    assert step(client, "named", "café", 0, start=True, end=True) == ["café".encode()]
    with pytest.raises(InferenceServerException, match="does not fit the BYTES control"):
        step(client, "named", 7, 0, start=True)


def test_a_batch_of_a_preferred_size_does_not_wait(client):
    assert answer(client, "preferred", [[1], [2]], client_timeout=20) == [[2], [3]]


def test_a_repeated_request_comes_from_the_cache(server, client):
    requests = [[[1, 2]], [[1, 2]], [[1], [2]], [[1, 3]], [[1, 2]]]
    assert [answer(client, "cached", x) for x in requests] == [(np.array(x) + 1).tolist() for x in requests]
    answer(client, "cached", [[1, 2]], parameters={"style": "other"})
    counted = statistics(server, "cached")
    assert (counted["inference_stats"]["cache_hit"]["count"], counted["execution_count"]) == (2, 4)


@pytest.mark.parametrize("model", ["sums", "stateful"])
def test_each_sequence_has_its_controls_and_its_state(client, model):
    assert step(client, model, 8, 1, start=True) == [101, 1, 5, 8]
    assert step(client, model, 9, 10, start=True) == [110, 1, 5, 9]
    assert step(client, model, 8, 2) == [103, 0, 5, 8]
    assert step(client, model, 9, 3, start=True) == [103, 1, 5, 9]
    assert step(client, model, 8, 4, end=True) == [107, 0, 7, 8]
    assert step(client, model, 9, 0, end=True) == [103, 0, 7, 9]
    with pytest.raises(InferenceServerException, match="START flag"):
        step(client, model, 8, 1)


@pytest.mark.parametrize("sequence", [0, "text", 2**32])
def test_a_sequence_needs_an_id_that_fits_its_control(client, sequence):
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*sequence_id"):
        step(client, "sums", sequence, 1, start=True)


def test_a_stream_goes_on_while_some_of_its_sequences_wait_for_a_slot(client):
    replies, ids = queue.SimpleQueue(), range(1, 8)
    client.start_stream(lambda result, error: replies.put(error or result.as_numpy("y")[0].tolist()))
    for x, order in ((1, ids), (2, ids), (3, reversed(ids))):
        for each in order:
            flags = {"sequence_id": each, "sequence_start": x == 1, "sequence_end": x == 3}
            client.async_stream_infer("sums", triton_inputs(client, {"x": np.int32([[x * each]])}), **flags)
    got = [replies.get(timeout=20) for _ in range(21)]
    for each in ids:
        assert [row[0] - 100 for row in got if row[3] == each] == [each, 3 * each, 6 * each]


def test_the_backlog_gets_the_slot_of_an_idle_sequence(client):
    for each in range(1, 6):
        assert step(client, "brief", each, 1, start=True, client_timeout=20)[0] == 101
    with pytest.raises(InferenceServerException, match="START flag"):
        step(client, "brief", 1, 1)


def test_a_timeout_ends_the_wait_for_a_slot(client):
    for each in (1, 2, 3, 4):
        step(client, "sums", each, 1, start=True)
    for microseconds in range(100, 3000, 100):  # the event loop rounds some of them down
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*waited for a slot"):
            step(client, "sums", 5, 1, start=True, timeout=microseconds)
    for each in (1, 2, 3, 4):
        assert step(client, "sums", each, 1, end=True, timeout=1)[0] == 102


def test_ensembles_nest_and_pass_between_models_that_batch_and_those_that_do_not(client):
    assert answer(client, "chain", [[1, 2]]) == [[13, 14]]
    assert answer(client, "a_nest", [[1, 2]]) == [[25, 26]]
    assert client.get_model_metadata("a_nest").platform == "ensemble"


def test_an_ensemble_has_the_labels_of_its_last_step(client):
    assert answer(client, "labelled", [1, 3, 2], outputs=[InferRequestedOutput("y", 1)]) == [
        b"3.000000:1:dog"
    ]


def test_nested_ensembles_follow_their_models_and_never_form_a_circle(tmp_path):
    for name in ("plain", "whole", "bare", "chain"):
        write(tmp_path, name)
    (tmp_path / "chain/1").mkdir()
    models.write(
        tmp_path / "a_nest/config.pbtxt", REPOSITORY["a_nest"][1] + "response_cache { enable: true }"
    )
    with serve(tmp_path) as server, server.client() as client:
        assert answer(client, "a_nest", [[0]]) == [[24]]
        models.write(tmp_path / "whole/2/model.onnx", models.add(20, ["n"]))
        eventually(lambda: answer(client, "a_nest", [[0]]) == [[44]])
        models.write(
            tmp_path / "chain/config.pbtxt", ensemble(f"max_batch_size: 2 {X} {Y}", "a_nest x=x y=y")
        )
        server.wait_for("leads back to 'chain'")
        assert answer(client, "a_nest", [[1]]) == [[45]]


def test_a_sequence_ends_on_the_version_that_it_began_on(tmp_path):
    for name in ("sums", "stateful"):
        write(tmp_path, name)
    models.write(tmp_path / "sums/initial_state/hundred", np.int32(100).tobytes())
    with serve(tmp_path) as server, server.client() as client:
        assert step(client, "stateful", 1, 1, start=True)[0] == 101
        models.write(tmp_path / "sums/2/model.onnx", ACCUMULATOR)
        server.wait_for("'sums' version 2 loaded")
        assert step(client, "stateful", 1, 2)[0] == 103
        assert step(client, "sums", 1, 3, end=True)[0] == 106


def test_check_draws_an_ensemble(tmp_path):
    for name in ("plain", "whole", "bare", "chain"):
        write(tmp_path, name)
    result = run("check", tmp_path)
    assert result.returncode == 0, result.stderr
    assert "y FP32 [-1, -1] <- bare.y" in result.stdout

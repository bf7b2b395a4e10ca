"""What ONNX Runtime, OpenVINO, TensorFlow and LiteRT run by themselves, Tensorgate answers alike."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import openvino
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from onnx import TensorProto, helper
from onnx.helper import make_node as node
from tritonclient.utils import InferenceServerException

import tensorgate
from tensorgate.core.tensors import BF16
from tests.support import graphs, ir_models, models
from tests.support.models import FLOAT, onnx_model
from tests.support.server import infer, serve

pytestmark = pytest.mark.system

STRING, INT64 = TensorProto.STRING, TensorProto.INT64
ROWS = {"x": (FLOAT, ["n", 2])}
FLOATS = helper.make_tensor_type_proto(FLOAT, None)
ODD_NAMES = ["brack[1]", "star*?", "a b#c%20d", "größe {1}", "back\\slash", "latin \udce9"]


def retyped(content, **types):
    model = onnx.load_from_string(content)
    for port in (*model.graph.input, *model.graph.output):
        if port.name in types:
            port.type.CopyFrom(types[port.name])
    return model.SerializeToString()


def lower_case(**attributes):
    words = (STRING, ["n"])
    lower = node("StringNormalizer", ["x"], ["y"], case_change_action="LOWER", **attributes)
    return onnx_model([lower], {"x": words}, {"y": words})


MISDECLARED = {
    f"declares_{name}": onnx_model([node(operator, ["x"], ["y"])], ROWS, {"y": (FLOAT, shape)})
    for name, operator, shape in (
        ("one_row", "Neg", [1, 2]),
        ("one_column", "Transpose", [2, 1]),
        ("a_vector", "Neg", [2]),
    )
}
ONNX = {
    **MISDECLARED,
    "scalar": models.add(shape=[]),
    "weights": onnx_model(
        [node("Mul", ["x", "w"], ["y"])],
        {**ROWS, "w": (FLOAT, ["k"])},
        {"y": (FLOAT, ["n", 2])},
        {"w": np.float32([3])},
    ),
    "split": retyped(
        onnx_model([node("SplitToSequence", ["x", "size"], ["y"])], ROWS, {"y": (FLOAT, None)}, {"size": 2}),
        y=helper.make_sequence_type_proto(FLOATS),
    ),
    "join": retyped(
        onnx_model([node("ConcatFromSequence", ["x"], ["y"], axis=0)], ROWS, {"y": (FLOAT, None)}),
        x=helper.make_sequence_type_proto(FLOATS),
    ),
    "optional": retyped(
        onnx_model([node("OptionalHasElement", ["x"], ["y"])], ROWS, {"y": (TensorProto.BOOL, [])}),
        x=helper.make_optional_type_proto(FLOATS),
    ),
    "written": onnx_model(
        [node("Cast", ["x"], ["y"], to=STRING)], {"x": (TensorProto.BFLOAT16, ["n"])}, {"y": (STRING, ["n"])}
    ),
    "lower": lower_case(),
    "lower_german": lower_case(locale="de_DE.UTF-8"),
}


@pytest.fixture(scope="module")
def integers(tmp_path_factory):
    """For each runtime, a folder with a model of y = 3x in INT64, and that model on the bare runtime."""
    root = tmp_path_factory.mktemp("integers")
    port = (INT64, ["n", "m"])
    triple = onnx_model([node("Mul", ["x", "three"], ["y"])], {"x": port}, {"y": port}, {"three": 3})
    file = models.write(root / "onnxruntime/model.onnx", triple)
    onnx.save(onnx.load(file), file, save_as_external_data=True, size_threshold=0, location="weights")
    (root / "openvino").mkdir()
    xml = ir_models.save(root / "openvino", openvino.Core().read_model(triple))
    module = tf.Module()
    module.three = tf.Variable(3, dtype=tf.int64)
    module.triple = tf.function(
        lambda x: {"y": x * module.three}, input_signature=[tf.TensorSpec([None, None], tf.int64)]
    )
    tf.saved_model.save(module, root / "tensorflow", module.triple)
    lite = tf.lite.TFLiteConverter.from_saved_model(str(root / "tensorflow")).convert()
    models.write(root / "litert/model.tflite", lite)
    compiled, signature = (
        openvino.compile_model(xml, "CPU"),
        Interpreter(model_content=lite).get_signature_runner(),
    )
    return root, {
        "onnxruntime": lambda x: bare(triple, x=x),
        "openvino": lambda x: compiled(x)[0],
        "tensorflow": lambda x: module.triple(x)["y"].numpy(),
        "litert": lambda x: signature(x=x)["y"],
    }


@pytest.fixture(scope="module")
def server(tmp_path_factory, integers):
    folder = tmp_path_factory.mktemp("bare")
    sources = [models.write(folder / f"{name}.onnx", content) for name, content in ONNX.items()]
    for runtime in integers[1]:
        for number, name in enumerate(ODD_NAMES):
            shutil.copytree(integers[0] / runtime, folder / name / runtime / "1")
            sources.append(f"{runtime}{number}={folder / name / runtime}")
    call = """
        node { calculator: "OpenVINOModelServerSessionCalculator" output_side_packet: "SESSION:session"
          node_options { [type.googleapis.com/mediapipe.OpenVINOModelServerSessionCalculatorOptions] {
            servable_name: "openvino0" } } }
        node { calculator: "OpenVINOInferenceCalculator" input_side_packet: "SESSION:session"
          input_stream: "OVTENSOR:ids" output_stream: "OVTENSOR:y"
          node_options { [type.googleapis.com/mediapipe.OpenVINOInferenceCalculatorOptions] {
            tag_to_input_tensor_names { key: "OVTENSOR" value: "x" }
            tag_to_output_tensor_names { key: "OVTENSOR" value: "y" } } } }"""
    models.write(
        folder / "clip/graph.pbtxt", graphs.streams(["x"], ["y"]) + graphs.python_node(["x"], ["ids"]) + call
    )
    models.write(folder / "clip/model.py", graphs.handler('return [Tensor("ids", np.array(inputs[0], "q"))]'))
    with serve(*sources, folder / "clip") as server:
        yield server


@pytest.fixture
def answer(server):
    with server.client() as client:
        yield lambda model, output="y", **inputs: infer(client, model, inputs).as_numpy(output)


def bare(content, **inputs):
    return onnxruntime.InferenceSession(content).run(None, inputs)[0]


def rows(count):
    return np.random.default_rng(count).standard_normal((count, 2), np.float32)


@pytest.mark.parametrize("count", [0, 1, 3, 50_000])
@pytest.mark.parametrize("name", MISDECLARED)
def test_an_outputs_declared_shape_is_only_advice(answer, name, count):
    np.testing.assert_array_equal(answer(name, x=rows(count)), bare(ONNX[name], x=rows(count)), strict=True)


def test_such_an_output_can_go_into_the_callers_buffer(tmp_path):
    with tensorgate.Engine(models.write(tmp_path / "m.onnx", ONNX["declares_one_row"])) as engine:
        engine.infer("m", {"x": rows(3)}, out={"y": (buffer := np.empty((3, 2), np.float32))})
    np.testing.assert_array_equal(buffer, -rows(3))


@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
def test_an_input_that_is_declared_a_scalar_takes_any_shape(answer, shape):
    x = np.ones(shape, np.float32)
    np.testing.assert_array_equal(answer("scalar", x=x), bare(ONNX["scalar"], x=x), strict=True)


def test_an_initializer_is_overridden_for_one_call_and_never_batched(server, answer):
    calls = [{"x": rows(1), **({"w": np.float32([number])} if number % 3 else {})} for number in range(200)]
    with ThreadPoolExecutor(16) as threads:
        answers = list(threads.map(lambda inputs: answer("weights", **inputs), calls))
    session = onnxruntime.InferenceSession(ONNX["weights"])
    np.testing.assert_array_equal(answers, [session.run(None, inputs)[0] for inputs in calls])
    reply = server.http.post("/v1/models/weights:predict", json={"inputs": {"x": [[1, 2]], "w": [5, 6]}})
    assert reply.json() == {"outputs": [[5, 12]]}
    with pytest.raises(InferenceServerException, match="'w' has type FP64"):
        answer("weights", x=rows(1), w=np.ones(1))


def test_metadata_lists_an_initializer_apart_from_the_inputs(server):
    metadata = server.http.get("/v2/models/weights").json()
    assert [each["name"] for each in metadata["inputs"]] == ["x"]
    assert json.loads(metadata["properties"]["optional_inputs"]) == [
        {"name": "w", "datatype": "FP32", "shape": [-1]}
    ]


@pytest.mark.parametrize("count", [0, 4, 5])
def test_a_sequence_comes_out_as_one_padded_tensor_and_the_shapes(answer, count):
    padded, shapes = (answer("split", output, x=rows(count)) for output in ("y", "y.shapes"))
    items = [item[:height, :width].tolist() for item, (height, width) in zip(padded, shapes, strict=True)]
    assert items == [item.tolist() for item in bare(ONNX["split"], x=rows(count))]


def test_a_sequence_goes_in_along_the_first_dimension(answer):
    np.testing.assert_array_equal(answer("join", x=rows(3)), bare(ONNX["join"], x=list(rows(3))), strict=True)


@pytest.mark.parametrize("inputs", [{}, {"x": rows(2)}])
def test_an_optional_input_may_be_left_out(answer, inputs):
    assert answer("optional", **inputs) == bare(ONNX["optional"], **inputs)


def test_one_model_may_take_bf16_and_give_strings(answer):
    assert answer("written", x=np.array([1.5, -2], BF16)).tolist() == [b"1.5", b"-2"]


@pytest.mark.parametrize("name", ["lower", "lower_german"])
def test_text_is_normalised_whatever_locales_the_host_has(answer, name):
    words = ["ÉCOLE", "Größe", "ПРИВЕТ", "", "A" * 100_000]
    assert answer(name, x=np.array(words, object)).tolist() == [word.lower().encode() for word in words]


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "tensorflow", "litert"])
class TestEachRuntime:
    @pytest.mark.parametrize("number", range(len(ODD_NAMES)), ids=map(ascii, ODD_NAMES))
    def test_a_folders_name_may_hold_any_character(self, answer, integers, runtime, number):
        x = np.array([[1, -2]])
        np.testing.assert_array_equal(answer(f"{runtime}{number}", x=x), integers[1][runtime](x), strict=True)

    @pytest.mark.parametrize("shape", [(0, 2), (1, 0), (20_000, 3), (1, 100_000)])
    def test_empty_and_large_inputs(self, answer, integers, runtime, shape):
        x = np.random.default_rng(0).integers(-999, 999, shape)
        np.testing.assert_array_equal(answer(f"{runtime}0", x=x), integers[1][runtime](x), strict=True)

    def test_equal_arrays_get_equal_answers_however_numpy_holds_them(self, integers, runtime):
        x = np.arange(6).reshape(2, 3)
        forms = [
            *(x.astype(dtype) for dtype in ("l", "q", ">i8")),
            np.asfortranarray(x.astype("q")),
            x.repeat(2, axis=1)[:, ::2],
            x[::-1].copy()[::-1],
            np.frombuffer(b"\0" + x.tobytes(), np.int64, offset=1).reshape(2, 3),
            np.ma.array(x),
        ]
        with tensorgate.Engine(f"m={integers[0] / runtime}") as engine:
            for form in forms:
                np.testing.assert_array_equal(engine.infer("m", {"x": form})["y"], integers[1][runtime](x))


def test_a_python_nodes_long_long_integers_reach_openvino(answer):
    assert answer("clip", x=np.array([[1, 2]], np.int32)).tolist() == [[3, 6]]

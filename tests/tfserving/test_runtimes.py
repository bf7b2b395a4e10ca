"""SavedModels on TensorFlow and TFLite files on LiteRT, through both APIs."""

import gc
import shutil
import sys

import numpy as np
import psutil
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from google.protobuf import text_format
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from tensorgate.backends import registry
from tensorgate.config.specs import ModelSpec, TensorFlowOptions
from tensorgate.core.servable import Call
from tensorgate.errors import ConfigError, InvalidArgument
from tests.support import tf_models
from tests.support.server import infer, serve
from tests.support.tfserving import connected, fails


def load(file, **options):
    return registry.load_runner(file, ModelSpec(name="m", tensorflow=TensorFlowOptions(**options)), 2)


def run(runner, signature="serving_default", **inputs):
    arrays = {key: np.array(value, object if signature == "text" else "f4") for key, value in inputs.items()}
    return {key: array.tolist() for key, array in runner.run(arrays, Call(signature=signature)).items()}


@pytest.mark.parametrize("model", ["estimator", "module"])
def test_tables_are_filled_from_assets(api, model):
    assert api.predict(model, {"word": [b"blue", b"pink"]}, "lookup") == {"id": [2, -1]}


def test_an_inner_tensor_can_be_fed_any_shape_that_the_graph_takes(api):
    assert api.predict("estimator", {"x": [1.0, 2.0, 5.0]}) == {"y": [3, 5, 11]}


def test_the_graphs_types_count_and_not_the_signatures(api):
    assert api.predict("estimator", {"x": [1.0]}, "mislabelled") == {"x": [1], "y": [3]}
    assert api.predict("estimator", {"x": [1.0]}, "mislabelled", output_filter=["x"]) == {"x": [1]}


def test_variables_keep_their_values_and_nothing_runs_unasked(api):
    assert api.predict("estimator", {}, "count") == {"count": 0}
    assert api.predict("estimator", {"delta": 2.0}, "add") == {"count": 2}
    assert api.predict("estimator", {}, "count") == {"count": 2}


def test_an_input_with_a_default_may_be_left_out(api):
    assert api.predict("module", {"x": [1.0]})["y"] == [13]


def test_a_keras_export_answers_as_keras_does(api, keras_model):
    x = np.random.default_rng(0).random((5, 4), np.float32)
    expected = keras_model(x).numpy()
    np.testing.assert_allclose(api.predict("keras", {"features": x})["output_0"], expected, rtol=1e-5)
    np.testing.assert_allclose(
        api.post("keras:predict", instances=x.tolist())["predictions"], expected, rtol=1e-5
    )


def test_tensorflows_errors_keep_their_codes(api):
    with fails("INVALID_ARGUMENT", "the model failed"):
        api.predict("module", {"x": [1.0, 2.0], "offset": [1.0, 2.0, 3.0]})
    with fails("NOT_FOUND", "absent"):
        api.predict("module", {"name": b"absent"}, "read")


def test_a_deadline_stops_the_run_and_frees_its_slot(api):
    for _ in range(2 + psutil.cpu_count()):
        with fails("DEADLINE_EXCEEDED"):
            api.predict("module", {"turns": np.int64(2**60)}, "spin", timeout=0.1)
    assert api.predict("module", {"turns": np.int64(3)}, "spin") == {"turns": 3}


def test_a_sparse_input_is_fed_by_its_parts(api):
    parts = {"x.indices": np.int64([[1]]), "x.values": np.float32([7]), "x.dense_shape": np.int64([3])}
    assert api.predict("estimator", parts, "sparse") == {"y": [7]}


@pytest.mark.parametrize("transport", ["http", "grpc-port"])
def test_signatures_can_be_called_over_kserve(api, transport):
    with api.server.client(transport) as client:
        assert infer(client, "module", {"x": np.float32([1])}).as_numpy("y").tolist() == [13]
        words = {"word": np.array([b"green"], object)}
        result = infer(client, "module", words, parameters={"signature_name": "lookup"})
    assert result.as_numpy("id").tolist() == [1]


@pytest.mark.system
def test_a_saved_model_answers_the_same_from_a_process_of_its_own(repository):
    with connected(serve(repository / "module", "--isolation", "process")) as api:
        assert api.predict("module", {"x": [1.0]}) == {"y": [13], "negated": [-1]}
        assert api.predict("module", {"word": [b"blue", b"pink"]}, "lookup") == {"id": [2, -1]}
        with fails("NOT_FOUND", "absent"):
            api.predict("module", {"name": b"absent"}, "read")
        with fails("DEADLINE_EXCEEDED"):
            api.predict("module", {"turns": np.int64(2**60)}, "spin", timeout=0.1)
        assert api.predict("module", {"turns": np.int64(3)}, "spin") == {"turns": 3}
        assert "tensorflow" not in "".join(
            mapped.path for mapped in psutil.Process(api.server.process.pid).memory_maps()
        )


def test_a_saved_model_in_which_openvino_finds_no_inputs_is_refused(tmp_path):
    with tf_models.tf1(tmp_path / "1") as signatures:
        signatures["serving_default"] = tf_models.signature({}, {"y": tf.constant([1.0]) + 1})
    with pytest.raises(ConfigError, match="finds no inputs; set the runtime to tensorflow"):
        registry.load_runner(tmp_path / "1/saved_model.pb", ModelSpec(name="m", runtime="openvino"), 2)


def test_tensorflow_never_computes_in_the_callers_memory(repository):
    memory = np.ones(4096 + 16, np.float32)
    x = memory[-memory.ctypes.data % 64 // 4 :][:4096]  # aligned, so that TensorFlow need not copy it
    y = load(repository / "plus/0002/saved_model.pb").run({"x": x}, Call())["y"]
    assert (set(x.tolist()), set(y.tolist())) == ({1}, {3})


def test_tags_choose_the_graph(tmp_path):
    tf_models.plus(tmp_path / "1", 5, tags=["serve", "gpu"])
    assert run(load(tmp_path / "1/saved_model.pb", tags=("gpu", "serve")), x=[1]) == {"y": [6]}
    with pytest.raises(ConfigError, match=r"no graph with the tags \['serve'\].*gpu"):
        load(tmp_path / "1/saved_model.pb")


def test_a_saved_model_may_be_text(repository, tmp_path):
    folder = shutil.copytree(repository / "plus/0001", tmp_path / "1")
    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    (folder / "saved_model.pbtxt").write_text(text_format.MessageToString(saved), "utf-8-sig", newline="\r\n")
    assert run(load(folder / "saved_model.pbtxt"), x=[1]) == {"y": [2]}


@pytest.mark.parametrize("missing", ["variables", "assets"])
def test_a_half_copied_model_does_not_load(repository, tmp_path, missing):
    folder = shutil.copytree(repository / "module/1", tmp_path / "1", ignore=shutil.ignore_patterns(missing))
    with pytest.raises(ConfigError, match=missing):
        load(folder / "saved_model.pb")


@pytest.mark.parametrize("name", ["saved_model.pb", "model.tflite"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"not a model")
    with pytest.raises(ConfigError, match=name):
        load(tmp_path / name)


def test_closing_frees_a_model_without_a_collection(tmp_path):
    size = 64 * 2**20
    with tf_models.tf1(tmp_path / "1") as signatures:
        weights = tf.compat.v1.Variable(tf.ones([size // 4]))
        signatures["serving_default"] = tf_models.signature({}, {"y": tf.reduce_max(weights)})
    closed, sizes = [], []
    for _ in range(5):  # with oneDNN, TensorFlow keeps what is freed for its next model
        closed.append(runner := load(tmp_path / "1/saved_model.pb"))
        assert run(runner) == {"y": 1}
        runner.close()
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[1] < size


def test_litert_serves_each_signature_at_any_length_and_recovers_from_bad_shapes(repository):
    runner = load(repository / "both/1/model.tflite", interpreters=1)
    for _ in range(2):
        assert run(runner, a=[1, 2], b=[3, 4]) == {"sum": [4, 6], "product": [3, 8]}
        assert run(runner, "twice", x=[1, 2, 3]) == {"y": [2, 4, 6]}
        assert run(runner, "text", x=[b"a\0", b"b"]) == {"y": [b"b", b"a\0"]}
        with pytest.raises(InvalidArgument):
            run(runner, a=[1, 2], b=[1, 2, 3])


def test_a_tflite_models_weights_outlive_the_load(repository):
    file = repository / "both/1/model.tflite"
    runner = load(file)
    gc.collect()
    litter = [b"\xff" * file.stat().st_size for _ in range(1000)]  # takes the place of whatever was freed
    assert run(runner, "twice", x=[1, 2, 3]) == {"y": [2, 4, 6]}
    del litter


def test_signature_defs_in_a_tflite_files_metadata_give_the_keys(repository, tmp_path):
    inputs = {"left": {"name": "serving_default_a:0"}, "right": {"name": "serving_default_b:0"}}
    content = (repository / "both/1/model.tflite").read_bytes()
    outputs = {
        f"y{n}": {"name": t["name"]} for n, t in enumerate(Interpreter(None, content).get_output_details())
    }
    stored = {"both": meta_graph_pb2.SignatureDef(inputs=inputs, outputs=outputs).SerializeToString()}
    (tmp_path / "model.tflite").write_bytes(tf_models.with_signature_defs(content, stored))
    runner = load(tmp_path / "model.tflite")
    assert runner.description.native == stored
    assert sorted(run(runner, "both", left=[2], right=[3]).values()) == [[5], [6]]


def test_a_preferred_tflite_model_is_keyed_by_tensor_names(repository):
    runner = load(repository / "both/1/model.tflite", prefer_tflite=True)
    assert list(runner.description.signatures) == ["serving_default"]
    assert sorted(run(runner, serving_default_a=[2], serving_default_b=[3]).values()) == [[5], [6]]


@pytest.mark.parametrize(
    ("file", "library", "extra"),
    [("saved_model.pb", "tensorflow", "tensorflow"), ("model.tflite", "ai_edge_litert", "litert")],
)
def test_a_missing_runtime_gives_the_install_command(repository, monkeypatch, file, library, extra):
    for name in list(sys.modules):
        if name.startswith((f"tensorgate.backends.{extra}", f"{library}.interpreter")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ConfigError, match=rf"pip install 'tensorgate\[{extra}\]'"):
        load(repository / "both/1" / file)

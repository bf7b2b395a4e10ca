"""The gRPC API, through TensorFlow Serving's own stubs."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import classification_pb2, inference_pb2, regression_pb2
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, SignatureDefMap

from tests.support.tf_models import CLASSIFY, ECHOED, PREDICT, REGRESS
from tests.support.tfserving import example_input, fails, model_spec, predict_request


def tensor(dtype, shape, **fields):
    return TensorProto(dtype=dtype, tensor_shape={"dim": [{"size": size} for size in shape]}, **fields)


def signatures(api, name):
    request = GetModelMetadataRequest(model_spec={"name": name}, metadata_field=["signature_def"])
    found = SignatureDefMap()
    assert api.prediction.GetModelMetadata(request).metadata["signature_def"].Unpack(found)
    return dict(found.signature_def)


def regress(api, given, signature="regress"):
    request = regression_pb2.RegressionRequest(model_spec=model_spec("estimator", signature), input=given)
    return [each.value for each in api.prediction.Regress(request).result.regressions]


def multi(api, *tasks):
    listed = [
        {"model_spec": model_spec(name, signature), "method_name": how} for name, signature, how in tasks
    ]
    request = inference_pb2.MultiInferenceRequest(tasks=listed, input=example_input({"x": 1.0}, {"x": 2.0}))
    return api.prediction.MultiInference(request).results


@pytest.mark.parametrize("count", [6, 90_000])
@pytest.mark.parametrize("dtype", ECHOED, ids=lambda dtype: dtype.name)
def test_every_type_comes_back_in_its_typed_field(api, dtype, count):
    values = np.random.default_rng(0).integers(-100, 100, (2, count // 2))
    if dtype == tf.string:
        x = values.astype("S").astype(object)
    else:
        x = (values + 1j * values[::-1] if dtype.is_complex else values).astype(dtype.as_numpy_dtype)
    sent = tensor("DT_QINT8", x.shape, tensor_content=x.tobytes()) if dtype.is_quantized else x
    reply = api.prediction.Predict(predict_request("echo", {"x": sent}, dtype.name)).outputs["y"]
    assert not reply.tensor_content
    np.testing.assert_array_equal(tf.make_ndarray(reply), x, strict=True)
    assert api.prediction.Predict(predict_request("echo", {"x": reply}, dtype.name)).outputs["y"] == reply


@pytest.mark.parametrize(
    ("signature", "sent", "expected"),
    [
        ("float32", tensor("DT_FLOAT", [4], float_val=[1, 2]), [1, 2, 2, 2]),
        ("float32", tensor("DT_FLOAT", [2]), [0, 0]),
        ("float32", tensor("DT_FLOAT", [1], float_val=[1, 2]), [1]),
        ("float32", tensor("DT_FLOAT", [], float_val=[5]), 5),
        ("float32", tensor("DT_FLOAT", [0], tensor_content=b"junk"), []),
        ("float32", tensor("DT_FLOAT", [1], float_val=[9], tensor_content=b"\0\0\x80?"), [1]),
        ("float32", tensor("DT_FLOAT", [100_000], float_val=[3]), [3] * 100_000),
        ("float16", tensor("DT_HALF", [2], half_val=[15360]), [1, 1]),
        ("complex64", tensor("DT_COMPLEX64", [2], scomplex_val=[1, 2]), [1 + 2j, 1 + 2j]),
        ("string", tensor("DT_STRING", [2]), [b"", b""]),
        ("string", tensor("DT_STRING", [], string_val=[b"a\0"]), b"a\0"),
        ("string", tensor("DT_STRING", [2], tensor_content=b"\1\xc8\1a" + b"b" * 200), [b"a", b"b" * 200]),
    ],
)
def test_tensors_are_read_by_tensorflows_rules(api, signature, sent, expected):
    assert api.predict("echo", {"x": sent}, signature) == {"y": expected}


@pytest.mark.parametrize(
    ("sent", "code", "cause"),
    [
        (tensor("DT_FLOAT", [2**30], float_val=[1]), "RESOURCE_EXHAUSTED", "padded"),
        (tensor("DT_STRING", [2**20], string_val=[b"x" * 4096]), "RESOURCE_EXHAUSTED", "padded"),
        (tensor("DT_FLOAT", [2**40, 2**40]), "INVALID_ARGUMENT", "limit"),
        (tensor("DT_FLOAT", [-1]), "INVALID_ARGUMENT", "0 or more"),
        (tensor("DT_FLOAT", [2], tensor_content=b"1234"), "INVALID_ARGUMENT", "expected 8"),
        (tensor("DT_STRING", [1], tensor_content=b"\5ab"), "INVALID_ARGUMENT", "lengths"),
        (tensor("DT_INT8", [1], int_val=[300]), "INVALID_ARGUMENT", "300"),
        (tensor("DT_DOUBLE", [1]), "INVALID_ARGUMENT", "expected FP32"),
        (tensor("DT_INVALID", [1]), "INVALID_ARGUMENT", "dtype 0"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(api, sent, code, cause):
    with fails(code, "'x'", cause):
        api.predict("echo", {"x": sent}, "float32")


@pytest.mark.parametrize(("asked", "ran"), [(None, 2), (0, 0), (1, 1), ("old", 1)])
def test_the_reply_names_the_version_that_ran(api, asked, ran):
    reply = api.prediction.Predict(predict_request("plus", {"x": [10.0]}, version=asked))
    assert reply.outputs["y"].float_val == [10 + ran]
    assert reply.model_spec == type(reply.model_spec)(**model_spec("plus", "serving_default", ran))


def test_version_zero_means_the_latest_where_there_is_no_such_version(api):
    assert api.predict("estimator", {"x": [1.0]}, version=0) == {"y": [3]}


@pytest.mark.parametrize(
    ("changes", "code", "message"),
    [
        ({"name": ""}, "INVALID_ARGUMENT", "names no model"),
        ({"name": "nope"}, "NOT_FOUND", "Servable not found for request: Latest(nope)"),
        ({"version": 9}, "NOT_FOUND", "Servable not found for request: Specific(plus, 9)"),
        ({"version": "new"}, "INVALID_ARGUMENT", "Unrecognized servable version label: new"),
        ({"name": "nope", "version": "old"}, "INVALID_ARGUMENT", "Unrecognized servable version label: old"),
        ({"signature": "other"}, "FAILED_PRECONDITION", 'Serving signature key "other" not found.'),
        ({"name": "echo"}, "FAILED_PRECONDITION", 'Serving signature key "serving_default" not found.'),
        ({"inputs": {}}, "INVALID_ARGUMENT", "'x' is missing"),
        ({"inputs": {"x": [1.0], "z": [1.0]}}, "INVALID_ARGUMENT", "no input 'z'"),
        ({"output_filter": ["z"]}, "INVALID_ARGUMENT", "no output 'z'"),
        ({"output_filter": ["y", "y"]}, "INVALID_ARGUMENT", "twice"),
    ],
)
def test_a_wrong_request_gets_tensorflow_servings_code(api, changes, code, message):
    with fails(code, message):
        api.predict(**{"name": "plus", "inputs": {"x": [1.0]}} | changes)


def test_the_output_filter_chooses_outputs(api):
    assert api.predict("module", {"x": [1.0], "offset": [1.0]}) == {"y": [4], "negated": [-1]}
    assert api.predict("module", {"x": [1.0], "offset": [1.0]}, output_filter=["y"]) == {"y": [4]}


def test_a_context_applies_to_each_example_that_does_not_override_it(api):
    assert regress(api, example_input({"x": 1.0}, {"x": 2.0, "n": 0}, context={"n": 100})) == [103, 5]


def test_classify_pairs_labels_with_scores(api):
    given = example_input({"x": 1.0, "s": b"cat"}, {"x": 2.0})
    request = classification_pb2.ClassificationRequest(
        model_spec=model_spec("estimator", "classify"), input=given
    )
    reply = api.prediction.Classify(request)
    found = [[(each.label, each.score) for each in row.classes] for row in reply.result.classifications]
    assert found == [[("cat", 3), ("other", -3)], [("none", 5), ("other", -5)]]
    assert (reply.model_spec.version.value, reply.model_spec.signature_name) == (7, "classify")


@pytest.mark.parametrize(
    ("examples", "signature", "cause"),
    [
        ([], "regress", "no examples"),
        ([{"x": 1}], "regress", "Key: x"),
        ([{"x": 1.0}], "nope", "no signature 'nope'"),
        ([{"x": 1.0}], "", "use Predict"),
        ([{"x": 1.0}], "classify", "'outputs'"),
        ([{"x": 1.0}], "wide", "FP32 [1, 2]"),
    ],
)
def test_regress_says_what_does_not_fit(api, examples, signature, cause):
    with fails("INVALID_ARGUMENT", cause):
        regress(api, example_input(*examples), signature)


def test_multi_inference_answers_its_tasks_in_order(api):
    first, second = multi(api, ("estimator", "regress", REGRESS), ("estimator", "classify", CLASSIFY))
    assert [each.value for each in first.regression_result.regressions] == [3, 5]
    assert [row.classes[1].score for row in second.classification_result.classifications] == [-3, -5]
    assert [result.model_spec.signature_name for result in (first, second)] == ["regress", "classify"]


@pytest.mark.parametrize(
    ("tasks", "code", "cause"),
    [
        ([], "INVALID_ARGUMENT", "no tasks"),
        ([("estimator", "regress", REGRESS)] * 2, "INVALID_ARGUMENT", "two tasks"),
        ([("estimator", "regress", REGRESS), ("plus", "", REGRESS)], "INVALID_ARGUMENT", "'plus'"),
        ([("estimator", "regress", PREDICT)], "UNIMPLEMENTED", "predict"),
    ],
)
def test_multi_inference_refuses_tasks_that_do_not_belong_together(api, tasks, code, cause):
    with fails(code, cause):
        multi(api, *tasks)


@pytest.mark.parametrize("version", ["estimator/7", "module/1"])
def test_metadata_shows_the_signatures_as_stored(api, repository, version):
    saved = saved_model_pb2.SavedModel.FromString((repository / version / "saved_model.pb").read_bytes())
    assert signatures(api, version.partition("/")[0]) == dict(saved.meta_graphs[0].signature_def)


def test_an_onnx_model_is_described_as_a_predict_signature(api):
    found = signatures(api, "add")["serving_default"]
    assert (found.method_name, found.inputs["x"].dtype) == (PREDICT, tf.float32.as_datatype_enum)
    assert [dim.size for dim in found.outputs["y"].tensor_shape.dim] == [-1, -1]


@pytest.mark.parametrize("fields", [[], ["signature_def", "other"]])
def test_metadata_has_only_signature_defs(api, fields):
    with fails("INVALID_ARGUMENT", "metadata_field"):
        api.prediction.GetModelMetadata(
            GetModelMetadataRequest(model_spec={"name": "add"}, metadata_field=fields)
        )


def test_status_lists_versions_highest_first_and_ignores_a_label(api):
    assert [each.version for each in api.status("plus", "old")] == [2, 1, 0]
    [only] = api.status("plus", 0)
    assert (only.version, only.state, only.status.error_code, only.status.error_message) == (0, 30, 0, "")
    with fails("NOT_FOUND", "Could not find version 9 of model plus"):
        api.status("plus", 9)
    with fails("NOT_FOUND", "Could not find any versions of model nope"):
        api.status("nope")

"""TensorFlow Serving's own stubs and plain HTTP, against a running server."""

from contextlib import contextmanager

import grpc
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow_serving.apis import (
    get_model_status_pb2,
    model_management_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from tests.support.ports import reserved_port
from tests.support.server import PATIENCE_S, Server

LARGE_MESSAGES = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


def ports():
    return ["--host=127.0.0.1", f"--port={reserved_port()}", f"--rest_api_port={reserved_port()}"]


def tfserving(*flags, **options):
    """Polls quickly, and gives up on a failed load at once."""
    hasty = ["--file_system_poll_wait_seconds=0.05", "--max_num_load_retries=0"]
    return Server("tfserving", *ports(), *hasty, *flags, **options)


def config_text(**models):
    """Each model is its base path, or that and more fields."""
    entries = []
    for name, model in models.items():
        path, more = model if isinstance(model, tuple) else (model, "")
        entries.append(f'config {{ name: "{name}" base_path: "{path}" model_platform: "tensorflow" {more} }}')
    return "model_config_list {\n" + "\n".join(entries) + "\n}\n"


def model_spec(name, signature="", version=None):
    spec = {"name": name, "signature_name": signature}
    if isinstance(version, str):
        return spec | {"version_label": version}
    return spec if version is None else spec | {"version": {"value": version}}


def predict_request(name, inputs, signature="", version=None, **fields):
    request = predict_pb2.PredictRequest(model_spec=model_spec(name, signature, version), **fields)
    for key, value in inputs.items():
        request.inputs[key].CopyFrom(tf.make_tensor_proto(value))  # it lets a TensorProto through
    return request


def example_input(*examples, context=None):
    def example(features):
        kinds = {float: "float_list", int: "int64_list", bytes: "bytes_list"}
        return {"features": {"feature": {k: {kinds[type(v)]: {"value": [v]}} for k, v in features.items()}}}

    listed = {"examples": [example(features) for features in examples]}
    if context is None:
        return {"example_list": listed}
    return {"example_list_with_context": listed | {"context": example(context)}}


@contextmanager
def fails(code, *words):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code, caught.value.details()
    for word in words:
        assert word in caught.value.details()


class Api:
    def __init__(self, server, channel=None):
        self.server = server
        self.http = server.http
        self.channel = channel or grpc.insecure_channel(server.grpc_address or server.address, LARGE_MESSAGES)
        self.prediction = prediction_service_pb2_grpc.PredictionServiceStub(self.channel)
        self.models = model_service_pb2_grpc.ModelServiceStub(self.channel)

    def predict(self, *arguments, timeout=PATIENCE_S, **fields):
        response = self.prediction.Predict(predict_request(*arguments, **fields), timeout)
        return {key: tf.make_ndarray(tensor).tolist() for key, tensor in response.outputs.items()}

    def post(self, path, **body):
        response = self.http.post(f"/v1/models/{path}", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def status(self, name, version=None):
        request = get_model_status_pb2.GetModelStatusRequest(model_spec=model_spec(name, version=version))
        return list(self.models.GetModelStatus(request).model_version_status)

    def states(self, name):
        return {each.version: each.State.Name(each.state) for each in self.status(name)}

    def reload(self, text, key=None, **fields):
        request = model_management_pb2.ReloadConfigRequest(**fields)
        text_format.Parse(text, request.config)
        metadata = [("authorization", f"Bearer {key}")] if key else None
        return self.models.HandleReloadConfigRequest(request, metadata=metadata)


@contextmanager
def connected(server):
    with server:
        api = Api(server)
        with api.channel:
            yield api

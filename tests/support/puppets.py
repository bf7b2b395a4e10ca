"""Triton Python models that run whatever code a request brings, so that a few processes serve many tests."""

import ast
import queue
from contextlib import contextmanager

import numpy as np
from tritonclient.utils import InferenceServerException

from tests.support import models
from tests.support.server import PATIENCE_S, infer, triton_inputs

PUPPET = """
import asyncio, json, os, threading, time
import numpy as np
import triton_python_backend_utils as pb
from sibling import NAME

LAST = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL

def show(value, **more):
    return pb.InferenceResponse([pb.Tensor("text", np.array([repr(value)], object))], **more)

def give(**arrays):
    return pb.InferenceResponse([pb.Tensor(name, array) for name, array in arrays.items()])

def refuse(message, *code):
    return pb.InferenceResponse(error=pb.TritonError(message, *code))

def bls(model, code, outputs=(), **more):
    inputs = [pb.Tensor("code", np.array([code], object))]
    return pb.InferenceRequest(model_name=model, inputs=inputs, requested_output_names=list(outputs), **more)

def view(response):
    if response.has_error():
        return int(response.error().code())
    return [eval(each.as_numpy()[0]) for each in response.output_tensors()]

def raises(function, *arguments):
    try:
        function(*arguments)
    except pb.TritonModelException:
        return True
    return False

class TritonPythonModel:
    def initialize(self, args):
        self.args, self.thread, self.gate = args, threading.get_ident(), threading.Event()

    def execute(self, requests):
        request = requests[0]
        names = dict(globals(), self=self, r=request, s=request.get_response_sender(), out=None)
        exec(pb.get_input_tensor_by_name(request, "code").as_numpy().flat[0].decode(), names)
        del names["r"], names["s"]
        return names["out"]
"""
CONFIG = """
backend: "python"
input { name: "code" data_type: TYPE_STRING dims: 1 }
input { name: "extra" data_type: TYPE_FP32 dims: -1 optional: true }
output { name: "text" data_type: TYPE_STRING dims: 1 }
output { name: "numbers" data_type: TYPE_FP32 dims: 2 }
"""
DECOUPLED = "model_transaction_policy { decoupled: true }"


def add_puppet(repository, name, more_config="", code=PUPPET):
    models.write(repository / name / "config.pbtxt", CONFIG + more_config)
    models.write(repository / name / "1/model.py", code)
    models.write(repository / name / "1/sibling.py", f"NAME = {name!r}")


def run(client, model, code, **options):
    """The outputs as their types and values, or the failure's status and message."""
    try:
        return tensors_of(infer(client, model, {"code": np.array([code], object)}, **options))
    except InferenceServerException as error:
        return error.status().removeprefix("StatusCode."), error.message()


def value(client, model, expression, before="", **options):
    """What a Python expression comes to inside the model."""
    outcome = run(client, model, f"{before}\nout = [show(({expression}))]", **options)
    assert isinstance(outcome, dict), outcome
    return ast.literal_eval(outcome["text"][1][0].decode())


def tensors_of(result):
    reply = result.get_response()
    if isinstance(reply, dict):
        outputs = [(each["name"], each["datatype"]) for each in reply.get("outputs", ())]
    else:
        outputs = [(each.name, each.datatype) for each in reply.outputs]
    return {name: (datatype, result.as_numpy(name).tolist()) for name, datatype in outputs}


class Stream:
    """A gRPC stream, on which each response is its id, its text or error, and whether it is marked final."""

    def __init__(self, client):
        self._client, self._arrived = client, queue.SimpleQueue()
        client.start_stream(lambda result, error: self._arrived.put(error or result))

    def send(self, model, code, **options):
        inputs = triton_inputs(self._client, {"code": np.array([code], object)})
        self._client.async_stream_infer(model, inputs, **options)

    def take(self):
        return self._read(self._arrived.get(timeout=PATIENCE_S))

    def rest(self):
        """Ends the stream, once every request has ended."""
        self._client.stop_stream()
        return [self._read(self._arrived.get()) for _ in range(self._arrived.qsize())]

    @staticmethod
    def _read(result):
        if isinstance(result, Exception):
            return result.message()
        reply, text = result.get_response(), result.as_numpy("text")
        shown = None if text is None else ast.literal_eval(text[0].decode())
        return reply.id, shown, reply.parameters["triton_final_response"].bool_param


@contextmanager
def streaming(client):
    try:
        yield Stream(client)
    finally:
        client.stop_stream(cancel_requests=True)

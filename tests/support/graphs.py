"""Writes graphs, and holds gRPC streams to them."""

import queue
import textwrap
from contextlib import contextmanager

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from tests.support.models import write
from tests.support.server import PATIENCE_S

TIMESTAMP = "OVMS_MP_TIMESTAMP"
LOOPBACK = """
  input_stream: "LOOPBACK:loopback" output_stream: "LOOPBACK:loopback"
  input_stream_info: { tag_index: 'LOOPBACK:0', back_edge: true }
  input_stream_handler {
    input_stream_handler: "SyncSetInputStreamHandler",
    options { [mediapipe.SyncSetInputStreamHandlerOptions.ext] { sync_set { tag_index: "LOOPBACK:0" } } }
  }
"""


def streams(inputs, outputs, tag="OVMS_PY_TENSOR"):
    return "".join(
        f'{side}_stream: "{tag}{number}:{name}"\n'
        for side, names in (("input", inputs), ("output", outputs))
        for number, name in enumerate(names)
    )


def python_node(inputs=("x",), outputs=("y",), handler="model.py", extra=""):
    return f"""node: {{
      name: "{outputs[0]}_node" calculator: "PythonExecutorCalculator"
      input_side_packet: "PYTHON_NODE_RESOURCES:py"
      {streams(inputs, outputs, "T")} {extra}
      node_options: {{
        [type.googleapis.com / mediapipe.PythonExecutorCalculatorOptions]: {{ handler_path: "{handler}" }}
      }}
    }}\n"""


def handler(execute, more=""):
    """A handler whose `execute` has this body. `note` adds a line to the server's output."""
    return (
        "import os, sys, threading\nimport numpy as np\nfrom pyovms import Tensor\n"
        "def note(text): os.write(2, f'{text}\\n'.encode())\n"
        "class OvmsPythonModel:\n    def execute(self, inputs):\n"
        f"{textwrap.indent(textwrap.dedent(execute), ' ' * 8)}\n"
        f"{textwrap.indent(textwrap.dedent(more), ' ' * 4)}\n"
    )


def python_graph(folder, execute, inputs=("x",), outputs=("y",), more="", top=""):
    write(folder / "model.py", handler(execute, more))
    node = python_node(inputs, outputs, extra=LOOPBACK if "yield" in execute else "")
    write(folder / "graph.pbtxt", top + streams(inputs, outputs) + node)


def request(model, timestamp=None, **inputs):
    """Each input is an array, or (datatype, shape, bytes)."""
    message = service_pb2.ModelInferRequest(model_name=model)
    if timestamp is not None:
        message.parameters[TIMESTAMP].int64_param = timestamp
    for name, value in inputs.items():
        if not isinstance(value, tuple):
            array = np.asarray(value)
            value = np_to_triton_dtype(array.dtype), array.shape, array.tobytes()
        message.inputs.add(name=name, datatype=value[0], shape=value[1])
        message.raw_input_contents.append(value[2])
    return message


def packet(reply):
    """The name, timestamp and values of a stream's response."""
    assert not reply.error_message
    response = reply.infer_response
    [output], [raw] = response.outputs, response.raw_output_contents
    values = np.frombuffer(raw, triton_to_np_dtype(output.datatype)).reshape(output.shape)
    return output.name, response.parameters[TIMESTAMP].int64_param, values.tolist()


@contextmanager
def stub(address, *options):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0), *options]) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


class Stream:
    def __init__(self, service):
        self._requests = queue.SimpleQueue()
        self.send = self._requests.put
        self.replies = service.ModelStreamInfer(iter(self._requests.get, None), timeout=PATIENCE_S)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.replies.cancel()
        self.send(None)

    def __next__(self):
        return next(self.replies)

    def rest(self):
        """Half-close, and read to the end."""
        self.send(None)
        return list(self.replies)

"""What the soak serves. An answer holds its request's number, its model's mark and its version."""

import json
import re
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

MARKS = {"plain": 1, "swapped": 2, "remote": 4, "isolated": 5, "heavy": 6, "neighbour": 7, "optional": 8}
MARKS |= {"trapping": 9, "looping": 10, "swelling": 11, "crashing": 12}
"""Each model adds its mark to the first column of `x`, and its version to the second."""
MEMBERS = {"pipeline": ("swapped", "plain"), "graph": ("swapped",)}
"""The models that these servables call in turn. Only the first ever changes its version."""
DEADLY = {"trapping": -(2**31), "looping": 2**60, "swelling": 2**40, "crashing": 1}
"""The second value that makes each of these trap, run for ever, take terabytes, or follow a null pointer."""
_SECOND = "second = Gather<axis=1>(x, one) most = ReduceMax<keepdims=0>(second) count = Cast<to=7>(most)"
VOCABULARY = 1000
HEAVY_SIDE = 384


def adder(name: str, version: int, padding: int = 0) -> bytes:
    """`padding` is the size of a comment, for a file that takes room and time to copy."""
    model = _parse("(float[n,2] x) => (float[n,2] y) { y = Add(x, k) }", k=np.float32([MARKS[name], version]))
    model.doc_string = " " * padding
    return model.SerializeToString()


def spoiled() -> bytes:
    """It loads and fits its callers, but every answer is NaN."""
    text = "(float[n,2] x) => (float[n,2] y) { y = Add(x, k) }"
    return _parse(text, k=np.float32([np.nan, np.nan])).SerializeToString()


def worker(name: str, products: int) -> bytes:
    """Like version 1 of an adder, after multiplying matrices that the runtime cannot work out beforehand."""
    steps = " ".join(f"m{step + 1} = MatMul(m{step}, w)" for step in range(products))
    text = f"""(float[1,2] x) => (float[1,2] y) {{
        top = ReduceMax<keepdims=0>(x) m0 = Mul(w, top) {steps}
        zero = ReduceMin<keepdims=0>(m{products}) shift = Add(k, zero) y = Add(x, shift) }}"""
    return _parse(text, k=np.float32([MARKS[name], 1]), w=np.eye(HEAVY_SIDE, dtype="f")).SerializeToString()


def trapping() -> bytes:
    """This and the next three are version 1 of an adder, unless the second value is their `DEADLY` one."""
    return _hazardous("trapping", "whole = Cast<to=6>(x) q = Div(whole, minus) last = Cast<to=1>(q)")


def looping() -> bytes:
    ports = "(int64 i, bool on, float[n,2] a) => (bool still, float[n,2] b)"
    turn = f"turn {ports} {{ still = Identity(on) b = Neg(a) }}"
    return _hazardous("looping", f"{_SECOND} last = Loop<body={turn}>(count, yes, x)")


def swelling() -> bytes:
    steps = "size = Add(count, one) all = Expand(zero, size) last = ReduceMax<keepdims=0>(all)"
    return _hazardous("swelling", f"{_SECOND} {steps}")


def crashing() -> bytes:
    return f"""
import ctypes, resource
import numpy as np
from numpy.typing import NDArray

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

def predict(x: NDArray[np.float32]) -> dict[str, NDArray[np.float32]]:
    if x[0, 1]:
        ctypes.string_at(0)
    return {{"y": x + np.float32([{MARKS["crashing"]}, 1])}}
""".encode()


def _hazardous(name: str, steps: str) -> bytes:
    """The steps make `last`, which counts for nothing in the answer."""
    text = f"""(float[n,2] x) => (float[n,2] y) {{
        {steps} nothing = Mul(last, zero) shift = Add(k, nothing) y = Add(x, shift) }}"""
    constants = {
        "minus": np.int32([-1, -1]),
        "one": np.int64([1]),
        "yes": np.array(True),
        "zero": np.float32([0]),
    }
    used = {key: value for key, value in constants.items() if re.search(rf"\b{key}\b", text)}
    return _parse(text, k=np.float32([MARKS[name], 1]), **used).SerializeToString()


def accumulator() -> bytes:
    """OpenVINO's IR for y = x + the last y. It has no weights, so the state starts from `x - x`."""
    port = '<port id="{}" precision="FP32" names="{}"><dim>1</dim><dim>2</dim></port>'
    state = 'variable_id="total" variable_type="f32" variable_shape="1,2"'
    layers = [
        ("Parameter", "opset1", 'shape="1,2" element_type="f32"', (), "x"),
        ("Subtract", "opset1", "", (0, 0), "zero"),
        ("ReadValue", "opset6", state, (1,), "last"),
        ("Add", "opset1", "", (2, 0), "y"),
        ("Assign", "opset6", 'variable_id="total"', (3,), "kept"),
        ("Result", "opset1", "", (3,), None),
    ]
    nodes, edges = [], []
    for number, (kind, opset, data, sources, output) in enumerate(layers):
        inputs = "".join(port.format(place, "") for place in range(len(sources)))
        outputs = f"<output>{port.format(9, output)}</output>" if output else ""
        nodes.append(
            f'<layer id="{number}" name="{output or "end"}" type="{kind}" version="{opset}">'
            f"<data {data}/><input>{inputs}</input>{outputs}</layer>"
        )
        edges += [
            f'<edge from-layer="{source}" from-port="9" to-layer="{number}" to-port="{place}"/>'
            for place, source in enumerate(sources)
        ]
    body = f"<layers>{''.join(nodes)}</layers><edges>{''.join(edges)}</edges>"
    return f'<net name="sum" version="11">{body}</net>'.encode()


def embedder() -> dict[str, bytes]:
    """The files of a model whose vector for the text "wA wB wC" is (A + 1000 B, C)."""
    text = """(int64[n,t] input_ids, int64[n,t] attention_mask) => (float[n,2] sentence_embedding) {
        wide = Pad(input_ids, pads) first = Slice(wide, start, end, axis)
        ids = Cast<to=1>(first) sentence_embedding = MatMul(ids, weights) }"""
    integers = {"pads": [0, 0, 0, 3], "start": [0], "end": [3], "axis": [1]}
    constants = {name: np.array(value, np.int64) for name, value in integers.items()}
    model = _parse(text, weights=np.float32([[1, 0], [VOCABULARY, 0], [0, 1]]), **constants)
    words = {f"w{number}": number for number in range(VOCABULARY)}
    documents = {
        "tokenizer.json": {
            "version": "1.0",
            "pre_tokenizer": {"type": "Whitespace"},
            "model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"},
        },
        "config.json": {"architectures": ["BertModel"], "model_type": "bert", "vocab_size": VOCABULARY},
        "modules.json": [{"type": "sentence_transformers.models.Transformer"}],
    }
    files = {name: json.dumps(document).encode() for name, document in documents.items()}
    return files | {"model.onnx": model.SerializeToString()}


def chain(name: str, *models: str) -> dict[str, Any]:
    """A pipeline that takes `x` through each model in turn."""
    nodes, source = [], {"node_name": "request", "data_item": "x"}
    for model in models:
        nodes.append(
            {
                "name": f"{model}_node",
                "type": "DL model",
                "model_name": model,
                "inputs": [{"x": source}],
                "outputs": [{"data_item": "y", "alias": "y"}],
            }
        )
        source = {"node_name": f"{model}_node", "data_item": "y"}
    return {"name": name, "inputs": ["x"], "nodes": nodes, "outputs": [{"y": source}]}


def calling_graph(model: str) -> str:
    options = "node_options {{ [type.googleapis.com/mediapipe.{}CalculatorOptions] {{ {} }} }}"
    names = (
        'tag_to_input_tensor_names { key: "OVTENSOR" value: "x" } '
        'tag_to_output_tensor_names { key: "OVTENSOR" value: "y" }'
    )
    return f"""
        input_stream: "OVTENSOR:x" output_stream: "OVTENSOR:y"
        node {{
          calculator: "OpenVINOModelServerSessionCalculator" output_side_packet: "SESSION:session"
          {options.format("OpenVINOModelServerSession", f'servable_name: "{model}"')}
        }}
        node {{
          calculator: "OpenVINOInferenceCalculator" input_side_packet: "SESSION:session"
          input_stream: "OVTENSOR:x" output_stream: "OVTENSOR:y"
          {options.format("OpenVINOInference", names)}
        }}"""


def _parse(graph: str, **constants: np.ndarray) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> soak {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    return model

"""Short ways to write pipelines, and the small models that they use."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnx

import tensorgate
from tensorgate.core.servable import Call
from tests.support.models import write

INCLUDE = Path(tensorgate.__file__).parent / "pipelines/include"

MODELS = {
    "twice": "(float[1,2] x) => (float[1,2] y) { y = Add(x, x) }",
    "minus": "(float[1,2] p, float[1,2] q) => (float[1,2] d) { d = Sub(p, q) }",
    "fan": "(float[1,2] x) => (float[3,1,2] y) <float[3,1,1] k = {0, 10, 20}> { y = Add(x, k) }",
    "total": "(float[3,1,2] x) => (float[1,2] y) <int64[1] a = {0}> { y = ReduceSum<keepdims=0>(x, a) }",
    "rows": "(float[n,2] x) => (float[n,2] y) { y = Add(x, x) }",
}


def onnx_text(text):
    header = '<ir_version: 9, opset_import: ["" : 17]> test '
    return onnx.parser.parse_model(header + text).SerializeToString()


def links(sources):
    """{"x": "node.alias"}"""
    parts = {name: source.split(".", 1) for name, source in sources.items()}
    return [{name: {"node_name": node, "data_item": item}} for name, (node, item) in parts.items()]


def node(name, runs, inputs, outputs="y", split=None, gather=None, **more):
    """`runs` is a model, `library:NAME` or `FILE.py:FUNCTION`. An output is `NAME` or `NAME:ALIAS`."""
    match runs.split(":"):
        case [model]:
            entry = {"type": "DL model", "model_name": model}
        case ["library", library]:
            entry = {"type": "custom", "library_name": library}
        case [file, function]:
            entry = {"type": "python", "file": file, "function": function}
    pairs = [output.split(":") for output in outputs.split()]
    entry |= {"name": name, "inputs": links(inputs), "demultiply_count": split, "gather_from_node": gather}
    entry["outputs"] = [{"data_item": pair[0], "alias": pair[-1]} for pair in pairs]
    return {key: value for key, value in (entry | more).items() if value is not None}


def pipeline(name, nodes, outputs, inputs=("v",), split=None):
    entry = {"name": name, "inputs": list(inputs), "nodes": nodes, "outputs": links(outputs)}
    return entry if split is None else entry | {"demultiply_count": split}


def write_config(folder, pipelines, models=MODELS, libraries=None, settings=None):
    """`settings` has more keys for a model, by its name. A model that is on disk already is left alone."""
    for name, text in models.items():
        if not (folder / name).exists():
            write(folder / name / "1/model.onnx", onnx_text(text) if isinstance(text, str) else text)
    config = {
        "model_config_list": [
            {"config": {"name": name, "base_path": name, **(settings or {}).get(name, {})}} for name in models
        ],
        "custom_node_library_config_list": [
            {"name": name, "base_path": str(path)} for name, path in (libraries or {}).items()
        ],
        "pipeline_config_list": pipelines,
    }
    return write(folder / "config.json", json.dumps(config))


def compile_library(source, library, *flags):
    command = ["cc", "-std=c11", "-Wall", "-Werror", "-shared", "-fPIC", f"-I{INCLUDE}", *flags]
    subprocess.run([*command, "-o", library, source], check=True)
    return library


async def call(engine, name, inputs, **options):
    with engine.lease(name, None, Call(**options)) as leased:
        return await leased.infer(inputs)


def floats(values, shape=None):
    array = np.array(values, np.float32)
    return array.reshape(shape) if shape else array


DIAMOND = [
    node("n3", "minus", {"p": "n2.v4", "q": "request.v"}, "d:v3"),
    node("n1", "twice", {"x": "request.v"}, "y:v2"),
    node("n2", "twice", {"x": "n1.v2"}, "y:v4"),
]
DIAMOND_OUTPUTS = {"triple": "n3.v3", "double": "n1.v2"}
SPLIT = node("split", "fan", {"x": "request.v"}, "y:part", split=3)
WORK = node("work", "twice", {"x": "split.part"}, "y:big")
JOIN = node("join", "total", {"x": "work.big"}, "y:sum", gather="split")

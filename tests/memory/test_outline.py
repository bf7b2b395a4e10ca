import numpy as np
import onnx
from onnx import TensorProto, helper

from tensorgate.core.protos.onnx_outline import external_files, outline
from tests.support.models import write


def external(location):
    tensor = TensorProto(name=location, data_type=TensorProto.FLOAT, dims=[1], data_location="EXTERNAL")
    tensor.external_data.add(key="location", value=location)
    return tensor


def constant(location):
    return helper.make_node("Constant", [], ["c"], value=external(location))


def test_weight_files_are_found_wherever_a_model_may_name_one(tmp_path):
    branch = helper.make_graph([constant("in-branch")], "branch", [], [], [external("of-branch")])
    large = onnx.numpy_helper.from_array(np.zeros(2**16, np.float32), "large")
    nodes = [
        constant("in-node"),
        helper.make_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch),
    ]
    graph = helper.make_graph(nodes, "main", [], [], [large, external("main")])
    function = helper.make_function("own", "f", [], ["c"], [constant("in-function")], [])
    model = helper.make_model(graph, functions=[function])
    helper.set_model_props(model, {"location": "Oslo"})
    found = external_files(outline(write(tmp_path / "model.onnx", model.SerializeToString())))
    assert found == ["in-branch", "in-function", "in-node", "main", "of-branch"]


def test_a_file_that_is_not_onnx_names_none(tmp_path):
    assert external_files(outline(write(tmp_path / "model.onnx", "not a model"))) == []

"""A graph that counts its own runs shows how many a MultiInference call takes."""

import pytest
import tensorflow as tf
from tensorflow_serving.apis.inference_pb2 import MultiInferenceRequest

from tests.support.tf_models import REGRESS, signature, tf1, v1
from tests.support.tfserving import connected, example_input, model_spec, tfserving


@pytest.mark.system
def test_tasks_that_read_one_tensor_share_one_run(tmp_path):
    with tf1(tmp_path / "1") as signatures:
        runs = v1.assign_add(v1.Variable(0.0, use_resource=False), 1.0)
        shared, own = v1.placeholder(tf.string), v1.placeholder(tf.string)
        for name, examples, factor in [("one", shared, 1), ("ten", shared, 10), ("apart", own, 100)]:
            value = tf.fill(tf.shape(examples), runs * factor)
            signatures[name] = signature({"inputs": examples}, {"outputs": value}, REGRESS)

    with connected(tfserving("--model_name=m", f"--model_base_path={tmp_path}")) as api:

        def regress(*names):
            tasks = [{"model_spec": model_spec("m", name), "method_name": REGRESS} for name in names]
            reply = api.prediction.MultiInference(MultiInferenceRequest(tasks=tasks, input=example_input({})))
            return [each.regression_result.regressions[0].value for each in reply.results]

        assert regress("ten", "one") == [10, 1]
        assert regress("one", "apart") == [2, 300]

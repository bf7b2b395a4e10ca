"""A one-node Ray cluster on loopback, with the deployments that one would write by hand for KServe's JSON.

Arguments: the port of Ray's proxy, the file that gets the cluster's address, and the ONNX model.
"""

import asyncio
import signal
import sys
from pathlib import Path

import numpy as np
import ray
from ray import serve

from tensorgate.scaling.ray import connection


def reply(y):
    return {"outputs": [{"name": "y", "datatype": "FP32", "shape": y.shape, "data": y.ravel().tolist()}]}


async def read(request):
    [x] = (await request.json())["inputs"]
    return np.array(x["data"], np.float32).reshape(x["shape"])


class Waits:
    def __init__(self):
        connection.confine_replica()
        self.one_at_a_time = asyncio.Lock()

    async def __call__(self, request):
        if request.method == "GET":
            return {}
        x = await read(request)
        async with self.one_at_a_time:
            await asyncio.sleep(0.02)
        return reply(x + 1)


class Adds:
    def __init__(self, file):
        import onnxruntime

        connection.confine_replica()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(file, options)

    async def __call__(self, request):
        if request.method == "GET":
            return {}
        return reply(self.session.run(None, {"x": await read(request)})[0])


def target(kind, name, replicas, *arguments):
    deployment = serve.deployment(
        kind,
        num_replicas=replicas,
        max_ongoing_requests=256,
        ray_actor_options={"num_cpus": 0},
        logging_config={"enable_access_log": False},
    )
    return serve.RunTarget(deployment.bind(*arguments), name, f"/v2/models/{name}")


if __name__ == "__main__":
    port, address_file, model = sys.argv[1:]
    with connection.without_api_server():
        context = ray.init("local", resources=dict(connection.NO_TPUS), object_store_memory=2**27)
    Path(address_file).write_text(context.address_info["gcs_address"])
    serve.start(
        http_options={"host": "127.0.0.1", "port": int(port)}, logging_config={"enable_access_log": False}
    )
    serve.run_many([target(Waits, "four", 4), target(Adds, "add_one", 1, model)])
    signal.pause()

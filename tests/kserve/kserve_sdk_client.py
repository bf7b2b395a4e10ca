"""Calls the model `add` through the kserve SDK, which cannot share a process with tritonclient."""

import asyncio
import json
import sys

import kserve
import numpy as np

X = np.array([[1, 2.5, -3]], np.float32)


def request(raw):
    tensor = kserve.InferInput("x", [1, 3], "FP32", X[0].tolist())
    if raw:
        tensor.set_data_from_numpy(X, binary_data=True)
    return kserve.InferRequest("add", [tensor])


async def over_rest(address, raw):
    client, url = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")), f"http://{address}"
    health = await client.is_server_live(url), await client.is_server_ready(url)
    return *health, await client.is_model_ready(url, "add"), await client.infer(url, request(raw), "add")


async def over_grpc(address, raw):
    async with kserve.InferenceGRPCClient(address) as client:
        health = await client.is_server_live(), await client.is_server_ready()
        return *health, await client.is_model_ready("add"), await client.infer(request(raw))


answers = [asyncio.run(call(sys.argv[1], raw)) for call in (over_rest, over_grpc) for raw in (False, True)]
print(json.dumps([[*health, reply.outputs[0].as_numpy().tolist()] for *health, reply in answers]))

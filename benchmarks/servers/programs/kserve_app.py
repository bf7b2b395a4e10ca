"""An ONNX model on KServe's model server. Arguments: name, path, threads, REST port, gRPC port."""

import logging
import sys

import grpc
import kserve
import uvicorn
from kserve.utils.numpy_codec import from_np_dtype
from onnx_session import Session


class OnnxModel(kserve.Model):
    def __init__(self, name: str, session: Session) -> None:
        super().__init__(name)
        self.session = session
        self.ready = True

    async def predict(
        self, payload: kserve.InferRequest, headers: dict | None = None
    ) -> kserve.InferResponse:
        outputs = self.session.run({x.name: x.as_numpy() for x in payload.inputs})
        tensors = [
            kserve.InferOutput(name, list(y.shape), from_np_dtype(y.dtype), y) for name, y in outputs.items()
        ]
        return kserve.InferResponse(payload.id or "", self.name, tensors)


def bind_to_loopback() -> None:
    """KServe has no setting for its host, and would listen on every interface."""
    configure, make_server = uvicorn.Config.__init__, grpc.aio.server

    def loopback_config(self: uvicorn.Config, *args: object, **settings: object) -> None:
        configure(self, *args, **settings | {"host": "127.0.0.1"})

    def loopback_server(*args: object, **settings: object) -> grpc.aio.Server:
        server = make_server(*args, **settings)
        listen = server.add_insecure_port
        server.add_insecure_port = lambda address: listen(f"127.0.0.1:{address.rpartition(':')[2]}")
        return server

    uvicorn.Config.__init__, grpc.aio.server = loopback_config, loopback_server


if __name__ == "__main__":
    name, path, threads, rest_port, grpc_port = sys.argv[1:]
    bind_to_loopback()
    logging.disable(logging.INFO)
    server = kserve.ModelServer(
        http_port=int(rest_port), grpc_port=int(grpc_port), enable_latency_logging=False
    )
    server.start([OnnxModel(name, Session(path, int(threads)))])

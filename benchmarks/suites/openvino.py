"""The same ONNX models on each of Tensorgate's two runtimes for them."""

from collections.abc import Iterator

from benchmarks.calls import infer
from benchmarks.cases import Case, Target
from benchmarks.load import under_load
from benchmarks.models import ADD_ONE, MINILM, floats, tokens
from benchmarks.process import Server
from benchmarks.servers import tensorgate


def on(runtime: str) -> Server:
    return tensorgate.server(
        lambda _: ["--runtime", runtime, *(f"{model.name}={model.path}" for model in (ADD_ONE, MINILM))],
        f"tensorgate-{runtime}",
    )


def cases() -> Iterator[Case]:
    servers = [on("openvino"), on("onnxruntime")]
    for name, title, call in [
        ("small", "10 floats", infer("grpc", ADD_ONE, floats(10))),
        ("minilm", "all-MiniLM-L6-v2, 16 tokens", infer("grpc", MINILM, tokens(16))),
    ]:
        yield Case(
            name,
            f"{title}, gRPC, 32 in flight",
            [under_load(server, call, 32) for server in servers],
            [Target("tensorgate-onnxruntime", subject="tensorgate-openvino")],
        )

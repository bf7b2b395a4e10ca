import asyncio
import signal

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tensorgate.core.protos import schema
from tensorgate.core.servable import Call
from tensorgate.protocols import introspection
from tests.support import models
from tests.support.server import PATIENCE_S, serve

KSERVE = "inference.GRPCInferenceService"
Status = health_pb2.HealthCheckResponse


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.write(tmp_path_factory.mktemp("models") / "add.onnx", models.add())


@pytest.fixture(scope="module")
def server(model):
    with serve(model) as running:
        yield running


@pytest.fixture(params=["address", "grpc_address"])
def channel(request, server):
    with grpc.insecure_channel(getattr(server, request.param)) as connected:
        yield connected


def watch(channel, service=""):
    return health_pb2_grpc.HealthStub(channel).Watch(
        health_pb2.HealthCheckRequest(service=service), PATIENCE_S
    )


def reflect(channel, version, *questions):
    info = channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    return list(info(reflection_pb2.ServerReflectionRequest(**question) for question in questions))


@pytest.mark.parametrize("service", ["", KSERVE, "GRPCInferenceService"])
def test_the_server_and_its_services_are_healthy(channel, service):
    request = health_pb2.HealthCheckRequest(service=service)
    assert health_pb2_grpc.HealthStub(channel).Check(request).status == Status.SERVING


def test_an_unknown_service_is_not_found(channel):
    with pytest.raises(grpc.RpcError, match=KSERVE) as failure:
        health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service="absent"))
    assert failure.value.code() == grpc.StatusCode.NOT_FOUND
    watching = watch(channel, "absent")
    assert next(watching).status == Status.SERVICE_UNKNOWN
    watching.cancel()


def test_health_lists_the_services(channel):
    reply = channel.unary_unary("/grpc.health.v1.Health/List")(b"")
    statuses = schema("health").HealthListResponse.FromString(reply).statuses
    assert statuses[""].status == statuses[KSERVE].status == Status.SERVING


def test_watchers_hear_of_the_shutdown_and_do_not_hold_it_up(model):
    with (
        serve(model) as server,
        grpc.insecure_channel(server.address) as shared,
        grpc.insecure_channel(server.grpc_address) as separate,
    ):
        watchers = [watch(shared), watch(separate)]
        assert [next(watcher).status for watcher in watchers] == [Status.SERVING] * 2
        server.process.send_signal(signal.SIGTERM)
        for watcher in watchers:  # a stream that the server had to cut off would raise
            assert [reply.status for reply in watcher] == [Status.NOT_SERVING]
        assert server.process.wait(PATIENCE_S) == 0


def test_a_watcher_hears_of_the_end_of_start_up():
    async def statuses():
        async def request():
            yield b""

        ready = False
        health = introspection.HealthService(lambda: ready, set())
        async for (reply,) in health.watch(request(), Call()):
            yield Status.FromString(reply).status
            ready = not ready

    async def heard():
        return [status async for status in statuses()]

    assert asyncio.run(heard()) == [Status.NOT_SERVING, Status.SERVING, Status.NOT_SERVING]


def test_a_client_with_no_proto_file_can_call_a_model(channel):
    pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
    method = pool.FindServiceByName(KSERVE).FindMethodByName("ModelMetadata")
    request, response = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
    call = channel.unary_unary(f"/{KSERVE}/{method.name}", request.SerializeToString, response.FromString)
    assert [tensor.name for tensor in call(request(name="add")).inputs] == ["x"]


def test_every_listed_service_is_described(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    pool = descriptor_pool.DescriptorPool(database)
    services = list(database.get_services())
    assert {KSERVE, "grpc.health.v1.Health", "grpc.reflection.v1.ServerReflection"} <= set(services)
    assert all(pool.FindServiceByName(service).methods for service in services)


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_one_stream_answers_every_kind_of_question(channel, version):
    message = "inference.ModelInferRequest"
    *failures, by_method, by_name, numbers = reflect(
        channel,
        version,
        {"file_containing_symbol": "absent.Thing"},
        {"file_containing_symbol": "\0."},
        {"file_by_filename": "../health.proto"},
        {"file_containing_extension": {"containing_type": message, "extension_number": 100}},
        {},
        {"file_containing_symbol": "grpc.reflection.v1alpha.ServerReflection.ServerReflectionInfo"},
        {"file_by_filename": "reflection.proto"},
        {"all_extension_numbers_of_type": message, "host": "here"},
    )
    assert [reply.error_response.error_code for reply in failures] == [5, 5, 5, 5, 3]
    _, imported = by_method.file_descriptor_response.file_descriptor_proto
    assert by_name.file_descriptor_response.file_descriptor_proto == [imported]
    assert numbers.all_extension_numbers_response.base_type_name == message
    assert numbers.valid_host == numbers.original_request.host == "here"

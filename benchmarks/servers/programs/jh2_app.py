"""Small unary gRPC calls on `jh2`, with no limits or errors. Arguments: the model's name and path, a port."""

import asyncio
import sys

import uvloop
from jh2.config import H2Configuration
from jh2.connection import H2Connection
from jh2.events import DataReceived, RequestReceived, StreamEnded

from tensorgate.config.server import ServerSettings
from tensorgate.core.servable import Call
from tensorgate.engine import ServerCore
from tensorgate.server.app import App
from tensorgate.server.tuning import tune_process

HEAD = [(b":status", b"200"), (b"content-type", b"application/grpc")]
OK = [(b"grpc-status", b"0")]
UNCHECKED = H2Configuration(
    client_side=False,
    validate_inbound_headers=False,
    validate_outbound_headers=False,
    normalize_inbound_headers=False,
    normalize_outbound_headers=False,
)


class Protocol(asyncio.Protocol):
    def connection_made(self, transport) -> None:
        self.transport, self.http2 = transport, H2Connection(UNCHECKED)
        self.paths, self.bodies, self.tasks, self.flush_due = {}, {}, {}, False
        self.http2.initiate_connection()

    def data_received(self, data: bytes) -> None:
        for event in self.http2.receive_data(data):
            if isinstance(event, RequestReceived):
                self.paths[event.stream_id], self.bodies[event.stream_id] = dict(event.headers)[b":path"], b""
            elif isinstance(event, DataReceived):
                self.bodies[event.stream_id] += event.data
                self.http2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, StreamEnded):
                self.tasks[event.stream_id] = asyncio.create_task(self.answer(event.stream_id))
        self.flush()

    async def answer(self, stream: int) -> None:
        method = methods[self.paths.pop(stream).decode()]
        reply = b"".join(await method.handler(self.bodies.pop(stream)[5:], Call()))
        self.http2.send_headers(stream, HEAD)
        self.http2.send_data(stream, len(reply).to_bytes(5) + reply)
        self.http2.send_headers(stream, OK, end_stream=True)
        del self.tasks[stream]
        if not self.flush_due:
            self.flush_due = True
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        self.flush_due = False
        self.transport.write(self.http2.data_to_send())


async def serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(Protocol, "127.0.0.1", port)
    await server.serve_forever()


if __name__ == "__main__":
    engine = ServerCore(f"{sys.argv[1]}={sys.argv[2]}")
    engine.start()
    methods = App(engine, ServerSettings(None)).methods
    tune_process()
    uvloop.run(serve(int(sys.argv[3])))

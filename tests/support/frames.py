"""Sends gRPC bodies that no gRPC client would."""

import socket

import h2.connection


def grpc_status(address, path, body):
    host, port = address.rsplit(":", 1)
    connection = h2.connection.H2Connection()
    connection.initiate_connection()
    pseudo = [(":method", "POST"), (":scheme", "http"), (":authority", address), (":path", path)]
    connection.send_headers(1, [*pseudo, ("content-type", "application/grpc"), ("te", "trailers")])
    connection.send_data(1, body, end_stream=True)
    with socket.create_connection((host, int(port)), timeout=60) as wire:
        wire.sendall(connection.data_to_send())
        while data := wire.recv(65536):
            for event in connection.receive_data(data):
                if b"grpc-status" in dict(getattr(event, "headers", ())):
                    return int(dict(event.headers)[b"grpc-status"])
    raise AssertionError("the connection closed with no status")

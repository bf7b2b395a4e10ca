"""Sockets: the ASGI app, the two gRPC bindings, and the life of the process that serves them."""

"""From a socket to a protocol's handler, and the life of the process that serves them.

port          listens, and gives each client a `connection`, which `http1` or `http2` reads
inbox         gathers a request's bytes, within the limits on memory
rest, grpc    check the key, call the handler, and spell its answer
app           every protocol's routes and methods, also as an ASGI app
"""

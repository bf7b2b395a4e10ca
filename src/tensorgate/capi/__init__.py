"""The C API of OpenVINO Model Server, over our engine.

`library/` holds the C++ that `build.py` compiles. It keeps requests, responses and statuses to itself, and
calls the methods of one `server.CApiServer` for the rest.
"""

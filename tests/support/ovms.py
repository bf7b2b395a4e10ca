"""`tensorgate ovms` on loopback, and its config file."""

import json

from tests.support.models import write
from tests.support.ports import reserved_port
from tests.support.server import Server

LOOPBACK = ("--grpc_bind_address", "127.0.0.1", "--rest_bind_address", "127.0.0.1")


def ovms_flags():
    """Two free ports on loopback."""
    return (*LOOPBACK, "--port", reserved_port(), "--rest_port", reserved_port())


def ovms(*arguments, **options):
    """Polls quickly, unless the arguments say otherwise."""
    return Server("ovms", *ovms_flags(), "--file_system_poll_wait_seconds", 0.05, *arguments, **options)


def config_text(*models, **sections):
    return json.dumps({"model_config_list": [{"config": model} for model in models], **sections}, indent=2)


def write_config(file, *models, **sections):
    return write(file, config_text(*models, **sections))


def _adding(name, source, item):
    return {
        "name": name,
        "type": "DL model",
        "model_name": "m",
        "inputs": [{"x": {"node_name": source, "data_item": item}}],
        "outputs": [{"data_item": "y", "alias": "y"}],
    }


ADD_TWICE = {
    "name": "twice",
    "inputs": ["x"],
    "nodes": [_adding("first", "request", "x"), _adding("second", "first", "y")],
    "outputs": [{"y": {"node_name": "second", "data_item": "y"}}],
}
"""A pipeline that runs the model `m` on its own output."""

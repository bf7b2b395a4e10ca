"""Object stores on loopback, and a relay in front of them that can fail."""

import base64
import os
import re
import selectors
import socket
import sys
import threading
from contextlib import contextmanager, suppress

import boto3
from azure.storage.blob import BlobServiceClient
from botocore.config import Config

from tests.support.server import Server

AZURE_ACCOUNT = "tests"
AZURE_KEY = base64.b64encode(b"a key for the tests alone").decode()
_CLOUD_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|S3|STORAGE)_.*|.*_proxy|.*_CA_BUNDLE", re.IGNORECASE)


def environment(**variables):
    """This process's, without any real account or proxy."""
    kept = {name: value for name, value in os.environ.items() if not _CLOUD_VARIABLE.fullmatch(name)}
    places = ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "CLOUDSDK_CONFIG")
    no_files = dict.fromkeys(places, os.devnull)
    return kept | no_files | {name: str(value) for name, value in variables.items()}


@contextmanager
def _running(command, **variables):
    """Yields the port that it announces."""
    service = Server(command=command, env=environment(**variables))
    try:
        yield int(re.search(r"127\.0\.0\.1:(\d+)", service.wait_for(r"(Running|listens) on http"))[1])
    finally:
        service.stop()


class S3:
    """A bucket in moto. Google's XML API lists and reads in the same way."""

    def __init__(self, port, name):
        self.port, self.name = port, name
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://127.0.0.1:{port}",
            aws_access_key_id="dummy",
            aws_secret_access_key="dummy",
            config=Config(proxies={}),
        )
        self.client.create_bucket(Bucket=name)

    def put(self, key, content, public=True):
        access = "public-read" if public else "private"
        self.client.put_object(Bucket=self.name, Key=key, Body=content, ACL=access)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)


class Azure:
    """A container in Azurite."""

    def __init__(self, port, name):
        self.port, self.name = port, name
        service = BlobServiceClient.from_connection_string(connection_string(port), use_env_settings=False)
        self.client = service.create_container(name)

    def put(self, key, content):
        self.client.upload_blob(key, content, overwrite=True)

    def delete(self, key):
        self.client.delete_blob(key)


def connection_string(port, secret=f"AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY}"):
    return f"DefaultEndpointsProtocol=http;{secret};BlobEndpoint=http://127.0.0.1:{port}/{AZURE_ACCOUNT};"


def moto():
    return _running([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "0"])


def azurite():
    flags = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", "0", *flags]
    return _running(command, AZURITE_ACCOUNTS=f"{AZURE_ACCOUNT}:{AZURE_KEY}")


class Relay:
    """Passes requests on to a port and keeps them. `fault` may be set to "drop", "hang" or a reply."""

    def __init__(self, target, tls=None):
        self.fault = None
        self.requests = []
        self.before = lambda request: None
        self._target = target
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._tls = tls
        self.port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def paths(self):
        return [request.split()[1] for request in self.requests]

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=[self._listener.accept()[0]], daemon=True).start()

    def _carry(self, client):
        with (
            suppress(OSError),
            client,
            self._tls.wrap_socket(client, server_side=True) if self._tls else client as client,
            socket.create_connection(("127.0.0.1", self._target)) as service,
            selectors.DefaultSelector() as ready,
        ):
            ready.register(client, selectors.EVENT_READ)
            ready.register(service, selectors.EVENT_READ)
            while data := (source := ready.select()[0][0].fileobj).recv(1 << 20):
                if source is service:
                    client.sendall(data)
                    continue
                self.requests.append(data.decode())  # a GET is small enough to arrive whole
                self.before(data.decode())
                if (fault := self.fault) is None:
                    service.sendall(data)
                elif fault != "hang":
                    client.sendall(b"" if fault == "drop" else fault)
                    return


def reply(status, body=""):
    return f"HTTP/1.1 {status} No\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()

"""Types a page's commands as a reader would, but on loopback, on free ports and in a folder of its own."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.docs.pages import words
from tests.support.ovms import ovms_flags
from tests.support.ports import reserved_port
from tests.support.server import PATIENCE_S, Server
from tests.support.triton import ON_LOOPBACK

_USUAL_ADDRESS = re.compile(r"(127\.0\.0\.1|localhost):(8000|8501)")
_PRELUDE = f"""
tensorgate() {{ {shlex.quote(sys.executable)} -m tensorgate "$@"; }}
curl() {{ command curl --silent --show-error --fail-with-body "$@"; }}
"""
_ON_LOOPBACK = {
    "serve": lambda: ("--host", "127.0.0.1", "--port", 0),
    "ovms": ovms_flags,
    "triton": lambda: ON_LOOPBACK,
    "tfserving": lambda: (
        "--host=127.0.0.1",
        f"--port={reserved_port()}",
        f"--rest_api_port={reserved_port()}",
    ),
}


class Terminal:
    """A server runs until a different one starts. Install lines are passed over."""

    def __init__(self, folder):
        self.folder = folder
        self.server = self._started_with = None
        self.address = None
        """What the usual address stands for: that of the latest server, unless a test sets another."""

    def type(self, block, replacing=None, adding=""):
        """The output of each command that ends by itself. `adding` goes after each `tensorgate` command."""
        outputs = []
        for command, shown in block.commands():
            for old, new in (replacing or {}).items():
                command = command.replace(old, str(new))
            if words(command)[0] == "tensorgate":
                command = f"{shlex.join(words(command))} {adding}"
            if (output := self.enter(command)) is not None:
                assert shown is None or output.strip() == shown.strip()
                outputs.append(output)
        return outputs

    def enter(self, command):
        command = re.sub(r"(?<=[ =])/models\b", f"{self.folder}/models", command)
        command = self._localised(command.replace("0.0.0.0", "127.0.0.1"))
        match words(command):
            case ["pip", "install", *_]:
                return None
            case ["tensorgate", kind, *rest] if kind in _ON_LOOPBACK and not _is_chore(rest):
                self._serve(kind, *rest)
                return None
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        result = subprocess.run(
            ["bash", "-ec", _PRELUDE + command],
            cwd=self.folder,
            env=os.environ | {"PATH": path, "no_proxy": "*", "COLUMNS": "200"},
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
        return result.stdout

    def python(self, block, **given):
        """Runs it here, and returns its variables."""
        exec(self._localised(block.text), given)
        return given

    def close(self):
        if self.server:
            server, self.server = self.server, None
            assert server.stop() == 0, server.output

    def _serve(self, kind, *arguments):
        if not self.server or self._started_with != (kind, arguments):
            self.close()
            self.server = Server(kind, *arguments, *_ON_LOOPBACK[kind](), cwd=self.folder).__enter__()
            self.address, self._started_with = self.server.address, (kind, arguments)

    def _localised(self, text):
        """A page may name any host, and a test must reach none but its own server."""
        assert self.address or not _USUAL_ADDRESS.search(text), f"no server is running for {text}"
        text = _USUAL_ADDRESS.sub(str(self.address), text)
        hosts = set(re.findall(r"\w+://([^/\s\"']*)", text))
        assert hosts <= {self.address}, f"this would leave the test's own server: {text}"
        return text


def _is_chore(arguments):
    return bool({"--list_models", "--add_to_config", "--remove_from_config"} & set(arguments))

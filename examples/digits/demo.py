"""Starts a server for the digit classifier, sends it a handwritten digit, and shows the answer."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from rich.console import Console

HERE = Path(os.path.relpath(Path(__file__).parent))
MODEL = HERE / "digits.onnx"
REQUEST = HERE / "request.json"
SHADES = " ░▒▓█"
FULL_INK = 16
BAR_WIDTH = 30

console = Console(highlight=False, markup=False, soft_wrap=True)


@contextmanager
def server() -> Iterator[str]:
    """The URL of a server on a free port, which stops when the block ends."""
    console.print(f"$ tensorgate serve {MODEL} --port 0", style="bold")
    command = [sys.executable, "-m", "tensorgate", "serve", MODEL, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stdout:
                console.print(line, end="", style="dim")
                if line.startswith("Ready on "):
                    yield line.split()[2]
                    break
            else:
                sys.exit("The server stopped before it was ready.")
        finally:
            process.terminate()
            process.communicate()


def draw(image: list[list[float]]) -> None:
    for row in image:
        shades = (SHADES[round(pixel / FULL_INK * (len(SHADES) - 1))] for pixel in row)
        console.print("    " + "".join(shade * 2 for shade in shades))


def infer(url: str, body: bytes) -> dict[str, list[float]]:
    request = Request(url, body, {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=30) as response:  # loopback needs no proxy
        return {output["name"]: output["data"] for output in json.load(response)["outputs"]}


def main() -> None:
    sys.stdout.reconfigure(errors="replace")
    body = REQUEST.read_bytes()
    with server() as origin:
        url = f"{origin}/v2/models/digits/infer"
        console.print(f"\nPOST {url} with {REQUEST}, which holds this image:\n", style="bold")
        draw(json.loads(body)["inputs"][0]["data"][0])
        outputs = infer(url, body)

    console.print()
    for digit, probability in enumerate(outputs["probabilities"]):
        console.print(f"    {digit} {probability:6.1%} {'█' * round(probability * BAR_WIDTH)}".rstrip())
    console.print(f"\nThe model reads it as a {outputs['digit'][0]}.", style="bold green")


if __name__ == "__main__":
    main()

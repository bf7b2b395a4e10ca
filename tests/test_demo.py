import json
import re
import socket
import subprocess
import sys
from pathlib import Path

DIGITS = Path(__file__).parents[1] / "examples/digits"


def test_the_demo_reads_the_held_out_digit_and_stops_its_server(tmp_path):
    demo = subprocess.run([sys.executable, DIGITS / "demo.py"], capture_output=True, text=True, cwd=tmp_path)
    assert demo.returncode == 0, demo.stderr
    label = json.loads((DIGITS / "request.json").read_text())["id"].removeprefix("held-out-")
    assert demo.stdout.endswith(f"The model reads it as a {label}.\n")
    port = int(re.search(r"Ready on http://127\.0\.0\.1:(\d+)", demo.stdout)[1])
    with socket.create_server(("127.0.0.1", port)):  # fails while the server still holds the port
        pass

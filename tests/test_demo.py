import json
import subprocess
import sys
from pathlib import Path

import psutil

DIGITS = Path(__file__).parents[1] / "examples/digits"


def test_the_demo_reads_the_held_out_digit_and_stops_its_server(tmp_path):
    demo = subprocess.run([sys.executable, DIGITS / "demo.py"], capture_output=True, text=True, cwd=tmp_path)
    assert demo.returncode == 0, demo.stderr
    label = json.loads((DIGITS / "request.json").read_text())["id"].removeprefix("held-out-")
    assert demo.stdout.endswith(f"The model reads it as a {label}.\n")
    assert "Ready on http://127.0.0.1:" in demo.stdout
    here = [
        each.info for each in psutil.process_iter(["cwd", "cmdline"]) if each.info["cwd"] == str(tmp_path)
    ]
    assert [each for each in here if "serve" in each["cmdline"]] == []
